"""The playground's chat, and its "Copy as curl" button."""

import json
import shlex

import pytest
from playwright.sync_api import expect

from tests.scripted import id_of, rambles, says
from tests.served.playground.user import (
    REPLY,
    copy_command,
    curl,
    fill,
    problem,
    replies,
    run,
    said,
    start,
    wait_for_text,
    wait_until_done,
)


def test_a_message_typed_during_a_reply_is_kept(chat, server):
    server.hold()
    start(chat, messages="One")
    wait_for_text(chat)
    start(chat, messages="Two")
    expect(problem(chat)).to_contain_text("Wait for the reply, or press Stop")
    server.release()
    wait_until_done(chat)
    expect(chat.get_by_label("Your message")).to_have_value("Two")
    expect(problem(chat)).to_be_hidden()
    run(chat, system="Be brief.")
    assert [said(request) for request in server.requests] == [["One"], ["Be brief.", "One", REPLY, "Two"]]


def test_sending_while_the_comparison_runs_keeps_the_last_exchange(chat, server):
    server.hold(lambda request: "blocked_phrases" not in request)
    chat.get_by_label("Action on a match").select_option("redact")
    start(chat, blocked_phrases="moon", messages="One")
    expect(chat.locator(".summary").first).to_contain_text("finished")
    expect(chat.locator(".summary").last).to_have_text("Writing…")
    start(chat, messages="Two")
    server.release()
    wait_until_done(chat)
    assert said(server.requests[-1]) == ["One", "The blue [redacted] rose.", "Two"]
    assert chat.locator("#history .hit").count() == 1


@pytest.mark.parametrize("after_text", [False, True])
def test_new_chat_stops_the_reply_and_forgets_the_exchange(chat, server, after_text):
    run(chat, messages="One")
    server.hold(after='"delta"' if after_text else "")
    start(chat, messages="Two")
    if after_text:
        wait_for_text(chat)
    with chat.expect_event("requestfailed", lambda request: "Two" in (request.post_data or "")):
        chat.get_by_role("button", name="New chat").click()
    server.release()
    expect(chat.locator(".run, #history li")).to_have_count(0)
    expect(chat.get_by_label("Your message")).to_have_value("")
    run(chat, messages="Three")
    assert [said(each) for each in server.requests if "Three" in said(each)] == [["Three"]]


@pytest.mark.parametrize("how", ["Stop", "Escape", "another mode"])
def test_a_stopped_reply_stays_in_the_chat_as_far_as_it_came(chat, server, how):
    server.hold()
    start(chat, messages="One")
    wait_for_text(chat)
    if how == "another mode":
        chat.get_by_label("Continue a text").check()
        chat.get_by_label("Chat", exact=True).check()
    elif how == "Stop":
        chat.get_by_role("button", name="Stop").click()
    else:
        chat.keyboard.press("Escape")
    expect(chat.locator(".summary")).to_have_text("Stopped.")
    [part] = replies(chat)
    server.release()
    run(chat, messages="Two")
    assert said(server.requests[-1]) == ["One", part, "Two"]


def test_a_message_that_gets_no_reply_returns_to_the_box(chat, server):
    run(chat, messages="One", blocked_phrases="*")
    expect(chat.get_by_label("Your message")).to_have_value("One")
    server.hold(after="")
    start(chat, blocked_phrases="")
    fill(chat, messages="and more")
    chat.keyboard.press("Escape")
    expect(chat.get_by_label("Your message")).to_have_value("One\nand more")
    server.release()
    run(chat)
    assert chat.locator("#history li").all_text_contents() == ["One\nand more"]
    assert ["One\nand more"] in map(said, server.requests)


def test_an_empty_message_is_neither_sent_nor_copied(chat, server):
    for blank in ("", " \n "):
        run(chat, messages=blank)
    chat.get_by_role("button", name="Copy as curl").click()
    expect(problem(chat)).to_have_text("Type a message first.")
    run(chat, messages="One")
    run(chat)
    assert [said(request) for request in server.requests] == [["One"]]
    assert replies(chat) == [REPLY]


def test_the_command_on_show_always_gives_the_text_on_show(page, server):
    server.script = rambles(1, among=[id_of(letter) for letter in "abcdefgh"])
    fill(page, temperature=1, max_tokens=24)
    text = curl(copy_command(page))["text"]
    run(page)
    assert replies(page) == [text]
    expect(page.locator("#curl")).to_be_visible()
    run(page)
    assert replies(page) != [text]
    expect(page.locator("#curl")).to_be_hidden()
    assert [curl(copy_command(page))["text"]] == replies(page)
    fill(page, temperature=2)
    expect(page.locator("#curl")).to_be_hidden()
    expect(page.locator("#notice")).to_be_hidden()


def test_after_a_turn_the_command_gives_that_turn_again(chat, server):
    server.script = rambles(1, among=[id_of(letter) for letter in "abcdefgh"])
    run(chat, temperature=1, max_tokens=12, messages="One")
    run(chat, messages="Two")
    assert [curl(copy_command(chat))["text"]] == replies(chat)
    chat.get_by_role("button", name="New chat").click()
    expect(chat.locator("#curl")).to_be_hidden()


def test_after_a_turn_the_command_has_the_settings_on_the_screen(chat, server):
    run(chat, messages="One")
    run(chat, messages="Two")
    chat.get_by_label("Action on a match").select_option("redact")
    fill(chat, blocked_phrases="moon", system="Be brief.", max_tokens=40)
    command = copy_command(chat)
    request = json.loads(shlex.split(command)[-1])
    assert said(request) == ["Be brief.", "One", REPLY, "Two"]
    assert (request["max_tokens"], request["seed"]) == (40, server.requests[-1]["seed"])
    assert curl(command)["text"] == "The blue [redacted] rose."


def test_a_reply_that_is_stopped_in_its_leading_whitespace_is_left_out(chat, server):
    server.script = says("\n" + REPLY)
    server.hold()
    start(chat, messages="One")
    wait_for_text(chat)
    chat.keyboard.press("Escape")
    assert replies(chat) == ["\n"]
    server.release()
    run(chat, messages="Two")
    assert said(server.requests[-1]) == ["Two"]


@pytest.mark.parametrize("text", ["moon", " moon"])
def test_a_reply_that_a_rule_leaves_blank_is_shown_but_never_sent(chat, server, text):
    server.script = says(text)
    chat.get_by_label("Action on a match").select_option("stop")
    run(chat, blocked_phrases="moon", messages="One")
    run(chat, messages="Two")
    assert server.requests[-1]["messages"] == [{"role": "user", "content": "One\n\nTwo"}]
    assert chat.locator("#history .hit").count() == 1


def test_enter_in_a_setting_sends_nothing(chat, server):
    fill(chat, seed=1, system="Be brief.")
    chat.keyboard.press("Enter")
    chat.keyboard.type("Be kind.")
    for control in ("#seed", "#compare", "#chat-mode"):
        chat.locator(control).press("Enter")
    run(chat, messages="One")
    assert [said(request) for request in server.requests] == [["Be brief.\nBe kind.", "One"]]
