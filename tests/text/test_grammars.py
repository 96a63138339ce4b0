"""What a grammar lets a model write, in each syntax, and that the parser then reads it."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from tailrace.server.text.request import Constraint, RequestError, Tool
from tests.text.driving import TOOLS, WEATHER, Chat
from tests.text.vocabularies import tokenizer_with

# A call of `weather`, around the text of its city.
CALLS = {
    "qwen3": ('<tool_call>\n{"name": "weather", "arguments": {"city": "', '"}}\n</tool_call>'),
    "smollm2": ('<tool_call>\n{"name": "weather", "arguments": {"city": "', '"}}\n</tool_call>'),
    "explaining": ('<|tool_call|>[{"name": "weather", "arguments": {"city": "', '"}}]'),
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
    "llama3_1": ('{"name": "weather", "parameters": {"city": "', '"}}'),
    "mistral_medium_3_5": ('[TOOL_CALLS]weather[ARGS]{"city": "', '"}'),
    "mistral_nemo": ('[TOOL_CALLS][{"name": "weather", "arguments": {"city": "', '"}, "id": "abcdefgh1"}]'),
    "olmo3_instruct": ('<function_calls>weather(city="', '")</function_calls>'),
    "gemma4": ('<|tool_call>call:weather{city:<|"|>', '<|"|>}<tool_call|>'),
    "gptoss": ('<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "', '"}'),
}
THOUGHTS = {
    "qwen3": "<think>Hm.</think>\n\n",
    "mistral_medium_3_5": "[THINK]Hm.[/THINK]",
    "gemma4": "<|channel>thought\nHm.<channel|>",
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
}
each_syntax = pytest.mark.parametrize("name", CALLS)
OSLO = ("weather", {"city": "Oslo"})
NESTED = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "count": {"type": "integer", "minimum": 3, "maximum": 9},
        "maybe": {"anyOf": [{"enum": ["a b", "7"]}, {"type": "null"}]},
        "place": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
        "units": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["unit", "place"],
    "$defs": {"Unit": {"type": "string", "enum": ["C", "12"]}},
}
PATTERNED = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{3}$"}},
    "required": ["code"],
}
OVERLAPPING = {
    "type": "object",
    "properties": {"ab": {"type": "integer", "minimum": 0, "maximum": 99}},
    "patternProperties": {"^ab$": {"type": "integer", "maximum": 5}, "^[xy]$": {"const": 1}},
    "additionalProperties": False,
}


@pytest.fixture(params=[False, True], ids=["markers as tokens", "markers as text"])
def tokenizer(request):
    return tokenizer_with((), ()) if request.param else None


def header(name):
    return "<|channel|>final<|message|>" if name == "gptoss" else ""


def wander(chat, start, seed):
    """Takes any token that the grammar allows, until it ends."""
    chance, tokens = random.Random(seed), chat.tokenizer.encode(start)
    matcher = LLMatcher(chat.tokenizer.guidance, chat.request.grammar, log_level=0)
    assert matcher.consume_tokens(tokens)
    while not matcher.is_stopped():
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        tokens.append(int(chance.choice(mask.nonzero()[0])))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
    return chat.tokenizer.decode([token for token in tokens if token not in chat.tokenizer.eos])


@each_syntax
def test_a_required_call_is_enforced_and_parses(name, tokenizer):
    call, thought = "Oslo".join(CALLS[name]), THOUGHTS.get(name, "")
    chat = Chat(name, tokenizer=tokenizer, tools=TOOLS, tool_choice="required")
    assert chat.allows(call) and chat.allows(thought + call)
    assert chat.hears(thought + call) == [("reasoning", "Hm.")] * bool(thought) + [OSLO]
    for wrong in (
        "Hello",
        call.replace("city", "town"),
        call.replace("weather", "now"),
        call.replace("weather", "x"),
    ):
        assert not chat.allows(wrong)


@each_syntax
def test_a_named_tool_is_called_once(name, tokenizer):
    call = "Oslo".join(CALLS[name])
    chat = Chat(name, tokenizer=tokenizer, tools=TOOLS, named_tool="weather")
    assert chat.allows(call) and not chat.allows(call + call) and not chat.allows(f"{call}\n{call}")
    assert not Chat(name, tokenizer=tokenizer, tools=TOOLS, named_tool="now").allows(call)


@each_syntax
def test_a_strict_tool_binds_its_arguments_and_leaves_text_and_other_tools_free(name, tokenizer):
    call = "Oslo".join(CALLS[name])
    chat = Chat(name, tokenizer=tokenizer, tools=[replace(WEATHER, strict=True), Tool("now")])
    assert chat.allows(header(name) + "Hello <b>")
    for lead in {"", THOUGHTS.get(name, "")}:
        assert chat.allows(lead + call) and chat.allows(lead + call.replace("weather", "now"))
        assert not chat.allows(lead + call.replace("city", "days"))


def test_a_strict_tool_cannot_be_called_by_a_slip():
    chat = Chat("qwen3_coder", tools=[replace(WEATHER, strict=True)])
    assert not chat.allows("<function=weather>\n</function>")


@each_syntax
def test_a_schema_binds_the_answer_but_not_reasoning_or_calls(name):
    options = {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}}}}
    tokenizer, answer = tokenizer_with((), ()), '["</think>", "<tool_call>"]'
    chat = Chat(name, options=options, tokenizer=tokenizer, tools=TOOLS)
    said = THOUGHTS.get(name, "") + header(name) + answer
    assert chat.allows(said) and chat.allows("Oslo".join(CALLS[name]))
    assert not chat.allows(header(name) + "Hello")
    assert chat.hears(said)[-1] == ("text", answer)


def test_a_model_that_is_not_known_to_think_gets_no_room_for_it():
    assert not Chat("smollm2", options={"structured_outputs": {"choice": ["a"]}}).allows("<think></think>a")


@each_syntax
@pytest.mark.parametrize(
    "schema", [NESTED, PATTERNED, OVERLAPPING], ids=["nested", "patterned", "overlapping"]
)
def test_whatever_a_strict_grammar_allows_fits_the_schema(name, schema):
    schema = json.loads(json.dumps(schema).replace('["on"]', '["on"], "additionalProperties": false'))
    for seed in range(8):
        chat = Chat(name, tools=[Tool("set", "", schema, strict=True)], named_tool="set")
        [(called, arguments)] = chat.hears(wander(chat, CALLS[name][0].partition("weather")[0], seed))
        assert called == "set"
        jsonschema.validate(arguments, schema)


UNENFORCEABLE = [
    {"type": "array", "uniqueItems": True},
    {"type": "string", "pattern": "^(?!a).*"},
    {"type": "string", "format": "dialect"},
    {"$ref": "#/$defs/Missing"},
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize("part", UNENFORCEABLE, ids=lambda part: list(part)[-1])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name, part):
    odd = replace(
        WEATHER, parameters=WEATHER.parameters | {"properties": {"city": {"type": "string"}, "odd": part}}
    )
    call = "Oslo".join(CALLS[name])
    chat = Chat(name, tools=[odd, Tool("now")], tool_choice="required")
    assert chat.allows(call) and not chat.allows(call.replace("city", "town"))
    with pytest.raises(RequestError, match="tools: weather cannot be enforced"):
        Chat(name, tools=[Tool("now"), replace(odd, strict=True)])


PATCH = Constraint(
    grammar='start: "*** \\"Begin\\"" LF line+ "End" LF?  // a comment\n'
    'line: "+" /(.*)/ LF -> added\n%import common.LF'
)


@each_syntax
@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        (PATCH, '*** "Begin"\n+say("a\\b")\n+\tc\nEnd\n', '*** "Begin"\n+a\nb\nEnd'),
        (Constraint(grammar='start: "\\"" start "\\n" | /[a-z]+/'), '""a\n\n', '""a\n'),
        (Constraint(regex=r'\d+\s[^a]/"'), '12\n\\/"', '12 a/"'),
    ],
    ids=["lark", "recursive", "regex"],
)
def test_a_custom_tools_grammar_is_enforced(name, form, right, wrong):
    start, end = (part.replace("city", "input") for part in CALLS[name])
    written = (lambda text: json.dumps(text)[1:-1]) if start.endswith('"') else str
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}}
    chat = Chat(name, tools=[Tool("weather", "", parameters, input_form=form)])
    assert chat.allows(start + written(right) + end) and not chat.allows(start + written(wrong) + end)
    assert chat.hears(start + written(right) + end) == [("weather", {"input": right})]


def test_a_recursive_schema_is_enforced_in_bare_keys():
    node = {"type": "object", "properties": {f"key{n}": {"$ref": "#/$defs/Node"} for n in range(30)}}
    chat = Chat("gemma4", tools=[Tool("tree", "", node | {"$defs": {"Node": node}}, strict=True)])
    assert chat.allows("<|tool_call>call:tree{key1:{key2:{},key3:{key1:{}}}}<tool_call|>")
    assert not chat.allows("<|tool_call>call:tree{key1:{key2:3}}<tool_call|>")


def test_definitions_that_each_argument_repeats_count_toward_the_limit():
    properties = {f"key{n}": {"$ref": "#/$defs/Big", "maximum": n} for n in range(60)}
    schema = {"properties": properties, "$defs": {"Big": {"enum": list(range(10_000))}}}
    with pytest.raises(RequestError, match="big cannot be enforced: it is larger than the limit"):
        Chat("qwen3_coder", tools=[Tool("big", "", schema, strict=True)])
