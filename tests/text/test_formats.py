"""Each family's tool calls and reasoning: parsed at every split, and enforced by grammar."""

import json
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from tailrace.server.text.formats import find_format
from tailrace.server.text.parser import Expectation, Parser
from tests.text.driving import TOOLS, WEATHER, chat, play
from tests.text.templates import TEMPLATES
from tests.text.vocabularies import tiny_tokenizer

OSLO = {"city": 'O"s}lo\\ é', "days": 2}
ARGUMENTS = json.dumps(OSLO, ensure_ascii=False)
CALL, NOW = ("weather", OSLO), ("now", {})
THOUGHT, TEXT = ("reasoning", "Hm, a < b."), ("text", "One moment.")
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm, a < b.<|end|><|start|>assistant"

REPLIES = [
    (
        "hermes",
        f"<think>\nHm, a < b.\n</think>\n\nOne moment.\n\n{HERMES_CALL}\n{HERMES_CALL}\n",
        [THOUGHT, TEXT, CALL, CALL],
    ),
    ("hermes", "<think>\n\n</think>\n\nOne moment.", [TEXT]),
    ("hermes", '<tool_call>{"name": "now"}</tool_call> One moment.', [NOW, TEXT]),
    ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', [CALL]),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', [CALL]),
    (
        "hermes",
        '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}',
        [("now", {"a": "</tool_call>"})],
    ),
    ("hermes", " Write <tool_call> or <think> <tool\n", [("text", " Write <tool_call> or <think> <tool\n")]),
    ("hermes", '<tool_call>{"id": 3} no', [("text", '<tool_call>{"id": 3} no')]),
    ("hermes", "<think>Hm, a < b.", [THOUGHT]),
    ("taught", f"One moment.\n{HERMES_CALL}", [TEXT, CALL]),
    (
        "xml",
        "<think>Hm, a < b.</think>One moment.\n"
        + XML_CALL.format(
            f"<parameter=city>\n{OSLO['city']}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        )
        + "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    (
        "xml",
        XML_CALL.format(
            "<parameter=city>\n 12\n\n</parameter><parameter=note>7</parameter>"
            '<parameter=more>\n[{"a": 1}]\n</parameter><parameter=on>True</parameter>'
        ),
        [("weather", {"city": " 12\n", "note": "7", "more": [{"a": 1}], "on": True})],
    ),
    ("xml", XML_CALL.format("<parameter=city>\n</parameter>"), [("weather", {"city": ""})]),
    (
        "llama",
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}',
        [CALL, NOW],
    ),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}', [CALL]),
    ("llama", '{"name": "Ada", "age": 36}', [("text", '{"name": "Ada", "age": 36}')]),
    ("llama", "[1] One moment.", [("text", "[1] One moment.")]),
    (
        "mistral",
        f"[THINK]Hm, a < b.[/THINK]One moment.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
        "[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    (
        "mistral_list",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}, "id": "a1"}}, {{"name": "now"}}]',
        [CALL, NOW],
    ),
    (
        "gemma",
        "<|channel>thought\nHm, a < b.<channel|>One moment."
        f'<|tool_call>call:weather{{city:<|"|>{OSLO["city"]}<|"|>,'
        "days:2}<tool_call|><|tool_call>call:now{}<tool_call|>",
        [THOUGHT, TEXT, CALL, NOW],
    ),
    (
        "gemma",
        '<|tool_call>call:now{a:[1.5,{b c:true}],<|"|>d<|"|>:null}<tool_call|>',
        [("now", {"a": [1.5, {"b c": True}], "d": None})],
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>One moment.", [THOUGHT, TEXT]),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        [THOUGHT, TEXT, CALL],
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", [CALL]),
]


def parse(family, pieces):
    blocks = []

    def emit(kind, text):
        if kind == "call":
            blocks.append([text, ""])
        elif text and (kind == "arguments" or (blocks and blocks[-1][0] == kind)):
            blocks[-1][1] += text
        elif text:
            blocks.append([kind, text])

    parser = Parser(
        Expectation(find_format(TEMPLATES[family]), "start", {tool.name: tool for tool in TOOLS}), emit
    )
    for piece in pieces:
        parser.feed(piece)
    parser.feed("", last=True)
    return blocks


def meaning(blocks):
    return [(kind, text if kind in ("text", "reasoning") else json.loads(text)) for kind, text in blocks]


def answer_to(output, said, finish="stop", tokenizer=None):
    play(output, (tokenizer or tiny_tokenizer()).encode(said), finish=finish)
    return [(block.name or block.kind, block.text) for block in output.answer.blocks]


def allows(output, said, tokenizer):
    matcher = LLMatcher(tokenizer.guidance, output.request.grammar, log_level=0)
    return matcher.consume_tokens(tokenizer.encode(said)) and matcher.is_accepting()


@pytest.mark.parametrize(("family", "said", "expected"), REPLIES)
def test_a_reply_parses_the_same_at_every_split(family, said, expected):
    whole = parse(family, [said])
    assert meaning(whole) == expected
    assert parse(family, said) == whole
    for place in range(len(said)):
        assert parse(family, [said[:place], said[place:]]) == whole
        assert parse(family, said[:place]) == parse(family, [said[:place]])  # cut short by max_tokens


@pytest.mark.parametrize(("family", "said", "expected"), REPLIES)
def test_markers_survive_as_control_tokens(family, said, expected):
    output = chat(TEMPLATES[family], tools=TOOLS)
    assert meaning(answer_to(output, said)) == expected
    assert output.answer.finish == ("tool_calls" if output.answer.calls else "stop")


@pytest.mark.parametrize(
    ("family", "said", "expected"), [reply for reply in REPLIES if reply[2][:3] == [THOUGHT, TEXT, CALL]]
)
def test_arguments_stream_and_a_cut_call_ends_with_length(family, said, expected):
    output = chat(TEMPLATES[family], tools=TOOLS)
    events = play(output, tiny_tokenizer().encode(said[: said.index("lo")]), finish="length")
    assert any(
        part.block.kind == "call" and "O" in part.text for event in events[:-1] for part in event.parts
    )
    assert output.answer.finish == "length"


def test_reasoning_that_the_prompt_opens():
    template = TEMPLATES["hermes"].replace("{{ opening }}", "<think>\n")
    output = chat(template)
    assert answer_to(output, "Hm, a < b.\n</think>\n\nOne moment.") == [THOUGHT, TEXT]
    assert output.answer.reasoning_tokens == len("Hm, a < b.\n")


def test_calls_are_text_when_no_tool_is_offered():
    output = chat(TEMPLATES["hermes"], tools=TOOLS, tool_choice="none")
    assert answer_to(output, HERMES_CALL) == [("text", HERMES_CALL)]


def test_a_second_call_ends_the_answer_when_calls_are_not_parallel():
    output = chat(TEMPLATES["hermes"], tools=TOOLS, parallel_calls=False)
    assert meaning(answer_to(output, HERMES_CALL * 2 + "more", "length")) == [CALL]
    assert output.answer.finish == "tool_calls"


def written(form, name, arguments):
    return form.opener + form.before_name + name + form.after_name + arguments + form.closer


@pytest.fixture(params=[{}, {"plain_added": ()}], ids=["markers as tokens", "markers as text"])
def tokenizer(request):
    return tiny_tokenizer(**request.param)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_required_call_is_enforced_and_parses(family, tokenizer):
    form = find_format(TEMPLATES[family])
    output = chat(
        TEMPLATES[family], tokenizer=tokenizer, tools=TOOLS, tool_choice="required", parallel_calls=True
    )
    said, expected = written(form, "weather", ARGUMENTS), [CALL]
    if form.separator is not None:
        said, expected = said + form.separator + written(form, "now", "{}"), [CALL, NOW]
    if form.thought:
        said, expected = THOUGHT[1].join(form.thought) + said, [THOUGHT, *expected]
    assert allows(output, said, tokenizer)
    assert meaning(answer_to(output, said, tokenizer=tokenizer)) == expected
    for wrong in (
        "Hello",
        written(form, "weather", "{}"),
        written(form, "now", '{"a": 1}'),
        written(form, "x", "{}"),
    ):
        assert not allows(output, wrong, tokenizer)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_named_tool_is_called_once(family, tokenizer):
    form = find_format(TEMPLATES[family])
    output, call = (
        chat(TEMPLATES[family], tokenizer=tokenizer, tools=TOOLS, named_tool="now"),
        written(form, "now", "{}"),
    )
    assert allows(output, call, tokenizer)
    assert not allows(output, call + (form.separator or "") + call, tokenizer)
    assert not allows(output, written(form, "weather", ARGUMENTS), tokenizer)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_strict_tool_leaves_text_free_and_binds_its_arguments(family, tokenizer):
    form = find_format(TEMPLATES[family])
    output = chat(TEMPLATES[family], tokenizer=tokenizer, tools=[replace(WEATHER, strict=True)])
    assert allows(output, form.answer_opener + "Hello <b>", tokenizer)
    for lead in {"", THOUGHT[1].join(form.thought) if form.thought else ""}:
        assert allows(output, lead + written(form, "weather", ARGUMENTS), tokenizer)
        assert not allows(output, lead + written(form, "weather", '{"city": 3}'), tokenizer)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_schema_binds_the_answer_but_not_reasoning_or_calls(family, tokenizer):
    form = find_format(TEMPLATES[family])
    options = {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}}}}
    output = chat(TEMPLATES[family], options=options, tokenizer=tokenizer, tools=TOOLS)
    answer = '["<think>", "<tool_call>"]' if not tokenizer.added.get("<think>") else '["a"]'
    said = (THOUGHT[1].join(form.thought) if form.thought else "") + form.answer_opener + answer
    assert allows(output, said, tokenizer) and allows(output, written(form, "now", "{}"), tokenizer)
    assert not allows(output, form.answer_opener + "Hello", tokenizer)
    assert answer_to(output, said, tokenizer=tokenizer)[-1] == ("text", answer)
