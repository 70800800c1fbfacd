"""The playground can be read and reached on any screen."""

from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.scripted import id_of, prefers, says
from tests.served.playground.user import (
    LAPTOP,
    PHONE,
    copy_command,
    run,
    start,
    wait_for_text,
    wait_until_done,
)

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
# The place on the page of each control that Tab reaches, with no part scrolled.
PLACES = """() => {
  for (const node of document.querySelectorAll("*")) node.scrollTop = 0;
  document.querySelector("#actions").style.position = "static";
  return visited.map((node) => ({id: node.id || node.className, ...node.getBoundingClientRect().toJSON()}));
}"""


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


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
@pytest.mark.parametrize("mode", ["prompt", "chat"])
def test_tab_follows_the_order_on_screen(page, size, mode):
    page.set_viewport_size(size)
    page.locator(f"#{mode}-mode").check()
    run(page, blocked_phrases="river")
    copy_command(page)
    page.evaluate("() => { visited = []; addEventListener('focusin', (event) => visited.push(event.target)); }")
    page.locator(f"#{mode}-mode").focus()
    while page.evaluate("document.activeElement.textContent") != "Length and sampling":
        page.keyboard.press("Tab")
    places = page.evaluate(PLACES)
    assert {"run", "close-command", "output", "blocked_phrases"} <= {place["id"] for place in places}
    for one, following in pairwise(places):
        is_below = following["top"] >= one["bottom"] - 1
        is_to_the_right = following["left"] >= one["right"] and (size == LAPTOP or following["bottom"] > one["top"])
        assert is_below or is_to_the_right, (one, following)


def test_a_phone_shows_the_chat_first_and_the_command_can_be_closed(chat):
    chat.set_viewport_size(PHONE)
    chat.evaluate("scrollTo(0, 0)")
    expect(chat.get_by_label("Your message")).to_be_in_viewport(ratio=1)
    chat.get_by_text("Length and sampling").tap()
    expect(chat.get_by_role("button", name="Run")).to_be_in_viewport(ratio=1)
    for close in (chat.get_by_role("button", name="Close").tap, lambda: chat.locator("#curl").press("Escape")):
        copy_command(chat)
        expect(chat.locator("#curl")).to_be_in_viewport()
        close()
        expect(chat.locator("#curl")).to_be_hidden()
        expect(chat.get_by_role("button", name="Copy as curl")).to_be_focused()
