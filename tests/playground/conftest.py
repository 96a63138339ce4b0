import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.driving import DESKTOP
from tests.programs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def screen():
    return DESKTOP


@pytest.fixture
def blank_page(browser, screen, url):
    """Fails its test if a script throws, or if anything is fetched from another server."""
    page = browser.new_page(**screen)
    errors, addresses = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(address.startswith(url) for address in addresses)
