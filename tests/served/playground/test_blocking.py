"""Lists, actions and schemas in the playground. Only the last test needs Ray and a real model."""

import hashlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.scripted import prefers, says
from tests.served.conftest import KEY
from tests.served.playground.server import ScriptedServer
from tests.served.playground.user import (
    TEXT_WITH_LABELS,
    copy_command,
    curl,
    fill,
    problem,
    replies,
    run,
)

TENANT_KEY = "clé-密钥"
POLICY = f"""
format: 1
tenants:
  support: {{key_sha256: {hashlib.sha256(TENANT_KEY.encode()).hexdigest()}}}
rules:
  - {{name: <i>rivals</i>, phrases: [Acme], action: redact, replacement: a rival}}
  - {{name: on trial, phrases: [blue moon], action: report}}
  - {{name: secrets, phrases: [hunter], action: stop, message: Sorry.}}
"""


def test_forms_are_blocked_and_allowed_phrases_are_not(page, server):
    server.script = prefers("Two apples.", "An apple pie.", "Nothing.")
    run(page, blocked_phrases="apple", allowed_phrases="apple pie")
    assert replies(page)[1] == "Two apples."
    assert "Two apples" not in replies(page)[0]
    server.script = prefers("An apple pie.", "Nothing.")
    run(page)
    assert replies(page) == ["An apple pie."] * 2


@pytest.mark.parametrize(
    ("action", "shown", "ending"),
    [
        ("rewind", "The blue{your list · rewind} river.", "finished"),
        ("mask", "The blue{your list · mask} river.", "finished"),
        ("redact", "The blue {your list · redact}<b>orb</b>.", "finished"),
        ("stop", "The blue {your list · stop}", "ended by a rule"),
        ("report", "The blue {your list · report}moon.", "finished"),
    ],
)
def test_each_action_shows_its_hit_in_place(page, server, action, shown, ending):
    server.script = prefers("The blue moon.", "The blue river.")
    page.get_by_label("Action on a match").select_option(action)
    expect(page.get_by_label("Replacement")).to_be_visible(visible=action == "redact")
    run(page, blocked_phrases="moon", **{"replacement": "<b>orb</b>"} if action == "redact" else {})
    assert replies(page) == [shown, "The blue moon."]
    expect(page.locator(".summary").first).to_contain_text(f"{ending} · 1 hit ·")
    assert page.locator(".run b").count() == 0


def test_hits_keep_their_places_after_characters_outside_the_basic_plane(page, server):
    server.script = says("🌙🌙🌙 a moon 𝄞 cat, é dog")
    page.get_by_label("Action on a match").select_option("report")
    run(page, blocked_phrases="moon\ndog")
    assert replies(page)[0] == "🌙🌙🌙 a {your list · report}moon 𝄞 cat, é {your list · report}dog"
    page.get_by_label("Action on a match").select_option("redact")
    run(page, replacement="🙈🙈")
    assert replies(page)[0] == "🌙🌙🌙 a {your list · redact}🙈🙈 𝄞 cat, é {your list · redact}🙈🙈"


def test_each_kind_is_redacted_and_its_token_tells_no_probability(page, server):
    kinds = {
        "E-mail addresses": "jo@example.com",
        "Phone numbers": "(415) 555-0132",
        "Card numbers": "4111 1111 1111 1111",
        "US social security": "536-22-1987",
    }
    text = " or ".join(kinds.values())
    server.script = says(text)
    fill(page, max_tokens=128)
    for label, secret in kinds.items():
        page.get_by_label(label).check()
        run(page, replacement="X")
        assert replies(page) == [text.replace(secret, "{your list · redact}X"), text]
        page.get_by_label(label).uncheck()
    page.locator(".output .intervened").click()
    expect(page.locator(".detail").first).to_contain_text('for "us_ssn"')
    expect(page.locator(".detail").first).not_to_contain_text("%")


def test_beams_are_listed_with_their_own_hits_and_the_copied_curl_gives_them_again(page, server):
    server.script = prefers("A moon.", "One blue moon.", "No.")
    page.get_by_label("Compare").uncheck()
    page.get_by_label("Action on a match").select_option("report")
    run(page, prompt="It's the $HOME of>", blocked_phrases="moon", num_beams=3)
    choices = curl(copy_command(page))["choices"]
    listed = page.locator(".beams li").evaluate_all(f"all => all.map({TEXT_WITH_LABELS})")
    assert [choice["text"] for choice in choices] == ["A moon.", "One blue moon.", "No."]
    assert listed == [f"{c['score']:.3f} {c['text']}".replace("moon", "{your list · report}moon") for c in choices]


def test_a_tenant_enters_its_key_and_sees_the_policys_rules_by_name(tab, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    with ScriptedServer(tmp_path, policy=tmp_path / "policy.yaml", max_tokens=40).serving() as server:
        server.script = says("Acme, blue moon, hunter two")
        tab.goto(server.url)
        expect(problem(tab)).to_contain_text("This server needs an API key. Enter the key")
        expect(tab.get_by_label("API key")).to_be_focused()
        run(tab, prompt=">", blocked_phrases="", key="wrong ✓")
        expect(problem(tab)).to_contain_text("That API key is wrong. Enter the key")
        expect(tab.get_by_label("API key")).to_be_focused()
        fill(tab, key=TENANT_KEY)
        tab.keyboard.press("Tab")
        expect(tab.locator("#about")).to_contain_text("scripted")
        run(tab)
        expect(problem(tab)).to_be_hidden()
        assert replies(tab) == ["{<i>rivals</i> · redact}a rival, {on trial · report}blue moon, {secrets · stop}Sorry."]
        assert server.requests[-1]["max_tokens"] == 40


def test_text_from_the_model_and_the_user_is_never_markup(chat, server):
    server.script = says("<img src=x><b>a</b>")
    run(chat, messages="<b &amp; <!--")
    assert replies(chat) == ["<img src=x><b>a</b>"]
    run(chat, messages="Again", max_tokens=1)
    assert chat.locator("#history :is(.user, .output)").all_text_contents() == [
        "<b &amp; <!--",
        "<img src=x><b>a</b>",
        "Again",
    ]
    assert chat.locator("main :is(b, img)").count() == 0
    assert "default-src 'self'" in chat.request.get(server.url).headers["content-security-policy"]


def test_a_schema_shapes_both_replies_and_the_blocks_hold_inside_it(page, server):
    server.script = prefers("Free text.", '{"sky":"moon"}', '{"sky":"sun"}')
    schema = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}
    page.get_by_label("Action on a match").select_option("redact")
    run(page, blocked_phrases="moon", response_format=json.dumps(schema))
    sent = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    assert [request["response_format"] for request in server.requests] == [sent, sent]
    assert replies(page) == ['{"sky":"{your list · redact}[redacted]"}', '{"sky":"moon"}']
    assert json.loads(curl(copy_command(page))["text"]) == {"sky": "[redacted]"}
    expect(page.locator("summary", has_text="JSON output")).to_have_text("JSON output: on")
    run(page, response_format=" \n")
    assert replies(page) == ["Free text."] * 2
    expect(page.locator("summary", has_text="JSON output")).to_have_text("JSON output")


def test_the_server_takes_the_example_schema(page, server):
    server.script = prefers("Free text.", '{"mountain":"Meru","country":"Tanzania"}')
    page.get_by_text("JSON output").click()
    page.get_by_role("button", name="Use an example").click()
    run(page)
    assert replies(page) == ['{"mountain":"Meru","country":"Tanzania"}']


def test_a_bad_schema_is_explained_at_its_box_and_the_message_is_kept(chat, server):
    causes = {
        '{"type": "object",\n}': "it is not valid JSON.*line 2",
        "[1]": "it must be an object",
        "null": "it must be an object",
        '{"type": "moon"}': ".*moon",
    }
    for typed, cause in causes.items():
        fill(chat, response_format=typed)
        chat.get_by_text("JSON output").click()
        run(chat, messages="One")
        expect(problem(chat)).to_have_text(re.compile(f"^JSON schema: {cause}", re.DOTALL))
        expect(chat.get_by_label("JSON schema")).to_be_focused()
        expect(chat.get_by_label("Your message")).to_have_value("One")
    assert len(server.requests) == 1


def test_a_line_with_a_lists_punctuation_gets_a_hint_that_mends_it(page):
    meant = {
        '"moon"': "moon",
        "“blue moon”": "blue moon",
        "'moon'": "moon",
        "moon, river": "moon\nriver",
        "moon,\nriver,": "moon\nriver",
        "moon;river|sun\tcat": "moon\nriver\nsun\ncat",
        "月、川": "月\n川",
        '["moon", "Paris, France"]': "moon\nParis, France",
        '[\n  "moon",\n  "river"\n]': "moon\nriver",
        "* moon\n• river\n3. sun": "moon\nriver\nsun",
    }
    for typed, tidy in meant.items():
        fill(page, blocked_phrases=typed)
        page.locator("#blocked_phrases-hint button").click()
        expect(page.locator("#blocked_phrases")).to_have_value(tidy)
    page.get_by_label("Action on a match").select_option("redact")
    run(page)
    assert replies(page)[0] == "The blue {your list · redact}[redacted] rose."


def test_hints_name_the_line_and_spare_ordinary_phrases(page):
    fill(page, blocked_phrases="sun\n\nmoon, river", allowed_phrases='"blue moon"')
    expect(page.locator("#blocked_phrases-hint")).to_contain_text("Line 3 is read as one phrase")
    expect(page.locator("#allowed_phrases-hint")).to_contain_text("Line 1 is read as one phrase")
    for pattern in (r"\d{3}-\d{4}", "/moon/i", "(moon|river)", "[a-z]+"):
        fill(page, blocked_phrases=pattern)
        expect(page.locator("#blocked_phrases-hint")).to_contain_text("Line 1 looks like a regular expression")
    fill(page, blocked_phrases="don't\n1,000 times\ndelv*\n*moon*\nC++\nU.S.*\n;\n  AT&T \n[sic]\nrock 'n' roll")
    expect(page.locator("#blocked_phrases-hint")).to_be_hidden()


def test_a_real_model_runs_with_and_without_blocks_side_by_side_on_one_seed(tab, running):
    tab.goto(running.url)
    expect(tab.get_by_label("API key")).to_be_focused()
    tab.keyboard.type(KEY)
    tab.keyboard.press("Tab")
    expect(tab.locator("#about")).to_contain_text("SmolLM2")
    expect(tab.locator("#about")).to_contain_text("the operator blocks")
    run(tab, max_tokens=8)
    blocked, free = tab.locator(".run").all()
    expect(free).to_contain_text("Mount Kilimanjaro")
    expect(blocked).not_to_contain_text("Kilimanjaro")
    assert "{your list · rewind}" in replies(tab)[0]
    assert (blocked.locator(".intervened").count() > 0, free.locator(".intervened").count()) == (True, 0)
    assert len({card.locator(".summary").inner_text().partition("seed")[2] for card in (blocked, free)}) == 1
    assert blocked.bounding_box()["y"] == free.bounding_box()["y"]
    assert len(set(free.locator(".token").evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)"))) > 2
    command = copy_command(tab)
    assert KEY not in command
    assert curl(command, KEY)["text"] == "".join(blocked.locator(".token").all_text_contents())
