"""The playground explains what went wrong."""

import json

import pytest
from playwright.sync_api import expect

from deployments.cluster.status import BlocklistStatus
from deployments.tokenizer.errors import ApiError
from tests.scripted import says
from tests.served.playground.server import ScriptedServer
from tests.served.playground.user import (
    REPLY,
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
        ({"repetition_penalty": 0}, "repetition_penalty", "Repetition penalty: it should be greater"),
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
    expect(page.locator(f"#{box}")).to_be_focused()
    assert replies(page) == []
    if "line 4" in message:
        assert page.evaluate("getSelection().toString()") == "moon *"
    page.keyboard.type("1")
    expect(problem(page)).to_be_hidden()


def test_an_invalid_number_in_a_closed_section_is_shown(page, server):
    fill(page, top_p=7)
    page.get_by_text("Length and sampling").click()
    run(page)
    expect(page.get_by_label("Top-p")).to_be_focused()
    assert server.requests == []


def test_a_busy_or_failing_server_is_explained(page):
    failure = json.dumps(ApiError(503, "the model replica stopped answering").body)
    answers = [
        (429, json.dumps(ApiError(429, "full").body), "The server is busy. Wait a moment, then press Run."),
        (413, "<html>", "The request is too large. Shorten"),
        (502, "<html>", "status 502. Check that it is running."),
        (503, failure, "could not reply: the model replica stopped answering. Press Run"),
        (200, f": waiting\n\ndata: {failure}\n\n", "could not reply: the model replica stopped answering. Press Run"),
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
