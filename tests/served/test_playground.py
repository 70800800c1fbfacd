import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.served.conftest import KEY

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, running):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, urls, errors = context.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(running.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(KEY)
    page.keyboard.press("Tab")
    expect(page.locator("#about")).to_contain_text("SmolLM2")
    page.get_by_label("Max tokens").fill("8")
    yield page
    context.close()
    assert not errors
    assert all(url.startswith(running.url) for url in urls)


def run(page, cards):
    page.keyboard.press("Control+Enter")
    expect(page.locator(".summary", has_text="seed")).to_have_count(cards)


def test_runs_with_and_without_blocks_stand_side_by_side_on_one_seed(page):
    run(page, 2)
    blocked, free = page.locator(".run").all()
    expect(free).to_contain_text("Mount Kilimanjaro")
    expect(blocked).not_to_contain_text("Kilimanjaro")
    assert (blocked.locator(".intervened").count() > 0, free.locator(".intervened").count()) == (True, 0)
    assert len({card.locator(".summary").inner_text().partition("seed")[2] for card in (blocked, free)}) == 1
    assert blocked.bounding_box()["y"] == free.bounding_box()["y"]
    assert len(set(free.locator(".token").evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)"))) > 2


def test_beams_are_listed_and_the_copied_curl_gives_them_again(page):
    page.get_by_label("Compare").uncheck()
    page.locator("#prompt").fill("It's the $HOME of")
    page.get_by_label("Beams", exact=True).fill("3")
    run(page, 1)
    page.get_by_role("button", name="Copy as curl").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    reply = json.loads(subprocess.check_output(f"BRIDLE_API_KEY={KEY}; {command} -s", shell=True))
    listed = page.locator(".beams li").all_text_contents()
    assert listed == [f"{choice['score']:.3f} {choice['text']}" for choice in reply["choices"]]
    assert len(listed) == 3


def test_a_chat_keeps_its_turns_at_phone_width(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_label("Chat", exact=True).check()
    for turn, message in enumerate(["Hello", "x" * 80], 1):
        page.get_by_label("Your message").fill(message)
        run(page, 2)
        expect(page.locator("#history li")).to_have_count(2 * turn)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_output_is_shown_as_text_and_errors_are_shown(page):
    page.locator("#prompt").fill("<b>a</b> " * 8 + "<b>a</b>")
    run(page, 2)
    assert "<b>" in "".join(page.locator(".run").last.locator(".token").all_text_contents())
    assert page.locator("#runs b").count() == 0
    page.get_by_label("Max tokens").fill("9999")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert").first).to_contain_text("this server allows at most 512")
