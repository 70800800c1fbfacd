"""The playground in front of a server with a policy: its keys, its rules, a full queue and an outage."""

import hashlib
import json
import threading
from concurrent.futures import FIRST_COMPLETED, wait

import pytest
from playwright.sync_api import expect

from deployments.cluster.condition import Condition
from deployments.model.engine.loop import Engine
from tests.scripted import output_of, says
from tests.served.playground.server import ScriptedServer
from tests.served.playground.user import (
    PHONE,
    REPLY,
    copy_command,
    curl,
    expect_problem_at,
    fill,
    problem,
    replies,
    run,
    said,
)

KEY, OTHER_KEY = "clé-密钥", "sales-key"
POLICY = f"""
format: 1
tenants:
  support: {{key_sha256: {hashlib.sha256(KEY.encode()).hexdigest()}}}
  sales: {{key_sha256: {hashlib.sha256(OTHER_KEY.encode()).hexdigest()}}}
rules:
  - {{name: <i>rivals</i>, phrases: [Acme], action: redact, replacement: a rival, tenants: [support]}}
  - {{name: on trial, phrases: [river], action: report}}
  - {{name: secrets, phrases: [hunter], action: stop, message: Sorry.}}
  - {{name: cards, kinds: [card], parts: [input]}}
  - {{name: threats, phrases: [or else], parts: [input], action: stop, message: No threats.}}
"""


@pytest.fixture(scope="module")
def shared_policy_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    (folder / "policy.yaml").write_text(POLICY)
    with ScriptedServer(folder, policy=folder / "policy.yaml", max_tokens=40).serving() as server:
        yield server


@pytest.fixture
def server(shared_policy_server):
    shared_policy_server.reset(says(REPLY))
    return shared_policy_server


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    enter_key(tab, KEY)
    fill(tab, prompt=">", blocked_phrases="")
    return tab


def enter_key(page, key):
    expect(problem(page)).to_contain_text("This server needs an API key. Enter the key")
    expect_problem_at(page, "key")
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")
    expect(page.locator("#about")).to_contain_text("scripted")


def test_each_tenant_sees_its_own_rules_by_name_and_never_their_entries(page, server):
    server.script = says("Acme, river, hunter two")
    assert server.requests == []
    page.set_viewport_size(PHONE)
    run(page, key="wrong ✓")
    expect(problem(page)).to_contain_text("That API key is wrong. Enter the key")
    expect_problem_at(page, "key")
    run(page, key=KEY)
    expect(problem(page)).to_be_hidden()
    assert replies(page) == ["{<i>rivals</i> · redact}a rival, {on trial · report}river, {secrets · stop}\n\nSorry."]
    assert server.requests[-1]["max_tokens"] == 40
    assert not any(hidden in server.sent.decode() for hidden in ("Acme", "hunter", '"entry"'))
    run(page, key=OTHER_KEY)
    assert replies(page) == ["Acme, {on trial · report}river, {secrets · stop}\n\nSorry."]
    assert curl(copy_command(page), OTHER_KEY)["text"] == "Acme, river, \n\nSorry."


def test_hits_in_the_input_and_a_refusal_are_shown_below_the_reply(chat, server):
    notes = chat.locator("#chat-runs .notes")
    run(chat, messages="Refund 4111 1111 1111 1111 or else")
    assert replies(chat) == ["No threats."]
    expect(notes).to_have_text("In the input, message 1: cards · redact In the input, message 1: threats · stop")
    chat.get_by_role("button", name="New chat").click()
    server.script = says('"a hunter"')
    run(chat, messages="One", response_format='{"type": "string"}')
    expect(notes).to_have_text("Refusal: Sorry.")


def test_private_values_are_redacted_as_their_labels(page, server):
    server.script = says("Ana Silva, 12:30")
    run(page, private_values="NAME: Ana Silva\n\nAna")
    expect(problem(page)).to_contain_text("Private values, line 3: write a label")
    run(page, private_values="NAME: Ana Silva\nTIME : 12:30")
    marked = "{private value · redact}[NAME], {private value · redact}[TIME]"
    assert replies(page) == [marked, "Ana Silva, 12:30"]
    assert "redact, in the content" in page.locator(".token:has(.hit)").first.get_attribute("title")


@pytest.mark.parametrize("how", ["reload", "back", "back to a page that the browser kept"])
def test_the_key_is_never_stored(chat, server, how):
    run(chat, key=OTHER_KEY, messages="One")
    command = copy_command(chat)
    if how == "reload":
        chat.reload()
    elif how == "back":
        chat.goto(f"{server.url}/health")
        chat.go_back()
    else:  # Playwright switches off Chromium's cache of whole pages, so its events are made here.
        for event in ("pagehide", "pageshow"):
            chat.evaluate("(name) => dispatchEvent(new PageTransitionEvent(name, {persisted: true}))", event)
    expect(chat.get_by_label("API key")).to_have_value("")
    stored = chat.evaluate("JSON.stringify([sessionStorage, history.state, location.href])")
    assert "One" in stored
    assert OTHER_KEY not in stored + command + json.dumps(chat.context.storage_state())
    enter_key(chat, OTHER_KEY)
    run(chat, messages="Two")
    assert said(server.requests[-1]) == ["One", REPLY, "Two"]


def test_a_full_queue_is_explained_and_the_message_can_be_sent_again(chat, server):
    may_step, script = threading.Event(), server.script
    server.script = lambda tokens: may_step.wait() and script(tokens)
    body, headers = {"prompt": ">", "num_beams": 16, "max_tokens": 1}, {"Authorization": f"Bearer {KEY}".encode()}
    crowd = [server.start(server.stage.client.post("/generate", json=body, headers=headers)) for _ in range(24)]
    try:
        refused, _ = wait(crowd, timeout=60, return_when=FIRST_COMPLETED)
        assert refused.pop().result().status_code == 429
        with chat.expect_response("**/generate") as answer:
            run(chat, num_beams=16, messages="One")
    finally:
        for each in crowd:
            each.cancel()
        may_step.set()
    assert answer.value.status == 429
    expect(problem(chat)).to_have_text("The server is busy. Wait a moment, then press Run.")
    expect_to_recover(chat, num_beams="")


def test_an_outage_is_explained_and_the_message_can_be_sent_again(chat, server, monkeypatch):
    with monkeypatch.context() as broken, chat.expect_response("**/generate") as answer:
        broken.setattr(Engine, "is_stuck", True)
        broken.setattr(server.stage, "condition", Condition("no model replica can start: it raised <b>OSError</b>"))
        run(chat, messages="One")
    assert (answer.value.status, chat.locator(".run").count()) == (503, 0)
    expect(problem(chat)).to_contain_text("could not reply: no model replica can start: it raised <b>OSError</b>.")
    expect_to_recover(chat)


def test_a_model_that_fails_during_a_reply_is_explained(chat, server):
    script = server.script
    server.script = lambda tokens: script(tokens) * (float("nan") if b"moon" in output_of(tokens) else 1)
    run(chat, messages="One")
    expect(problem(chat)).to_contain_text("The server could not reply: ")
    expect(problem(chat)).to_contain_text("NaN")
    server.script = script
    expect_to_recover(chat)


def expect_to_recover(chat, **values):
    expect(chat.get_by_label("Your message")).to_have_value("One")
    run(chat, **values)
    expect(problem(chat)).to_be_hidden()
    assert (chat.locator("#history li").all_text_contents(), replies(chat)) == (["One"], [REPLY])
