"""A request past each stated limit: its name, path, body, status and a word of the refusal."""

import json

from tailrace.server.text import limits
from tests.api.scripted import HELLO

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


def constrained(**constraint):
    return {"prompt": "a", "structured_outputs": constraint}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def oversized():
    chain = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(9000)} | {"d9000": {}}
    tools = [{"function": {"name": "f"}}] * (limits.TOOLS + 1)
    scoring = {"prompt": [[40] * 1000] * 2, "n": limits.CHOICES, "logprobs": 20, "echo": True}
    cases = [
        ("body size", COMPLETE, {"prompt": "a" * limits.BODY_BYTES}, 413, "bytes"),
        ("body nodes", COMPLETE, {"prompt": [[]] * 1_500_000}, 413, "arrays"),
        ("body nesting", COMPLETE, '{"prompt": ' + "[" * 100_000, 400, "recursion"),
        ("5 MB message", CHAT, {"messages": [{"role": "user", "content": "word " * 10**6}]}, 400, "context"),
        ("one 5 MB word", COMPLETE, {"prompt": "a" * 5_000_000}, 400, "context"),
        ("quoted controls", CHAT, {"messages": [{"role": "user", "content": "<s>" * 10**6}]}, 400, "context"),
        ("body items", COMPLETE, {"prompt": [1] * 2_500_000}, 413, "items"),
        ("token ids", COMPLETE, {"prompt": [1] * limits.BODY_ITEMS}, 400, "context"),
        ("wrong items", COMPLETE, {"prompt": [None] * 10**6}, 400, "prompt"),
        ("wrong biases", COMPLETE, {"prompt": "a", "logit_bias": dict.fromkeys(range(150_000))}, 400, "bias"),
        (
            "content parts",
            CHAT,
            {"messages": [{"role": "user", "content": [{"text": "a"}] * 90_000}]},
            400,
            "context",
        ),
        ("messages", CHAT, {"messages": HELLO * (limits.MESSAGES + 1)}, 400, "messages"),
        ("tools", CHAT, {"messages": HELLO, "tools": tools}, 400, "tools"),
        ("n", COMPLETE, {"prompt": "a", "n": limits.CHOICES + 1}, 400, "n:"),
        ("prompts", COMPLETE, {"prompt": ["a"] * 1000, "n": 3}, 400, "prompts times n"),
        ("stops", COMPLETE, {"prompt": "a", "stop": ["a"] * (limits.STOPS + 1)}, 400, "stop"),
        ("stop length", COMPLETE, {"prompt": "a", "stop": "a" * (limits.STOP_LENGTH + 1)}, 400, "stop"),
        ("top logprobs", COMPLETE, {"prompt": "a", "logprobs": limits.TOP_LOGPROBS + 1}, 400, "logprobs"),
        ("all logprobs", COMPLETE, scoring, 400, "logprobs"),
        ("reply size", COMPLETE, scoring | {"prompt": [[40] * 1000] * 10, "logprobs": None}, 400, "reply"),
        ("tokenizing", "/tokenize", {"prompt": "a" * 5_000_000}, 400, str(limits.COUNTED_TOKENS)),
        ("schema nesting", COMPLETE, constrained(json=nested(150)), 400, "structured_outputs"),
        (
            "schema references",
            COMPLETE,
            constrained(json={"$ref": "#/$defs/d0", "$defs": chain}),
            400,
            "too deep",
        ),
        ("grammar size", COMPLETE, constrained(regex="a" * limits.GRAMMAR_BYTES), 400, "larger"),
        ("grammar time", COMPLETE, constrained(regex="a?" * 100_000), 400, "within the limit"),
    ]
    return [
        (name, path, body if isinstance(body, str) else json.dumps(body), status, word)
        for name, path, body, status, word in cases
    ]
