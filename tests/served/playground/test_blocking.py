"""Lists, actions and schemas in the playground. Only the last test needs Ray and a real model."""

import json
import re
import shlex
from typing import get_args

import pytest
from playwright.sync_api import expect

from decoding.rules.blocklist import Kind
from decoding.rules.rule import Action
from deployments.tokenizer.http.fields import GenerateFields
from tests.scripted import END, id_of, only, output_of, prefers, says
from tests.served.conftest import KEY
from tests.served.playground.user import (
    TEXT_WITH_LABELS,
    copy_command,
    curl,
    fill,
    problem,
    replies,
    run,
    start,
)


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
        ("auto", "The blue {your list · redact}<b>orb</b>.", "finished"),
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
    expect(page.get_by_label("Replacement")).to_be_visible(visible="orb" in shown)
    run(page, blocked_phrases="moon", **{"replacement": "<b>orb</b>"} if "orb" in shown else {})
    assert replies(page) == [shown, "The blue moon."]
    expect(page.locator(".summary").first).to_contain_text(f"{ending} · 1 hit ·")
    assert page.locator(".run b").count() == 0


def test_the_default_action_steers_where_the_model_is_unsure(page, server):
    first = {id_of(" moon"): 10, **dict.fromkeys(map(id_of, (" cat", " dog", " sun")), 9.8), id_of(" river"): 9.9}
    server.script = lambda tokens: only({END: 10} if output_of(tokens) else first)
    actions = page.locator("#on_block option").all_text_contents()
    assert (set(actions), actions[0]) == (set(get_args(Action)), GenerateFields().on_block)
    run(page, blocked_phrases="moon")
    assert replies(page) == ["{your list · rewind} river", " moon"]


def test_hits_keep_their_places_after_characters_outside_the_basic_plane(page, server):
    server.script = says("🌙🌙🌙 a moon 𝄞 cat, é dog")
    page.get_by_label("Action on a match").select_option("report")
    run(page, blocked_phrases="moon\ndog")
    assert replies(page)[0] == "🌙🌙🌙 a {your list · report}moon 𝄞 cat, é {your list · report}dog"
    page.get_by_label("Action on a match").select_option("redact")
    run(page, replacement="🙈🙈")
    assert replies(page)[0] == "🌙🌙🌙 a {your list · redact}🙈🙈 𝄞 cat, é {your list · redact}🙈🙈"


def test_each_kind_is_labelled_and_its_token_tells_no_probability(page, server):
    kinds = {
        "email": ("e-mail address", "jo@example.com"),
        "phone": ("phone number", "(415) 555-0132"),
        "card": ("card number", "4111 1111 1111 1111"),
        "us_ssn": ("social security number", "536-22-1987"),
        "iban": ("IBAN", "GB82 WEST 1234 5698 7654 32"),
        "secret": ("secret", "AKIA" + "Q7ZP3MXW5RT2KJ6D"),
    }
    assert set(kinds) == set(get_args(Kind))
    server.script = says(" or ".join(example for _, example in kinds.values()))
    page.get_by_label("Compare").uncheck()
    for kind in kinds:
        page.locator(f"#kind-{kind}").check()
    run(page, replacement="X", max_tokens=256)
    assert replies(page) == [" or ".join(f"{{{name} · redact}}X" for name, _ in kinds.values())]
    page.locator(".output .intervened").first.click()
    expect(page.locator(".detail").first).to_contain_text("e-mail address · redact")
    expect(page.locator(".detail").first).not_to_contain_text("%")


def test_a_phrase_that_is_also_the_name_of_a_kind_is_not_taken_for_that_kind(page, server):
    server.script = says("By email.")
    page.get_by_label("Action on a match").select_option("report")
    run(page, blocked_phrases="email")
    assert replies(page)[0] == "By {your list · report}email."
    page.get_by_label("E-mail addresses").check()
    run(page)
    assert replies(page)[0] == "By {your list or e-mail address · report}email."


@pytest.mark.parametrize(
    ("action", "shown"),
    [("redact", "The {your list · redact}[redacted]"), ("report", "The {your list · report}blue moon")],
)
@pytest.mark.parametrize("how", ["stopped", "cut off"])
def test_a_reply_that_never_finishes_has_its_hits_labelled(page, server, action, shown, how):
    server.script = says("The blue moon rose over the river.")
    server.hold(after='"rule"')
    page.get_by_label("Compare").uncheck()
    page.get_by_label("Action on a match").select_option(action)
    start(page, blocked_phrases="blue moon")
    expect(page.locator(".hit")).to_have_count(1)
    if how == "stopped":
        page.keyboard.press("Escape")
    else:
        server.drop_connections()
    expect(page.locator(".summary")).to_have_text("Stopped." if how == "stopped" else "Failed.")
    assert replies(page)[0].startswith(shown)


def test_beams_are_listed_with_their_own_hits_and_the_copied_curl_gives_them_again(page, server):
    server.script = prefers("A moon.", "One blue moon.", "No.")
    page.get_by_label("Compare").uncheck()
    page.get_by_label("Action on a match").select_option("report")
    run(page, prompt="It's the $HOME of>", blocked_phrases="moon", num_beams=3)
    choices = curl(copy_command(page))["choices"]
    listed = page.locator(".beams li").evaluate_all(f"all => all.map({TEXT_WITH_LABELS})")
    assert [choice["text"] for choice in choices] == ["A moon.", "One blue moon.", "No."]
    assert listed == [f"{c['score']:.3f} {c['text']}".replace("moon", "{your list · report}moon") for c in choices]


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


def test_a_schema_is_taken_out_of_its_wrapper(page):
    schema = {"type": "object", "properties": {"schema": {"type": "string"}}, "required": ["schema"]}
    named = {"name": "sky", "strict": True, "schema": schema}
    wrapped = {"type": "json_schema", "json_schema": named}
    meant = [
        *((each, schema) for each in (schema, named, wrapped, {"json_schema": named})),
        ({"model": "any", "metadata": {}, "response_format": wrapped}, schema),
        ({"text": {"format": {"type": "json_schema"} | named}}, schema),
        ({"structured_outputs": {"json": schema}}, schema),
        ({"type": "function", "function": {"name": "sky", "parameters": schema}}, schema),
        ({"type": "json_object"}, {"type": "object"}),
    ]
    for typed, sent in meant:
        fill(page, response_format=json.dumps(typed))
        expect(page.locator("#response_format-hint")).to_be_hidden()
        assert json.loads(shlex.split(copy_command(page))[-1])["response_format"]["json_schema"]["schema"] == sent


def test_a_schema_that_allows_more_than_it_seems_to_gets_a_hint(page):
    hints = {
        "{}": "any JSON fits",
        '{"name": "Ada", "title": "Countess"}': "any JSON fits",
        '{"format": {"type": "string"}, "size": {"type": "integer"}}': '"size" is not a keyword',
        '{"name": "sky", "schema": {"sky": "string"}}': "any JSON fits",
        '{"type": "object", "propertes": {}}': '"propertes" is not a keyword',
        '{"type": "array", "items": {"anyOf": [{"properties": {"a": {"<b>": 1}}}]}}': '"<b>" is not a keyword',
        '{"properties": {"sky": {"type": "string"}}}': 'has no "type"',
    }
    for typed, hint in hints.items():
        fill(page, response_format=typed)
        expect(page.locator("#response_format-hint")).to_contain_text(hint)
    for typed in ("", '{"type": ', '{"enum": [{"any": "data"}], "description": "One value."}'):
        fill(page, response_format=typed)
        expect(page.locator("#response_format-hint")).to_be_hidden()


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
    assert replies(tab)[0].startswith(" {your list · redact}[redacted]")
    assert (blocked.locator(".intervened").count() > 0, free.locator(".intervened").count()) == (True, 0)
    assert len({card.locator(".summary").inner_text().partition("seed")[2] for card in (blocked, free)}) == 1
    assert blocked.bounding_box()["y"] == free.bounding_box()["y"]
    assert len(set(free.locator(".token").evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)"))) > 2
    command = copy_command(tab)
    assert KEY not in command
    assert curl(command, KEY)["text"] == "".join(blocked.locator(".token").all_text_contents())
