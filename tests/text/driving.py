"""Runs the front end on given tokens, with no engine."""

from functools import cache

from tailrace.server.messages import Delta, Ready
from tailrace.server.text.frontend import Frontend
from tailrace.server.text.request import Conversation, Generation, Options, Tool
from tailrace.server.text.template import ChatTemplate
from tests.text.vocabularies import tiny_tokenizer

CONTEXT = 2048
HELLO = ({"role": "user", "content": "Hello"},)
PLACE = {"city": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
WEATHER = Tool("weather", "Forecast.", {"type": "object", "properties": PLACE, "required": ["city"]})
TOOLS = (WEATHER, Tool("now"))


@cache
def frontend(template=None, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    ready = Ready(CONTEXT, vocab_size=tokenizer.size + 7, page_size=16, cache_pages=256, description="none")
    return Frontend(tokenizer, template and ChatTemplate(tokenizer, template), ready)


def chat(template, messages=HELLO, options=None, tokenizer=None, **conversation):
    generation = Generation(
        Options(**options or {}), Conversation(messages, **conversation), prompt_field="messages"
    )
    return frontend(template, tokenizer).prepare(generation).outputs[0]


def complete(prompt="Hello", tokenizer=None, **options):
    return frontend(None, tokenizer).prepare(Generation(Options(**options), [prompt])).outputs[0]


def play(output, tokens, per_step=1, finish="stop"):
    """Feeds tokens until the answer ends, and returns the events."""
    events = []
    for start in range(0, len(tokens), per_step):
        last = start + per_step >= len(tokens)
        events.append(
            output.feed(Delta(0, tuple(tokens[start : start + per_step]), finish if last else None))
        )
        if output.answer.finish:
            break
    return events
