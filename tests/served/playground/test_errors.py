"""The playground explains what went wrong."""

import pytest
from playwright.sync_api import expect

from deployments.cluster.status import BlocklistStatus
from tests.scripted import says
from tests.served.playground.server import ScriptedServer
from tests.served.playground.user import (
    REPLY,
    expect_problem_at,
    fill,
    problem,
    replies,
    run,
    start,
    wait_for_text,
)


@pytest.mark.parametrize(
    ("values", "box", "message"),
    [
        ({"blocked_phrases": "sun\n\nriver\nmoon *\ncat"}, "blocked_phrases", "Blocked phrases, line 4: it has a *"),
        ({"allowed_phrases": "\n" + "x" * 201}, "allowed_phrases", "Allowed phrases, line 2: it should have at most"),
        ({"max_tokens": 9999}, "max_tokens", "Max tokens: it is 9999, and this server allows at most 512"),
        ({"top_k": 2**31}, "top_k", "Top-k: it should be less than"),
        ({"prompt": "x" * 1100}, "prompt", "Shorten the prompt, or lower Max tokens."),
        ({"prompt": "x " * 140_000}, "prompt", "Prompt: the request has 280,000 bytes of text"),
        ({"blocked_phrases": "moon", "replacement": "moon"}, "replacement", "Replacement: it matches one of your"),
    ],
)
def test_a_refusal_names_its_box_in_the_pages_words_and_goes_there(page, values, box, message):
    page.get_by_label("Action on a match").select_option("redact")
    run(page, **values)
    expect(problem(page)).to_contain_text(message)
    expect(problem(page)).not_to_contain_text("_")
    expect_problem_at(page, box)
    assert replies(page) == []
    if "line 4" in message:
        assert page.evaluate("getSelection().toString()") == "moon *"
    page.keyboard.type("1")
    expect(problem(page)).to_be_hidden()


def test_a_bad_number_is_explained_at_its_box_even_in_a_closed_section(page, server):
    messages = [
        ("top_p", "7", "Top-p: enter a number from 0 to 1."),
        ("temperature", "-1", "Temperature: enter a number of 0 or more."),
        ("num_beams", "1.5", "Beams: enter a whole number from 1 to 16."),
        ("seed", "1e", "Seed: enter a whole number from 0 to 9,007,199,254,740,991."),
    ]
    for (box, typed, message), button in zip(messages, ["#run", "#copy"] * 2, strict=True):
        fill(page, **{box: ""})
        page.keyboard.type(typed)
        page.get_by_text("Length and sampling").click()
        page.locator(button).click()
        expect(problem(page)).to_have_text(message)
        expect_problem_at(page, box)
        fill(page, **{box: 1})
        expect(problem(page)).to_be_hidden()
    assert server.requests == []


def test_a_late_failure_of_an_earlier_request_does_not_follow_a_good_reply(tab, server):
    waiting = []
    tab.route("**/info", lambda route: waiting.append(route), times=1)
    with tab.expect_request("**/info"):
        tab.goto(server.url)
    run(tab, prompt=">", blocked_phrases="")
    with tab.expect_event("requestfailed"):
        waiting[0].abort()
    assert replies(tab) == [REPLY]
    expect(problem(tab)).to_be_hidden()


def test_a_proxys_refusal_is_explained(page):
    answers = [
        (413, "<html>", "The request is too large. Shorten"),
        (502, "<html>", "status 502. Check that it is running."),
    ]
    for status, body, message in answers:
        page.route("**/generate", lambda route, _, s=status, b=body: route.fulfill(status=s, body=b), times=1)
        run(page)
        expect(problem(page)).to_contain_text(message)
    run(page)
    expect(problem(page)).to_be_hidden()
    assert replies(page) == [REPLY]


def test_a_server_that_stops_is_explained_during_a_reply_and_after(tab, tmp_path):
    with ScriptedServer(tmp_path).serving() as server:
        server.script = says(REPLY)
        server.hold()
        tab.goto(server.url)
        start(tab, prompt=">", blocked_phrases="")
        wait_for_text(tab)
        server.drop_connections()
        expect(problem(tab)).to_contain_text("The connection ended before the reply did. Check that the server")
        expect(tab.locator(".summary")).to_have_text("Failed.")
    run(tab)
    expect(problem(tab)).to_contain_text("The server cannot be reached. Check that “bridle serve” is running")


def test_a_broken_operators_list_is_shown_until_it_is_mended(page, server):
    status = BlocklistStatus(version="3f2a9c1e", phrases=1200, token_ids=0, error="list.txt, line 2: <b>bad</b>")
    info = page.request.get(f"{server.url}/info").json() | {"blocklist": status.model_dump()}
    page.route("**/info", lambda route: route.fulfill(json=info), times=1)
    run(page)
    expect(page.locator("#server-problem")).to_contain_text("its last good version is still in force")
    expect(page.locator("#server-problem")).to_contain_text("list.txt, line 2: <b>bad</b>")
    expect(page.locator("#about")).to_contain_text("the operator blocks 1,200 phrases")
    run(page)
    expect(page.locator("#server-problem")).to_be_hidden()
