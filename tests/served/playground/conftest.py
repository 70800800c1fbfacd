"""The playground in Chromium, in front of a scripted model."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.scripted import says
from tests.served.playground.server import ScriptedServer
from tests.served.playground.user import (
    LAPTOP,
    REPLY,
    fill,
)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def context():
    """With no Chromium on the path, it takes the one that `make setup` had Playwright fetch."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True)


@pytest.fixture(scope="package")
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
    # The page stores itself as it is left, which the next test must not see.
    shared_tab.evaluate("() => { sessionStorage.clear(); Storage.prototype.setItem = () => {}; }")
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture(scope="package")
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
