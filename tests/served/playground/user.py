"""What a user does in the playground, and what the page then shows."""

import json
import subprocess

from playwright.sync_api import expect

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
REPLY = "The blue moon rose."
TEXT_WITH_LABELS = """function read(node) {
  return node.matches?.(".echo") ? "" : node.matches?.(".hit") ? `{${node.dataset.label}}`
    : node.data ?? [...node.childNodes].map(read).join("");
}"""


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


def expect_problem_at(page, box):
    """The box has the focus, and the message is on screen just below it."""
    control = page.locator(f"#{box}")
    expect(control).to_be_focused()
    expect(problem(page)).to_be_in_viewport(ratio=0.9)
    above = control.bounding_box()
    assert 0 <= problem(page).bounding_box()["y"] - above["y"] - above["height"] < 20
