"""The page's texts and figures are those of the API, with real weights."""

import math
import re

import httpx
import pytest
from playwright.sync_api import expect

from tailrace.server.cli.files import read_text
from tests.playground.driving import button, connect, converse, editor, send, write
from tests.servers import running_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "open sesame"
MARKUP = '<img src=x onerror="window.injected=1"><b>bold</b> 🌊 café'


@pytest.fixture(scope="module")
def url(browser):
    with running_server(MODEL, "--api-key", KEY, "--speculation=off", "--max-model-len=1024") as server:
        yield server.url


@pytest.fixture
def page(blank_page, url):
    page = connect(blank_page, url, KEY)
    expect(page.locator("#model")).to_have_text(MODEL)
    page.locator("[name=temperature]").fill("0")
    page.locator("[name=max_tokens]").fill("16")
    return page


def ask(url, route, **body):
    headers = {"Authorization": f"Bearer {KEY}"}
    reply = httpx.post(f"{url}/v1/{route}", json=body | {"temperature": 0}, headers=headers, timeout=60)
    return reply.json()["choices"][0]


def next_tokens(url, text):
    return ask(url, "completions", prompt=text, logprobs=20, max_tokens=1)["logprobs"]["top_logprobs"][0]


def tokens_and_losses(url, text):
    scores = ask(url, "completions", prompt=text, logprobs=0, echo=True, max_tokens=0)["logprobs"]
    return scores["tokens"], [-logprob for logprob in scores["token_logprobs"][1:]]


def perplexity(losses):
    return f"{math.exp(sum(losses) / len(losses)):.1f}"


def percents(shares):
    return ["<0.1%" if 0 < share < 0.001 else f"{share:.1%}" for share in shares]


def test_chat_streams_the_servers_answers_and_keeps_the_history(page, url):
    messages = []
    for question in ("My name is Ada.", "What is my name?"):
        messages.append({"role": "user", "content": question})
        messages.append(ask(url, "chat/completions", messages=messages, max_tokens=16)["message"])
        converse(page, question)
    expect(page.locator(".question, .content")).to_have_text([message["content"] for message in messages])
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d$"))


def test_a_refused_message_shows_why_and_is_not_lost(page):
    send(page, "word " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024")
    expect(page.get_by_label("Message")).to_have_value("word " * 2000)
    expect(page.locator("article")).to_have_count(0)


def test_the_sliders_change_the_shares_but_not_the_models_probabilities(page, url):
    text = "The capital of France is"
    top = next_tokens(url, text)
    write(page, text)
    expect(page.locator("#columns span")).to_have_text(["Model's probability", "After sliders"])
    expect(page.locator(".share")).to_have_text(percents([1] + [0] * 19))
    page.locator("[name=temperature]").fill("1.5")
    page.locator("[name=top_k]").fill("3")
    weights = [math.exp(logprob / 1.5) for logprob in list(top.values())[:3]]
    shares = [weight / sum(weights) for weight in weights]
    expect(page.locator(".share")).to_have_text(percents(shares + [0] * 17))
    expect(page.locator(".probability")).to_have_text(percents(map(math.exp, top.values())))
    page.locator(".candidate").nth(1).click()
    expect(editor(page)).to_have_value(text + list(top)[1])


def test_text_is_coloured_by_surprise_and_continued(page, url):
    text = "One, two, three, four, giraffe"
    tokens, losses = tokens_and_losses(url, text)
    write(page, text)
    expect(page.locator("#perplexity")).to_have_text(perplexity(losses))
    spans = page.locator("#surprise span")
    assert spans.all_text_contents() == tokens
    colours = spans.evaluate_all("spans => spans.map(span => +span.style.getPropertyValue('--surprise'))")
    assert colours[1:] == pytest.approx([min(loss / 10, 1) for loss in losses])

    button(page, "Continue").click()
    expect(editor(page)).to_have_value(text + ask(url, "completions", prompt=text, max_tokens=16)["text"])


def test_perplexity_is_of_the_text_that_the_command_would_read(page, url, tmp_path):
    text = "\n  The river turns the wheel.\n"
    (tmp_path / "text").write_text(text)
    tokens, losses = tokens_and_losses(url, read_text(tmp_path / "text"))
    write(page, text)
    expect(page.locator("#perplexity")).to_have_text(perplexity(losses))
    assert page.locator("#surprise span").all_text_contents() == tokens
    assert page.locator("#surprise").text_content() == text
    expect(page.locator(".probability")).to_have_text(
        percents(map(math.exp, next_tokens(url, text).values()))
    )


def test_a_text_past_the_context_shows_no_figure_of_the_last_one(page):
    write(page, "The river turns the wheel.")
    editor(page).fill("word " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024")
    expect(page.locator("#perplexity")).not_to_contain_text(re.compile(r"\d"))
    expect(page.locator(".candidate, #surprise span")).to_have_count(0)
    expect(page.locator("#coverage")).to_be_empty()
    write(page, "The river")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_markup_in_the_editor_stays_text(page):
    write(page, MARKUP)
    assert "".join(page.locator("#surprise span").all_text_contents()) == MARKUP
    expect(page.locator("main img, #copy b")).to_have_count(0)
