"""What a user cannot take out of a conversation never ends it."""

import copy
import json

import pytest

from tailrace.server.api.http.parsing import parse
from tailrace.server.api.routes import ROUTES
from tailrace.server.text.request import Constraint, read_json
from tests.api.scripted import BODIES, HELLO, MODEL, sse
from tests.text.vocabularies import tiny_tokenizer

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
JSON = {"content-type": "application/json"}
PIXELS = "iVBORw0KGgo" * 5000
NOTE = "[image omitted: this model reads only text]"
PICTURES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}},
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}},
}


def text(words):
    return {"type": "text", "text": words}


def body_of(path, turns, **fields):
    return BODIES[path] | {"input" if path == RESPONSES else "messages": turns} | fields


def conversation(path, turns=HELLO, **fields):
    return parse(json.dumps(body_of(path, turns, **fields)).encode(), ROUTES[path]).generation().prompts


def outline(message):
    calls = (call["function"] for call in message.get("tool_calls", ()))
    extras = [message.get("reasoning_content"), *((call["name"], call["arguments"]) for call in calls)]
    return (message["role"], message["content"], *filter(None, extras))


def tool_round(path, result):
    return (
        HELLO
        + {
            CHAT: [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
                },
                {"role": "tool", "tool_call_id": "c", "content": result},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": result},
            ],
            MESSAGES: [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
            ],
        }[path]
    )


@pytest.mark.parametrize("path", PICTURES)
def test_a_tools_picture_is_a_note_and_a_users_is_refused(http, path):
    for picture in PICTURES.values():
        turns = tool_round(path, [text("A screen:"), picture])
        assert conversation(path, turns).messages[-1]["content"] == f"A screen:\n{NOTE}"
        assert http.post(path, json=body_of(path, turns)).is_success
    refused = http.post(path, json=body_of(path, [{"role": "user", "content": [text("a"), PICTURES[path]]}]))
    assert refused.status_code == 400 and "images are not supported" in refused.text


@pytest.mark.parametrize("path", PICTURES)
@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (None, ""),
        ([], ""),
        (21.5, "21.5"),
        ({"sky": "grå"}, '{"sky": "grå"}'),
        (
            ["a", {"type": "tool_reference", "tool_name": "f"}],
            'a\n{"type": "tool_reference", "tool_name": "f"}',
        ),
        ([{"type": "search_result", "title": "T", "source": "S", "content": [text("B")]}], "T\nS\nB"),
        ([{"type": "document", "source": {"type": "text", "data": "B"}}], "B"),
        ([{"type": "input_file", "file_data": PIXELS}], "[file omitted: this model reads only text]"),
        ({"pages": [PICTURES[MESSAGES]]}, f'{{"pages": ["{NOTE}"]}}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_any_result_becomes_text(path, result, shown):
    assert outline(conversation(path, tool_round(path, result)).messages[-1]) == ("tool", shown)


def test_nested_documents_grow_no_faster_than_their_json():
    result = 'a "quote"'
    for _ in range(12):
        result = {"page": {"type": "document", "source": {"type": "content", "content": result}}}
    assert len(conversation(CHAT, tool_round(CHAT, result)).messages[-1]["content"]) <= len(
        json.dumps(result)
    )


USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
FOUND = {"type": "web_search_result", "url": "U", "encrypted_content": PIXELS}
HISTORIES = {
    "the first function calls": (
        CHAT,
        [
            {"role": "assistant", "content": None, "function_call": CALL["function"]},
            {"role": "function", "name": "f", "content": "R"},
        ],
        [("assistant", "", ("f", '{"a": 1}')), ("tool", "R")],
    ),
    "Anthropic's blocks in chat": (
        CHAT,
        [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "H"}, text("A"), USE]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "R"}, text("U")],
            },
        ],
        [("assistant", "A", "H", ("f", {"a": 1})), ("tool", "R"), ("user", "U")],
    ),
    "a call in both forms": (
        CHAT,
        [{"role": "assistant", "content": [USE], "tool_calls": [CALL]}, {"role": "tool", "content": "R"}],
        [("assistant", "", ("f", '{"a": 1}')), ("tool", "R")],
    ),
    "Mistral's thinking, and refusals": (
        CHAT,
        [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": [text("H")]}, text("A")]},
            {"role": "model", "content": [{"type": "refusal", "refusal": "No"}]},
            {"role": "assistant", "content": None, "refusal": "Never"},
        ],
        [("assistant", "A", "H"), ("assistant", "No"), ("assistant", "Never")],
    ),
    "a custom call with a numbered id, and a drawn picture": (
        CHAT,
        [
            {
                "role": "assistant",
                "tool_calls": [{"id": 7, "type": "custom", "custom": {"name": "f", "input": "I"}}],
            },
            {"role": "tool", "tool_call_id": 7, "content": "R"},
            {"role": "assistant", "content": [PICTURES[CHAT]]},
        ],
        [("assistant", "", ("f", {"input": "I"})), ("tool", "R"), ("assistant", NOTE)],
    ),
    "Anthropic's web search": (
        MESSAGES,
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": PIXELS},
                    USE | {"type": "server_tool_use"},
                    {"type": "web_search_tool_result", "tool_use_id": "c", "content": [FOUND]},
                    text("A") | {"citations": [FOUND]},
                ],
            }
        ],
        [
            ("assistant", "", ("f", {"a": 1})),
            ("tool", '{"type": "web_search_result", "url": "U"}'),
            ("assistant", "A"),
        ],
    ),
    "OpenAI's hosted tools": (
        RESPONSES,
        [
            {"type": "compaction", "encrypted_content": PIXELS},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": PIXELS},
            {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "Q"}},
            {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "R", "error": None},
            {"type": "image_generation_call", "id": "ig_1", "result": PIXELS},
        ],
        [
            ("assistant", "", ("web_search", '{"action": {"query": "Q"}}')),
            ("tool", "completed"),
            ("assistant", "", ("f", "{}")),
            ("tool", "R"),
            ("assistant", "", ("image_generation", "{}")),
            ("tool", NOTE),
        ],
    ),
    "OpenAI's tools that the client runs": (
        RESPONSES,
        [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "H"}]},
            {"type": "computer_call", "call_id": "c", "action": {"type": "click"}},
            {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot"}},
        ],
        [("assistant", "", "H", ("computer", '{"action": {"type": "click"}}')), ("tool", NOTE)],
    ),
}


@pytest.mark.parametrize(("path", "turns", "expected"), HISTORIES.values(), ids=HISTORIES)
def test_other_providers_history_is_read(http, path, turns, expected):
    turns = HELLO + turns + HELLO
    assert list(map(outline, conversation(path, turns).messages[1:-1])) == expected
    assert http.post(path, json=body_of(path, turns)).is_success


@pytest.mark.parametrize(
    ("path", "tools", "more"),
    [
        (CHAT, [{"type": "web_search"}, {"function": {"name": "f"}}], {"web_search_options": {"a": 1}}),
        (RESPONSES, [{"type": "mcp", "server_label": "s"}, {"type": "function", "name": "f"}], {}),
        (
            MESSAGES,
            [{"type": "web_search_20250305", "name": "web_search"}, {"name": "f", "input_schema": {}}],
            {"mcp_servers": [{"name": "s"}]},
        ),
    ],
)
def test_a_hosted_tool_is_skipped_unless_it_is_demanded(http, path, tools, more):
    assert [tool.name for tool in conversation(path, tools=tools, **more).tools] == ["f"]
    assert http.post(path, json=body_of(path, HELLO, tools=tools[:1], **more)).is_success
    demand = {"type": "any"} if path == MESSAGES else "required"
    assert http.post(path, json=body_of(path, HELLO, tools=tools[:1], tool_choice=demand)).status_code == 400


def test_a_template_gets_chats_function_as_it_was_written():
    function = {"parameters": {"type": "object"}, "name": "f", "description": None, "strict": False}
    [tool] = conversation(CHAT, tools=[{"type": "function", "function": function}]).tools
    assert list(tool.declaration()["function"]) == ["parameters", "name", "strict"]


def test_allowed_tools_narrow_the_offer():
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    allowed = {"mode": "required", "tools": tools[1:]}
    for path, choice in ((CHAT, {"allowed_tools": allowed}), (RESPONSES, allowed)):
        asked = conversation(path, tools=tools, tool_choice={"type": "allowed_tools"} | choice)
        assert ([tool.name for tool in asked.tools], asked.tool_choice) == (["g"], "required")


def test_a_custom_tool_has_its_grammar_in_chat_and_responses(gpt, http):
    grammar = {"syntax": "regex", "definition": "[a-z]+"}
    flat = {"type": "custom", "name": "f", "format": {"type": "grammar", **grammar}}
    nested = {"type": "custom", "custom": {"name": "f", "format": {"type": "grammar", "grammar": grammar}}}
    for path, tool in ((RESPONSES, flat), (CHAT, nested)):
        assert conversation(path, tools=[tool]).tools[0].input_form == Constraint(regex="[a-z]+")
    http.engine.say('<tool_call>{"name": "f", "arguments": {"input": "abc"}}</tool_call>' * 2)
    calls = (
        gpt.chat.completions.create(model=MODEL, messages=HELLO, tools=[nested]).choices[0].message.tool_calls
    )
    assert [(call.type, call.custom.input) for call in calls] == [("custom", "abc")] * 2
    *chunks, _ = sse(http.post(CHAT, json=body_of(CHAT, HELLO, tools=[nested], stream=True)))
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [(call["index"], call["custom"]["input"]) for call in calls] == [(0, "abc"), (1, "abc")]


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (MESSAGES, {}, (False, None, None)),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}}, (True, None, 9)),
        (
            MESSAGES,
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            (True, "max", None),
        ),
        (CHAT, {}, (None, None, None)),
        (CHAT, {"reasoning_effort": "xhigh", "thinking_token_budget": 9}, (None, "xhigh", 9)),
        (CHAT, {"reasoning": {"effort": "low"}, "thinking": False}, (False, "low", None)),
        (RESPONSES, {"reasoning": {"effort": "none"}}, (None, "none", None)),
    ],
)
def test_how_each_protocol_asks_for_thinking(path, fields, expected):
    asked = conversation(path, **fields)
    assert (asked.thinking, asked.reasoning_effort, asked.reasoning_budget) == expected


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\uDE00\ud83d\ude00\ud83d\ud83d\n", "\ufffd😀\ufffd\ufffd\n"),
        (rb"\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
        ("😀😀".encode()[:-1], "😀\ufffd"),
        ("é\ud83d".encode(errors="surrogatepass"), "é\ufffd"),
    ],
)
def test_half_an_emoji_is_replaced(written, read):
    assert read_json(b'{"%b": ["%b"]}' % (written, written)) == {read: [read]}


def test_half_an_emoji_in_a_calls_arguments_keeps_the_call(http):
    turns = tool_round(CHAT, "\ud83d")
    turns[1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"a": "\ud83d"})
    assert http.post(CHAT, content=json.dumps(body_of(CHAT, turns)), headers=JSON).is_success
    assert '"arguments": {"a": "\ufffd"}' in tiny_tokenizer().decode(http.engine.requests[0].prompt)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (CHAT, "This model's maximum context length is 2048 tokens"),
        (RESPONSES, "context_length_exceeded"),
        (MESSAGES, " tokens > 2048 maximum"),
    ],
)
def test_an_overflow_is_worded_as_clients_match_it(http, path, words):
    for length in (3000, 100_000):
        reply = http.post(
            path, json=body_of(path, [{"role": "user", "content": " fox" * length}], stream=True)
        )
        assert reply.status_code == 400 and words in reply.text
        assert reply.json()["error"]["message"].startswith("prompt is too long: ") == (path == MESSAGES)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, key))


AWKWARD = [r'"\ud83d"', "9" * 4300, "-" + "9" * 4300, "1e999", "[" * 180 + "]" * 180, '{"type": []}']
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 1}}}


OLLAMA = {
    "/api/chat": {"messages": tool_round(CHAT, "R"), "options": {"seed": 1}, "stream": False},
    "/api/generate": {"prompt": "a", "context": [1], "stream": False},
}


@pytest.mark.parametrize("path", BODIES | OLLAMA)
def test_an_awkward_value_anywhere_is_answered_or_refused(http, path):
    """Each takes the place of every value of a body in turn, and is also tried in every field."""
    body = (BODIES | OLLAMA)[path]
    if path in PICTURES:
        tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
        body = body_of(path, tool_round(path, [text("R")]), tools=tools, metadata={"a": 1})
    body = dict.fromkeys(ROUTES[path].model_fields) | body | {"logit_bias": {"40": 1}}
    for *steps, last in filter(None, places(body)):
        changed = inner = copy.deepcopy(body)
        for step in steps:
            inner = inner[step]
        inner[last] = "AWKWARD"
        for value in AWKWARD:
            reply = http.post(path, content=json.dumps(changed).replace('"AWKWARD"', value), headers=JSON)
            assert reply.status_code in (200, 400, 404), (steps, last, value[:20])
            json.loads(reply.text, parse_constant=pytest.fail)
    assert http.post(path, content='{"a":' * 600 + "1" + "}" * 600, headers=JSON).status_code == 400
