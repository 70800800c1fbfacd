"""The playground is still there after a reload, or a visit to another page."""

from itertools import takewhile

import pytest
from playwright.sync_api import expect

from tests.scripted import START, says
from tests.served.playground.user import REPLY, fill, replies, run, said, start, wait_for_text

EVERYTHING = """() => [
  [...document.querySelectorAll("input, textarea, select, details")].map((c) => [c.id, c.value, c.checked, c.open]),
  [...document.querySelectorAll("#history, .runs, .hint")].map((part) => part.innerHTML),
]"""
# A browser's storage holds some megabytes, which would take many long replies to fill.
LIMIT_STORAGE = """(most) => {
  const setItem = Storage.prototype.setItem;
  Storage.prototype.setItem = function (name, value) {
    if (value.length > most) throw new DOMException("full", "QuotaExceededError");
    setItem.call(this, name, value);
  };
}"""


def test_the_settings_and_both_modes_replies_come_back(page, server):
    text = "<img src=x> moon"
    # The script looks for the prompt's last character, ">", so it is shown only the last turn.
    server.script = lambda tokens: says(text)([*takewhile(START.__ne__, reversed(tokens))][::-1])
    page.get_by_label("Action on a match").select_option("report")
    page.get_by_label("Phone numbers").check()
    run(page, blocked_phrases='moon\n"sun"', allowed_phrases="<b>", num_beams=2)
    page.get_by_label("Chat", exact=True).check()
    run(page, num_beams="", system="Be brief.", messages="<b>One")
    run(page, messages="Two")
    fill(page, messages="Three")
    before = page.evaluate(EVERYTHING)
    page.reload()
    assert page.evaluate(EVERYTHING) == before
    page.goto(f"{server.url}/health")
    page.go_back()
    assert page.evaluate(EVERYTHING) == before
    assert page.locator("main :is(b, img)").count() == 0
    run(page)
    assert said(server.requests[-1]) == ["Be brief.", "<b>One", text, "Two", text, "Three"]
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#thread :is(li, .run)")).to_have_count(0)


def test_a_reload_during_a_reply_keeps_the_turn_as_stop_does(chat, server):
    server.hold(after="")
    start(chat, messages="One")
    chat.reload()
    expect(chat.get_by_label("Your message")).to_have_value("One")
    server.hold()
    start(chat)
    wait_for_text(chat)
    [part] = replies(chat)
    chat.reload()
    expect(chat.locator(".summary")).to_have_text("Stopped.")
    server.release()
    run(chat, messages="Two")
    assert said(server.requests[-1]) == ["One", part, "Two"]


def test_full_storage_gives_up_the_probabilities_first_and_then_says_so(chat):
    chat.evaluate(LIMIT_STORAGE, 600)
    run(chat, messages="One")
    expect(chat.locator("#storage-problem")).to_be_hidden()
    fill(chat, allowed_phrases="moon\n" * 200)
    expect(chat.locator("#storage-problem")).to_contain_text("a reload would lose some of it")
    fill(chat, allowed_phrases="moon")
    expect(chat.locator("#storage-problem")).to_be_hidden()
    chat.reload()
    assert replies(chat) == [REPLY]
    expect(chat.locator(".output .token")).to_have_count(1)


@pytest.mark.parametrize("stored", ["{", '{"history": [null], "on_block": "forget"}'])
def test_what_another_version_stored_does_not_break_the_page(page, stored):
    page.evaluate(
        """(stored) => {
          for (const part of ["controls", "replies"]) sessionStorage.setItem(`bridle / ${part}`, stored);
          Storage.prototype.setItem = Storage.prototype.removeItem = () => {};
        }""",
        stored,
    )
    page.reload()
    expect(page.get_by_label("Blocked phrases")).to_have_value("Kilimanjaro")
    run(page, prompt=">")
    assert replies(page) == [REPLY] * 2
