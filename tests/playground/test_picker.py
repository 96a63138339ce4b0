"""Choosing among several models, which load when they are first needed."""

import pytest
from playwright.sync_api import expect

from tests.api.scripted import KEYS, ScriptedModel, ScriptedRegistry, serving
from tests.playground.driving import DESKTOP, connect, converse, phone
from tests.text.templates import TEMPLATES
from tests.text.vocabularies import save_tokenizer

BASE = "org/<b>a-base-model-with-a-name-that-is-wider-than-a-phone</b>"


@pytest.fixture
def models(tmp_path_factory):
    chat = save_tokenizer(tmp_path_factory.mktemp("chat"), template=TEMPLATES["hermes"])
    base = save_tokenizer(tmp_path_factory.mktemp("base"), template=None)
    return [ScriptedModel(base, "minilm", "embed"), ScriptedModel(chat, "chatty"), ScriptedModel(base, BASE)]


@pytest.fixture
def url(browser, models):
    with serving(ScriptedRegistry(models)) as client:
        yield str(client.base_url)


@pytest.mark.parametrize("screen", [pytest.param(DESKTOP, id="desktop"), phone(320, 568)])
def test_the_picker_shows_each_state_and_sends_requests_to_its_choice(blank_page, url, models, screen):
    embedder, chatty, base = models
    chatty.engine.warm.set()
    page = connect(blank_page, url, KEYS[0])
    picker, options = page.get_by_label("Model"), page.locator("#picker option")
    expect(options).to_have_text(["minilm · embedder · not loaded", "chatty", f"{BASE} · not loaded"])
    expect(options.first).to_be_disabled()
    converse(page, "Hello")
    assert len(chatty.engine.requests) == 1

    picker.select_option(BASE)
    expect(options.last).to_have_text(f"{BASE} · loading…")
    base.engine.warm.set()
    expect(page.locator(".candidate").first).to_be_visible()
    assert base.engine.requests and len(chatty.engine.requests) == 1 and embedder.state == "unloaded"
    assert page.evaluate("document.documentElement.scrollWidth") == screen["viewport"]["width"]
    page.reload()
    expect(picker).to_have_value(BASE)
