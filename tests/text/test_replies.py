"""Replies as models really write them, slips included, parsed at every split."""

import json
import random

import pytest

from tailrace.server.text.parser import new_parser
from tailrace.server.text.request import Tool
from tests.text.driving import Chat, play, say

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": ["string", "null"]},
    "zip": {"$ref": "#/$defs/Zip"},
    "floor": {"enum": ["1", "2"]},
    "on": {"type": "boolean"},
    "stops": {"type": "array", "items": {"type": "object", "properties": {"zip": {"$ref": "#/$defs/Zip"}}}},
    "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
}
TOOLS = (Tool("weather", "", {"properties": PROPERTIES, "$defs": {"Zip": {"type": "string"}}}), Tool("now"))
OSLO = {"city": 'O"s}lo\\ é', "days": 2}
ARGUMENTS = json.dumps(OSLO, ensure_ascii=False)
CALL, NOW = ("weather", OSLO), ("now", {})
THOUGHT, TEXT = ("reasoning", "Hm, a < b."), ("text", "One moment.")
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm, a < b.<|end|><|start|>assistant"
GEMMA_CALL = f'<|tool_call>call:weather{{city:<|"|>{OSLO["city"]}<|"|>,days:2}}<tool_call|>'
TYPED = {"zip": "123", "floor": "1", "days": 2, "on": True, "stops": [{"zip": "7"}], "tags": ["a"]}


def hermes(arguments):
    return f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'


def tags(**arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{written}</function>\n</tool_call>"


REPLIES = [
    (
        "qwen3",
        f"<think>\nHm, a < b.\n</think>\n\nOne moment.\n\n{HERMES_CALL}\n{HERMES_CALL}\n",
        [THOUGHT, TEXT, CALL, CALL],
    ),
    ("qwen3", "<think>\n\n</think>\n\nOne moment.", [TEXT]),
    ("qwen3", '<tool_call>{"name": "now"}</tool_call> One moment.', [NOW, TEXT]),
    ("qwen3", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', [CALL]),
    ("qwen3", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', [CALL]),
    (
        "qwen3",
        '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}',
        [("now", {"a": "</tool_call>"})],
    ),
    ("qwen3", " Write <tool_call> or <think> <tool\n", [("text", " Write <tool_call> or <think> <tool\n")]),
    ("qwen3", '<tool_call>{"id": 3} no', [("text", '<tool_call>{"id": 3} no')]),
    ("qwen3", "<think>Hm, a < b.", [THOUGHT]),
    ("qwen3", "</think>\n\nOne moment.</think>", [TEXT]),
    ("qwen3", f"<think>So {HERMES_CALL}</think>One moment.", [("reasoning", f"So {HERMES_CALL}"), TEXT]),
    ("qwen3", "<think>No <tool_call> here.", [("reasoning", "No <tool_call> here.")]),
    (
        "qwen3",
        hermes(
            '{"zip": 123, "floor": 1, "days": "2", "on": "True", "stops": "[{\\"zip\\": 7}]", "tags": "a"}'
        ),
        [("weather", TYPED)],
    ),
    (
        "qwen3",
        hermes("{'city': 'it\\'s\n\\d', days: 2.0, 'note': None,}"),
        [("weather", {"city": "it's\n\\d", "days": 2, "note": None})],
    ),
    (
        "qwen3",
        hermes('{"city": {"a": [1]}, "days": "soon"}'),
        [("weather", {"city": '{"a": [1]}', "days": "soon"})],
    ),
    (
        "qwen3",
        '<tool_call>{"name": "weather", "arguments": {"tags": ["a"\n</tool_call>',
        [("weather", {"tags": ["a"]})],
    ),
    ("qwen3", '<tool_call>{"name": "weather", "arguments": {"city": "Os', [("weather", {"city": "Os"})]),
    ("smollm2", f"One moment.\n{HERMES_CALL}", [TEXT, CALL]),
    ("smollm3", f"<think>Hm, a < b.</think>One moment.\n{HERMES_CALL}", [THOUGHT, TEXT, CALL]),
    ("smollm3", "<think>\n\n</think>\n<think>\n\n</think>\nOne moment.", [TEXT]),
    ("phi4_mini_reasoning", "<think>\nHm, a < b.\n</think>\n\nOne moment.", [THOUGHT, TEXT]),
    ("explaining", "<think>Hm, a < b.</think><response>One moment.</response>", [THOUGHT, TEXT]),
    ("explaining", "<response>1</response>", [("text", "<response>1</response>")]),
    (
        "explaining",
        f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "now"}}]',
        [CALL, NOW],
    ),
    (
        "qwen3_5_think",
        f"Hm, a < b.</think>One moment.\n{tags(**OSLO)}\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    ("qwen3_5_think", f"Hm, a < b.\n\n{tags(**OSLO)}", [THOUGHT, CALL]),
    ("qwen3_coder", "One moment.\n" + tags(**OSLO).removeprefix("<tool_call>\n"), [TEXT, CALL]),
    ("qwen3_coder", "Use <function=f> so.", [("text", "Use <function=f> so.")]),
    (
        "qwen3_coder",
        tags(**OSLO).replace("\n</parameter>", ""),
        [("weather", {"city": OSLO["city"], "days": 2})],
    ),
    (
        "qwen3_coder",
        tags(zip=123, floor=1, days='"2"', on=True, stops="[{'zip': 7}]", tags="a"),
        [("weather", TYPED)],
    ),
    (
        "qwen3_coder",
        tags(city=" 12\n", note=7, more='[{"a": 1}]', other="[sic] it"),
        [("weather", {"city": " 12\n", "note": "7", "more": [{"a": 1}], "other": "[sic] it"})],
    ),
    (
        "qwen3_coder",
        "<tool_call><function=weather><parameter=city>\n</parameter>",
        [("weather", {"city": ""})],
    ),
    (
        "llama3_1",
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}',
        [CALL, NOW],
    ),
    (
        "llama3_1",
        f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}',
        [CALL],
    ),
    ("llama3_1", '{"name": "Ada", "age": 36}', [("text", '{"name": "Ada", "age": 36}')]),
    ("llama3_1", "[1] One moment.", [("text", "[1] One moment.")]),
    (
        "mistral_medium_3_5",
        f"[THINK]Hm, a < b.[/THINK]One moment.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now{{}}",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    (
        "mistral_nemo",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}, "id": "a1"}}, {{"name": "now"}}]',
        [CALL, NOW],
    ),
    (
        "olmo3_instruct",
        f"One moment.<function_calls>weather(city={json.dumps(OSLO['city'])}, days=2)\n"
        "now()</function_calls>",
        [TEXT, CALL, NOW],
    ),
    (
        "olmo3_instruct",
        "<function_calls>weather(zip=123, tags=('a',), on=False)\n</function_calls>",
        [("weather", {"zip": "123", "tags": ["a"], "on": False})],
    ),
    (
        "gemma4",
        f"<|channel>thought\nHm, a < b.<channel|>One moment.{GEMMA_CALL}<|tool_call>call:now{{}}<tool_call|>",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    ("gemma4", f"<|channel>thought\nHm, a < b.\n{GEMMA_CALL}", [THOUGHT, CALL]),
    ("gemma4_v10", "<channel|>One<channel|> moment.", [TEXT]),
    (
        "gemma4",
        '<|tool_call>call:now{a:[1.5,{b c:true}],<|"|>d<|"|>:null}<tool_call|>',
        [("now", {"a": [1.5, {"b c": True}], "d": None})],
    ),
    (
        "gemma4",
        '<|tool_call>call:weather{zip:123,days:<|"|>2<|"|>}<tool_call|>',
        [("weather", {"zip": "123", "days": 2})],
    ),
    ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>One moment.", [THOUGHT, TEXT]),
    (
        "gptoss",
        f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        [THOUGHT, TEXT, CALL],
    ),
    ("gptoss", f" to=weather<|channel|>commentary json<|message|>{ARGUMENTS}", [CALL]),
    (
        "gptoss",
        "<|channel|>commentary to=functions.weather<|message|>Oslo<|call|>",
        [("weather", {"city": "Oslo"})],
    ),
    ("gptoss", f"{ANALYSIS}<|channel|>commentary to=assistant<|message|>One moment.", [THOUGHT, TEXT]),
    (
        "gptoss",
        f"{ANALYSIS}<|channel|>analysis to=python code<|message|>print(1)<|call|>",
        [THOUGHT, ("text", "print(1)")],
    ),
    ("gptoss", f"{ANALYSIS}<|channel|>final One moment.", [THOUGHT, TEXT]),
]


def parse(spec, pieces, cut=False):
    characters = []
    parser = new_parser(spec, lambda kind, text: characters.extend((kind, character) for character in text))
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut)
    return characters


@pytest.mark.parametrize(("name", "said", "expected"), REPLIES)
def test_a_reply_is_read_as_it_was_meant_at_every_split(name, said, expected):
    chat = Chat(name, tools=TOOLS)
    assert chat.hears(said) == expected
    assert chat.output.answer.finish == ("tool_calls" if chat.output.answer.calls else "stop")
    spec = chat.output._style.reply
    whole = parse(spec, [said])
    for place in range(len(said) + 1):
        assert parse(spec, [said[:place], said[place:]]) == whole
        assert parse(spec, said[:place], cut=True) == parse(spec, [said[:place]], cut=True)


def test_garbled_replies_end_with_arguments_that_are_json():
    chance = random.Random(0)
    noise = [*"{}[]()\"',:=\\<\n", '<|"|>', "</", "", "[" * 80]
    for name, said, _ in REPLIES * 20:
        characters = list(said)
        for _ in range(chance.randrange(1, 4)):
            characters[chance.randrange(len(characters))] = chance.choice(noise)
        chat, garbled = Chat(name, tools=TOOLS), "".join(characters)
        assert all(
            isinstance(value, dict)
            for kind, value in chat.hears(garbled)
            if kind not in ("text", "reasoning")
        )
        assert parse(chat.output._style.reply, garbled) == parse(chat.output._style.reply, [garbled])


@pytest.mark.parametrize(
    ("name", "said", "expected"), [reply for reply in REPLIES if reply[2][:3] == [THOUGHT, TEXT, CALL]]
)
def test_arguments_stream_and_a_cut_call_ends_with_length(name, said, expected):
    chat = Chat(name, tools=TOOLS)
    events = play(chat.output, chat.tokenizer.encode(said[: said.index("lo")]), finish="length")
    assert any(
        part.block.kind == "call" and "O" in part.text for event in events[:-1] for part in event.parts
    )
    assert chat.output.answer.finish == "length"


def test_a_call_in_a_thought_that_max_tokens_cuts_is_a_draft():
    assert Chat("qwen3", tools=TOOLS).hears(f"<think>{HERMES_CALL}", "length") == [("reasoning", HERMES_CALL)]


def test_reasoning_that_the_prompt_opens_is_counted():
    chat = Chat("qwen3_thinking_2507")
    assert chat.hears("Hm, a < b.\n</think>\n\nOne moment.") == [THOUGHT, TEXT]
    assert chat.output.answer.reasoning_tokens == len("Hm, a < b.\n")


def test_an_open_thought_can_be_continued():
    messages = [say("user", "a"), say("assistant", "<think>Hm")]
    assert Chat("smollm3", messages, continue_final_message=True).hears("m</think>One moment.") == [
        ("reasoning", "m"),
        TEXT,
    ]


def test_calls_are_text_when_no_tool_is_offered():
    assert Chat("qwen3", tools=TOOLS, tool_choice="none").hears(HERMES_CALL) == [("text", HERMES_CALL)]


def test_a_second_call_ends_the_answer_when_calls_are_not_parallel():
    chat = Chat("qwen3", tools=TOOLS, parallel_calls=False)
    assert chat.hears(HERMES_CALL * 2 + "more", "length") == [CALL]
    assert chat.output.answer.finish == "tool_calls"


def test_stop_strings_apply_to_the_answer_alone():
    options = {"stop": ["b.", "lo", "\n", ". X"]}
    said = f"<think>\nHm, a < b.\n</think>\n\nOne moment.{HERMES_CALL}"
    assert Chat("qwen3", options=options, tools=TOOLS).hears(said) == [THOUGHT, TEXT, CALL]
    chat = Chat("qwen3", options=options)
    assert chat.hears("<think>Hm, a < b.</think>\n\nOne moment.\nMore") == [THOUGHT, TEXT]
    assert chat.tokenizer.decode(chat.output.answer.tokens).endswith("moment.\n")


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gptoss", "<|call|>"),
        ("gptoss", "<|return|>"),
        ("gemma4", "<|tool_response>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
    ],
)
def test_the_templates_end_of_a_turn_ends_the_reply(name, end):
    chat = Chat(name, tools=TOOLS)
    assert chat.tokenizer.added[end] in set(chat.request.stop_token_ids) - set(chat.tokenizer.eos)


@pytest.mark.parametrize(
    ("name", "how", "shown"),
    [
        ("qwen3_8", {"reasoning_effort": "high"}, "set to xhigh"),
        ("qwen3_8", {"reasoning_effort": "minimal"}, "set to low"),
        ("qwen3_8", {"reasoning_effort": "none"}, "<think>\n\n</think>"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("gptoss", {"thinking": False}, "Reasoning: low"),
        ("mistral_medium_3_5", {"thinking": True}, '"high"'),
        ("mistral_medium_3_5", {"reasoning_effort": "medium"}, '"high"'),
        ("smollm3", {"thinking": False, "reasoning_effort": "high"}, "/no_think"),
        ("gemma4", {"reasoning_effort": "low"}, "<|think|>"),
        ("explaining", {"thinking": True}, "Think within"),
    ],
)
def test_thinking_reaches_the_template_in_its_own_words(name, how, shown):
    assert shown in Chat(name, **how).prompt


def test_a_budget_names_the_markers_of_the_thought():
    chat = Chat("qwen3", thinking=True, reasoning_budget=5)
    assert chat.request.reasoning_budget == (
        5,
        *((chat.tokenizer.added[marker],) for marker in ("<think>", "</think>")),
    )
    assert Chat("qwen3_5_think", thinking=True, reasoning_budget=5).request.reasoning_budget.start == ()
    assert Chat("qwen3", thinking=False).request.reasoning_budget is None


def test_a_model_without_a_switch_does_not_think_when_told_not_to():
    chat = Chat("deepseek_r1_distill", thinking=False)
    assert chat.request.reasoning_budget.tokens == 0
    assert chat.hears("Hm</think>One moment.") == [TEXT]


def test_text_beside_a_call_stands_where_the_model_wrote_it():
    call = {"id": "abcdefghi", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        say("user", "a"),
        say("assistant", "So.", reasoning_content="Hm.", tool_calls=[call]),
        say("tool", "9"),
    ]
    assert '[/INST]So.[TOOL_CALLS][{"name": "now"' in Chat("mistral_nemo", messages, tools=TOOLS).prompt
    prompt = Chat("gptoss", messages, tools=TOOLS).prompt
    preamble = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
    assert f"{ANALYSIS.replace(THOUGHT[1], 'Hm.')}{preamble} to=functions.now" in prompt
    assert "<|start|>functions.now to=assistant" in prompt


def test_each_result_is_named_after_its_own_call():
    calls = [{"id": name, "function": {"name": name}} for name in ("weather", "now")]
    results = [say("tool", "9:00", tool_call_id="now"), say("tool", "rain", tool_call_id="weather")]
    prompt = Chat(
        "gptoss", [say("user", "a"), say("assistant", tool_calls=calls), *results], tools=TOOLS
    ).prompt
    for name, result in (("weather", "rain"), ("now", "9:00")):
        assert f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{result}"' in prompt


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "qwen3_coder"])
@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "x\\ud83d"}',
        '{"a": ' + "[" * 190 + "]" * 190 + "}",
        "[" * 600,
        '{"a": NaN}',
        '{"a": ' + "9" * 5000 + "}",
    ],
    ids=lambda text: text[:12],
)
def test_any_arguments_in_the_history_render(name, arguments):
    turn = say("assistant", tool_calls=[{"id": "1", "function": {"name": "now", "arguments": arguments}}])
    assert "sunny" in Chat(name, [say("user", "a"), turn, say("tool", "sunny")], tools=TOOLS).prompt
