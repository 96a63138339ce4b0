"""Runs the front end on given tokens, with no engine."""

import json
from functools import cache

from llguidance import LLMatcher

from tailrace.server.messages import Delta, Ready
from tailrace.server.text.frontend import Frontend
from tailrace.server.text.request import Conversation, Generation, Options, Tool
from tailrace.server.text.template import ChatTemplate
from tests.text.templates import real
from tests.text.vocabularies import tiny_tokenizer

CONTEXT = 2048
HELLO = ({"role": "user", "content": "Hello"},)
PLACE = {"city": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
WEATHER = Tool("weather", "Forecast.", {"type": "object", "properties": PLACE, "required": ["city"]})
TOOLS = (WEATHER, Tool("now"))


@cache
def frontend(template=None, tokenizer=None, context=CONTEXT):
    tokenizer = tokenizer or tiny_tokenizer()
    ready = Ready(context, vocab_size=tokenizer.size + 7, page_size=16, cache_pages=256, description="none")
    return Frontend(tokenizer, template and ChatTemplate(tokenizer, template), ready)


def chat(template, messages=HELLO, options=None, tokenizer=None, context=CONTEXT, **conversation):
    generation = Generation(
        Options(**options or {}), Conversation(messages, **conversation), prompt_field="messages"
    )
    return frontend(template, tokenizer, context).prepare(generation).outputs[0]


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


def say(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content="", **more):
    """The assistant's turn with these (name, arguments), and a result for each."""
    made = [
        {
            "id": f"call{len(str(arguments)):03}{number:02}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for number, (name, arguments) in enumerate(calls)
    ]
    results = [
        say("tool", f"result{call['id']}", tool_call_id=call["id"], name=call["function"]["name"])
        for call in made
    ]
    return [say("assistant", content, tool_calls=made, **more), *results]


class Chat:
    """One request to a model with a real template."""

    def __init__(self, name, messages=HELLO, options=None, tokenizer=None, **conversation):
        source, own_tokenizer = real(name)
        self.tokenizer = tokenizer or own_tokenizer
        self.output = chat(source, messages, options, self.tokenizer, 100_000, **conversation)
        self.request = self.output.request
        self.prompt = self.tokenizer.decode(self.request.prompt)

    def hears(self, said, finish="stop"):
        """The answer's blocks, with each call's arguments parsed."""
        play(self.output, self.tokenizer.encode(said), finish=finish)
        return [
            (block.name, json.loads(block.text)) if block.kind == "call" else (block.kind, block.text)
            for block in self.output.answer.blocks
        ]

    def allows(self, said):
        matcher = LLMatcher(self.tokenizer.guidance, self.request.grammar, log_level=0)
        return matcher.consume_tokens(self.tokenizer.encode(said)) and matcher.is_accepting()
