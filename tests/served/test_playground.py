"""The playground in Chromium. Only the last test needs Ray and a real model."""

import hashlib
import json
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from deployments.status import BlocklistStatus
from deployments.tokenizer.errors import ApiError
from tests.scripted import id_of, prefers, rambles, says
from tests.served.conftest import KEY
from tests.served.playground_server import ScriptedServer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
REPLY = "The blue moon rose."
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
TEXT_WITH_LABELS = """function read(node) {
  return node.matches?.(".echo") ? "" : node.matches?.(".hit") ? `{${node.dataset.label}}`
    : node.data ?? [...node.childNodes].map(read).join("");
}"""
# Painting the backgrounds and then the text colour on a canvas lets the browser blend them.
LOWEST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  return [...document.body.querySelectorAll(":not(:disabled)")]
    .filter((node) => node.checkVisibility() && (hasText(node) || node.matches(".hit, [placeholder]")))
    .map((node) => {
      const style = getComputedStyle(node, node.matches(".hit") ? "::before" : hasText(node) ? null : "::placeholder");
      const [back, text] = [luminance([...behind(node), style.backgroundColor]), luminance([style.color])];
      return [Math.max(back / text, text / back), node.outerHTML];
    }).sort((a, b) => a[0] - b[0])[0];
}"""


@pytest.fixture(scope="module")
def context():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True)


@pytest.fixture(scope="module")
def shared_tab(context):
    """Opening a tab costs more than most of these tests do."""
    return context.new_page()


@pytest.fixture
def tab(shared_tab):
    """Fails a test in which the page throws, breaks its Content-Security-Policy, or asks another host."""
    urls, errors = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.extend([message.text] * ("Content Security Policy" in message.text)),
    }
    for event, listener in listeners.items():
        shared_tab.on(event, listener)
    shared_tab.set_viewport_size(LAPTOP)
    shared_tab.emulate_media(color_scheme="light")
    yield shared_tab
    for event, listener in listeners.items():
        shared_tab.remove_listener(event, listener)
    shared_tab.unroute_all(behavior="ignoreErrors")
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("scripted"), max_tokens=512).serving() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset(says(REPLY))
    yield shared_server
    shared_server.release()


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    expect(tab.locator("#about")).to_contain_text("scripted")
    fill(tab, prompt=">", blocked_phrases="")
    return tab


@pytest.fixture
def chat(page):
    page.get_by_label("Chat", exact=True).check()
    return page


def fill(page, **values):
    for name, value in values.items():
        box = page.locator(f"#{name}")
        if not box.is_visible():
            page.locator("details", has=box).locator("summary").click()
        box.fill(str(value))


def start(page, **values):
    fill(page, **values)
    page.keyboard.press("Control+Enter")


def wait_until_done(page):
    expect(page.locator("#stop")).to_be_disabled()


def run(page, **values):
    start(page, **values)
    wait_until_done(page)


def replies(page):
    """Each card's text, with each hit's label in braces."""
    return page.locator(".runs .output:visible").evaluate_all(f"all => all.map({TEXT_WITH_LABELS})")


def wait_for_text(page):
    expect(page.locator(".runs .run").first.locator(".token").first).to_be_attached()


def said(request):
    return [message["content"] for message in request["messages"]]


def copy_command(page):
    page.get_by_role("button", name="Copy as curl").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    return page.evaluate("navigator.clipboard.readText()")


def curl(command, key=""):
    return json.loads(subprocess.check_output(f"BRIDLE_API_KEY={key}; {command} -s --noproxy '*'", shell=True))


def problem(page):
    return page.locator("#problem")


# Blocking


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


# JSON output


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


# Lines that would not match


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


# The chat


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
    server.hold(after_text=after_text)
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
    server.hold(after_text=False)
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


# Copy as curl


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


# Errors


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


# Readable and reachable


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_four_and_a_half(chat, server, scheme):
    chat.emulate_media(color_scheme=scheme)
    server.script = prefers("The blue moon.", "The blue river.")
    run(chat, blocked_phrases='moon\n"sun"', messages="One", seed=1)
    chat.locator(".output .intervened").click()
    chat.locator(".token").evaluate_all("all => all.forEach(token => token.style.setProperty('--surprise', 1))")
    ratio, markup = chat.evaluate(LOWEST_CONTRAST)
    assert ratio >= 4.5, markup


@pytest.mark.parametrize("size", [LAPTOP, PHONE, {"width": 900, "height": 400}], ids=["laptop", "phone", "low"])
def test_stop_and_the_reply_stay_on_screen_in_a_long_chat(chat, server, size):
    chat.set_viewport_size(size)
    server.script = says("A line.\n" * 6)
    run(chat, blocked_phrases="moon", messages="x" * 120)
    run(chat, messages="Two")
    server.hold()
    start(chat, messages="Three")
    wait_for_text(chat)
    expect(chat.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    expect(chat.locator(".runs .token").first).to_be_in_viewport()
    server.release()
    wait_until_done(chat)
    assert chat.evaluate("document.documentElement.scrollWidth") <= size["width"]
    if size == LAPTOP:
        expect(chat.locator(".summary").last).to_be_in_viewport()
        expect(chat.get_by_label("Your message")).to_be_in_viewport(ratio=1)


def test_probabilities_can_be_reached_by_touch_and_by_keyboard(page):
    page.set_viewport_size(PHONE)
    run(page)
    detail = page.locator(".detail")
    page.locator(".output .token", has_text="moon").tap()
    expect(detail).to_contain_text(f'" moon" 100.0%, token {id_of(" moon")}')
    expect(detail).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Copy as curl").focus()
    expect(detail).to_be_hidden()
    page.keyboard.press("Tab")
    for key, text in (("ArrowRight", "T"), ("ArrowRight", "h"), ("End", "."), ("ArrowLeft", "e"), ("Home", "T")):
        page.keyboard.press(key)
        expect(detail).to_contain_text(f'"{text}" 100.0%')


# The real server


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
