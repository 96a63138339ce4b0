"""What a user does on the page."""

import pytest
from playwright.sync_api import expect

DESKTOP = {"viewport": {"width": 1280, "height": 720}}


def phone(width, height):
    screen = {"viewport": {"width": width, "height": height}, "is_mobile": True, "has_touch": True}
    return pytest.param(screen, id=f"{width}x{height}")


on_desktop_and_phone = pytest.mark.parametrize(
    "screen", [pytest.param(DESKTOP, id="desktop"), phone(390, 664)]
)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def editor(page):
    return page.get_by_label("Text", exact=True)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Connect").click()


def connect(page, url, key):
    page.goto(url)
    enter_key(page, key)
    expect(page.locator("#model")).to_have_class("connected")
    return page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def converse(page, text):
    """Sends a message, and waits for the end of its reply."""
    replies = page.locator("article").count()
    send(page, text)
    expect(page.locator("article:not([aria-busy=true])")).to_have_count(replies + 1)


def write(page, text):
    page.get_by_role("tab", name="Complete").click()
    editor(page).fill(text)
    expect(page.locator("#candidates:not([inert]) .candidate").first).to_be_visible()
