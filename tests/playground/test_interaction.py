"""Layout, keys, focus and failures, against the real front end over a scripted engine."""

import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.api.scripted import KEYS, MODEL, eventually, scripted_server
from tests.playground.driving import (
    button,
    connect,
    converse,
    editor,
    enter_key,
    on_desktop_and_phone,
    phone,
    send,
    write,
)
from tests.text.templates import TEMPLATES
from tests.text.vocabularies import save_tokenizer

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> 🌊"
BROKEN = "The connection broke before the reply was complete."
KEPT = "[sessionStorage.getItem('key'), localStorage.length, document.cookie, key.value]"
BAD_GATEWAY = {"status": 502, "content_type": "text/html", "body": "<html><h1>502 Bad Gateway</h1></html>"}


@pytest.fixture
def template():
    return TEMPLATES["hermes"]


@pytest.fixture
def http(browser, tmp_path, template):
    with scripted_server(save_tokenizer(tmp_path, template=template)) as client:
        yield client


@pytest.fixture
def url(http):
    return str(http.base_url)


@pytest.fixture
def page(blank_page, url):
    return connect(blank_page, url, KEYS[0])


def begin_endless_reply(page, http):
    http.engine.say("Hello red", ending=None)
    send(page, "Tell me more")
    expect(page.locator(".content").last).to_have_text("Hello red")


def next_messages(page, text):
    with page.expect_request("**/chat/completions") as sent:
        send(page, text)
    return [message["content"] for message in sent.value.post_data_json["messages"]]


def fits_sideways(page, screen):
    widths = "[document.documentElement, transcript, sheet].map(box => box.scrollWidth)"
    return max(page.evaluate(widths)) <= screen["viewport"]["width"]


@pytest.mark.parametrize("screen", [phone(390, 664), phone(320, 568), phone(664, 390)])
def test_a_phone_keeps_the_reply_in_view_and_never_scrolls_sideways(blank_page, http, url, screen):
    page = blank_page
    page.goto(url)
    expect(page.get_by_role("dialog")).to_be_in_viewport(ratio=1)
    enter_key(page, KEYS[0])
    http.engine.say(" red fox\n\n" * 40 + "Hello" * 200)
    for question in ("Hello", "x" * 200):
        page.get_by_label("Seed").fill("1")  # which lies below the chat
        converse(page, question)
        for part in (
            page.locator(".note", has_text="Max tokens").last,
            button(page, "Send"),
            page.locator("nav"),
        ):
            expect(part).to_be_in_viewport(ratio=0.99)
    page.get_by_label("Message").fill("A draft\n" * 9)
    expect(page.locator(".reply .note").last).to_be_in_viewport()
    assert fits_sideways(page, screen)
    write(page, "x" * 200)
    assert fits_sideways(page, screen)


@on_desktop_and_phone
def test_reasoning_is_shown_apart_and_is_not_sent_back(page, http):
    http.engine.say("<think>the red fox?</think>Hello")
    converse(page, "Who?")
    expect(page.locator(".reasoning, .content")).to_have_text(["the red fox?", "Hello"])
    expect(page.locator(".reply .note")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_be_hidden()
    http.engine.say("Hello")
    assert next_messages(page, "Why?") == ["Who?", "Hello", "Why?"]
    expect(page.get_by_text("Reasoning").last).to_be_hidden()


def test_what_max_tokens_cuts_off_is_marked(page, http):
    page.locator("[name=max_tokens]").fill("16")
    http.engine.say("<think>" + " red" * 20)
    converse(page, "Who?")
    expect(page.locator(".reasoning, .content")).to_have_text([" red" * 15, ""])
    expect(page.locator(".reply .note")).to_have_text("Cut off at Max tokens.")
    write(page, "Hello")
    button(page, "Continue").click()
    expect(page.locator("#text-note")).to_have_text("Cut off at Max tokens.")


def test_markup_from_the_user_or_the_model_stays_text(page, http):
    http.engine.say(f"<think>{MARKUP}</think>{MARKUP}")
    converse(page, MARKUP)
    for _ in range(2):
        expect(page.locator(".question, .reasoning, .content")).to_have_text([MARKUP] * 3)
        page.reload()


@on_desktop_and_phone
def test_stop_and_escape_end_the_work_and_leave_the_focus_in_the_field(page, http):
    for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
        begin_endless_reply(page, http)
        button(page, "Stop").focus()
        stop()
        expect(page.locator(".reply .note").last).to_have_text("Stopped.")
        expect(page.get_by_label("Message")).to_be_focused()
        eventually(lambda: http.engine.aborted)


def test_a_double_click_counts_once(page, http):
    http.engine.say(" red", ending=None)
    page.get_by_label("Message").fill("Hello")
    button(page, "Send").dblclick()
    expect(page.locator(".content")).to_have_text("red")
    button(page, "Stop").click()
    http.engine.say(" red")
    write(page, "Hello")
    http.engine.say(" fox", ending=None)
    button(page, "Continue").dblclick()
    expect(page.locator("#continuation")).to_have_text("fox")
    button(page, "Stop").dblclick(delay=50)
    expect(editor(page)).to_have_value("Hello fox")
    expect(editor(page)).to_be_editable()
    expect(editor(page)).to_be_focused()


def test_a_refused_continuation_says_why_and_leaves_the_scores(page):
    page.locator("[name=max_tokens]").fill("1024")
    write(page, "x" * 1500)
    button(page, "Continue").click()
    expect(page.locator("#candidates:not([inert])")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 2048")
    expect(page.locator("#perplexity")).to_have_text("1.6")
    expect(editor(page)).to_be_editable()


@on_desktop_and_phone
def test_continue_and_a_candidate_keep_the_focus_and_are_undone_one_at_a_time(page, http):
    http.engine.say(" red\n\n fox")
    write(page, "Hello")
    page.keyboard.type("!")
    page.keyboard.press("Control+Enter")
    expect(editor(page)).to_have_value("Hello! red\n\n fox")
    button(page, "Continue").click()
    expect(editor(page)).to_have_value("Hello!" + " red\n\n fox" * 2)
    expect(editor(page)).to_be_focused()
    page.locator("#candidates:not([inert]) .candidate").first.click()
    expect(editor(page)).to_have_value("Hello!" + " red\n\n fox" * 2 + " red")
    page.keyboard.type("?")
    for text in (" red\n\n fox" * 2 + " red", " red\n\n fox" * 2, " red\n\n fox", ""):
        page.keyboard.press("Control+z")
        expect(editor(page)).to_have_value("Hello!" + text)
    page.keyboard.press("Control+Shift+z")
    expect(editor(page)).to_have_value("Hello! red\n\n fox")


def test_a_candidate_is_chosen_once_and_brought_into_view(page):
    write(page, "Hello\n" * 50)
    page.locator("#surprise span").first.scroll_into_view_if_needed()
    page.locator(".candidate").first.dblclick()
    expect(page.locator("#surprise span", has_text="red")).to_be_in_viewport()
    expect(editor(page)).to_have_value("Hello\n" * 50 + " red")
    expect(editor(page)).to_be_focused()


def test_a_continuation_that_ends_behind_the_chat_goes_to_the_text(page, http):
    write(page, "Hello")
    http.engine.say(" fox", ending=None)
    button(page, "Continue").click()
    expect(page.locator("#continuation")).to_have_text("fox")
    page.get_by_role("tab", name="Chat").click()
    page.get_by_label("Message").press("Escape")
    expect(editor(page)).to_have_value("Hello fox")
    expect(page.get_by_label("Message")).to_have_value("")


def test_a_reload_keeps_the_chat_the_text_and_the_settings(page, http):
    write(page, "the fox")
    page.get_by_role("tab", name="Chat").click()
    converse(page, "Hello")
    begin_endless_reply(page, http)
    fields = {"[name=top_k]": "7", "[name=seed]": "3", "#system": "Be brief.", "#message": "A draft"}
    for field, value in fields.items():
        page.locator(field).fill(value)
    page.reload()
    for field, value in (fields | {"#text": "the fox"}).items():
        expect(page.locator(field)).to_have_value(value)
    expect(page.locator("output").nth(1)).to_have_text("7")
    expect(page.locator(".reply .note")).to_have_text(["", BROKEN])
    assert list(map(str.strip, next_messages(page, "Go on"))) == [
        "Be brief.",
        *("Hello", "red fox"),
        *("Tell me more", "Hello red"),
        "Go on",
    ]
    page.keyboard.press("Escape")
    button(page, "New chat").click()
    page.reload()
    expect(page.locator("article")).to_have_count(0)


def test_only_an_accepted_key_is_kept_and_only_for_the_tab(blank_page, url):
    page = blank_page
    page.goto(f"{url}#complete")  # where two requests ask for the key at once
    enter_key(page, "wrong")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    assert page.evaluate(KEPT) == [None, 0, "", ""]
    enter_key(page, KEYS[0])
    expect(page.locator(".candidate").first).to_be_visible()
    page.reload()
    expect(page.get_by_label("Model")).to_have_value(MODEL)
    assert page.evaluate(KEPT) == [KEYS[0], 0, "", ""]


@on_desktop_and_phone
def test_a_server_that_dies_leaves_both_turns_and_a_note(page, http):
    begin_endless_reply(page, http)
    for connection in list(http.server.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    expect(page.locator(".question, .content, .reply .note")).to_have_text(
        ["Tell me more", "Hello red", BROKEN]
    )
    begin_endless_reply(page, http)
    http.engine.die()
    expect(page.locator(".reply .note").last).to_contain_text("The engine has died.")
    expect(page.locator("#model")).not_to_have_class("connected")
    expect(page.locator("#connection")).to_contain_text("Trying again")
    send(page, "Hello?")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("Hello?")
    expect(page.locator("article")).to_have_count(2)


def test_the_page_recovers_from_a_proxys_errors(blank_page, url):
    page = blank_page
    page.route("**/v1/**", lambda route: route.fulfill(**BAD_GATEWAY))
    page.goto(url)
    expect(page.locator("#connection")).to_contain_text("The server answered 502")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("The server answered 502")
    page.unroute("**/v1/**")
    enter_key(page, KEYS[0])
    expect(page.locator("#model")).to_have_class("connected")
    expect(page.locator("#connection")).to_be_hidden()
    button(page, "Send").click()
    expect(page.locator(".question, .content")).to_have_text(["Hello", "red fox"])


def test_a_stream_that_a_proxy_ends_early_is_marked(page):
    write(page, "Hello")
    event = {"choices": [{"delta": {"content": "Half"}, "text": " half", "finish_reason": None}]}
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(event)}\n\ndata: {{"))
    button(page, "Continue").click()
    expect(editor(page)).to_have_value("Hello half")
    expect(page.locator("#text-note")).to_have_text(BROKEN)
    page.get_by_role("tab", name="Chat").click()
    converse(page, "Hello")
    expect(page.locator(".content, .reply .note")).to_have_text(["Half", BROKEN])


@pytest.mark.parametrize("template", [None])
def test_a_model_without_a_template_opens_on_complete(page):
    expect(page.locator(".candidate").first).to_be_visible()
    page.get_by_role("tab", name="Chat").click()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("no chat template")


@pytest.mark.parametrize("template", [None])
def test_an_embedder_names_the_routes_that_it_serves(blank_page, http, url):
    frontend = http.service.frontend
    frontend.ready = replace(frontend.ready, task="embed")
    http.registry.models[0].task = "embed"
    page = connect(blank_page, url, KEYS[0])
    expect(page.get_by_role("alert")).to_contain_text("/v1/embeddings")
    page.get_by_role("tab", name="Chat").click()
    send(page, "Hello")
    expect(page.locator("#chat-error")).to_contain_text("/v1/embeddings")
    expect(page.locator("#model")).to_have_class("connected")
