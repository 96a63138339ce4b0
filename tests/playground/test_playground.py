import json
import math
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "open sesame"
MARKUP = '<img src=x onerror="window.injected=1"><b>bold</b> 🌊 café'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def url():
    with running_server(MODEL, "--api-key", KEY, "--speculation=off", "--max-model-len=1024") as server:
        yield server.url


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def locked_page(browser, url):
    page = browser.new_page()
    errors, addresses = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert not errors
    assert all(address.startswith(url) for address in addresses)


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, KEY)
    expect(locked_page.locator("#model")).to_have_text(MODEL)
    locked_page.locator("[name=temperature]").fill("0")
    locked_page.locator("[name=max_tokens]").fill("16")
    return locked_page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def ask(url, route, **body):
    headers = {"Authorization": f"Bearer {KEY}"}
    reply = httpx.post(f"{url}/v1/{route}", json=body | {"temperature": 0}, headers=headers, timeout=60)
    return reply.json()["choices"][0]


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def write(page, text):
    page.get_by_role("tab", name="Complete").click()
    page.get_by_label("Text", exact=True).fill(text)
    expect(page.locator("#candidates:not([inert]) .candidate")).to_have_count(20)


def shares(page):
    return page.locator(".candidate").evaluate_all(
        "rows => rows.map(row => +row.style.getPropertyValue('--share'))"
    )


def test_a_wrong_key_is_asked_for_again(locked_page):
    enter_key(locked_page, "wrong")
    expect(locked_page.get_by_text("The server refused that key.")).to_be_visible()
    enter_key(locked_page, KEY)
    expect(locked_page.locator("#model")).to_have_text(MODEL)


def test_chat_streams_the_servers_answers_and_keeps_the_history(page, url):
    messages = []
    for question in ("My name is Ada.", "What is my name?"):
        messages.append({"role": "user", "content": question})
        messages.append(ask(url, "chat/completions", messages=messages, max_tokens=16)["message"])
        send(page, question)
        expect(page.locator(".turn")).to_have_text([message["content"] for message in messages])
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d$"))


def test_stop_ends_the_work_on_the_server(page, url):
    def finished():
        lines = httpx.get(f"{url}/metrics").text.splitlines()
        return [line for line in lines if line.startswith("vllm:request_success_total")]

    before = finished()
    page.locator("[name=max_tokens]").fill("512")
    send(page, "Write a very long story about a river.")
    expect(page.locator(".content")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    while not re.search(r"^vllm:num_requests_running\S* 0", httpx.get(f"{url}/metrics").text, re.MULTILINE):
        page.wait_for_timeout(50)
    assert finished() == before


def test_a_refused_message_shows_why_and_is_not_lost(page):
    send(page, "word " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024")
    expect(page.get_by_label("Message")).to_have_value("word " * 2000)


def test_bars_follow_the_controls_and_a_click_chooses_the_token(page, url):
    text = "The capital of France is"
    top = ask(url, "completions", prompt=text, logprobs=20, max_tokens=1)["logprobs"]["top_logprobs"][0]
    write(page, text)
    assert shares(page) == [1] + [0] * 19
    page.locator("[name=temperature]").fill("1.5")
    page.locator("[name=top_k]").fill("3")
    weights = [math.exp(logprob / 1.5) for logprob in list(top.values())[:3]]
    assert shares(page) == pytest.approx([weight / sum(weights) for weight in weights] + [0] * 17)
    page.locator(".candidate").nth(1).click()
    expect(page.get_by_label("Text", exact=True)).to_have_value(text + list(top)[1])


def test_text_is_coloured_by_surprise_and_continued(page, url):
    text = "One, two, three, four, giraffe"
    scores = ask(url, "completions", prompt=text, logprobs=0, echo=True, max_tokens=0)["logprobs"]
    losses = [-logprob for logprob in scores["token_logprobs"][1:]]
    write(page, text)
    expect(page.locator("#perplexity")).to_have_text(f"{math.exp(sum(losses) / len(losses)):.1f}")
    spans = page.locator("#surprise span")
    assert spans.all_text_contents() == scores["tokens"]
    colours = spans.evaluate_all("spans => spans.map(span => +span.style.getPropertyValue('--surprise'))")
    assert colours[1:] == pytest.approx([min(loss / 10, 1) for loss in losses])

    page.get_by_role("button", name="Continue").click()
    continued = text + ask(url, "completions", prompt=text, max_tokens=16)["text"]
    expect(page.get_by_label("Text", exact=True)).to_have_value(continued)


def test_markup_from_the_user_or_the_model_stays_text(page):
    event = {"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}}]}
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(event)}\n\n"))
    send(page, MARKUP)
    expect(page.locator(".turn")).to_have_text([MARKUP, MARKUP * 2])
    write(page, MARKUP)
    assert "".join(page.locator("#surprise span").all_text_contents()) == MARKUP
    expect(page.locator("main img, .turn b, #surprise b")).to_have_count(0)
