"""Every real template of our families, against transformers' own rendering."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest

from tailrace.server.text.parser import ReplySpec, new_parser, parse_whole
from tailrace.server.text.request import Tool
from tests.text.driving import Chat, calling, frontend, say
from tests.text.templates import REAL, real

pytestmark = pytest.mark.parametrize("name", REAL)

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
    "units": {"type": "array", "items": {"type": "string"}, "description": "Which."},
}
WEATHER = Tool("get_weather", "Forecast.", {"type": "object", "properties": PROPERTIES, "required": ["city"]})
TOOLS = (WEATHER, Tool("now", "The time."))
PARIS, NOW = ("get_weather", {"city": "textParis 12", "days": 2, "units": ["C", "mm"]}), ("now", {})
OSLO = ("get_weather", {"city": "textOslo"})
SYSTEM, ASK, MORE = say("system", "textSystem"), say("user", "textAsk"), say("user", "textMore")
REPLY, AGAIN = say("assistant", "textReply"), say("assistant", "textAgain")
CHATS = [
    [ASK],
    [SYSTEM, ASK, REPLY, MORE],
    [ASK, say("assistant", "<think>old</think>textReply"), MORE],
    [ASK, say("assistant", "textReply", reasoning_content="old"), MORE],
    [REPLY, ASK],
    [ASK, REPLY, AGAIN, MORE],
    [ASK, MORE],
    [ASK, say("assistant"), MORE],
    [SYSTEM, say("system", "textRule"), ASK, REPLY, say("system", "textLate"), MORE],
    [SYSTEM],
]
TOOL_CHATS = [
    [ASK],
    [SYSTEM, ASK, *calling(PARIS)],
    [ASK, *calling(PARIS), REPLY, MORE],
    [ASK, *calling(PARIS, OSLO), REPLY, MORE],
    [ASK, *calling(PARIS, content="textBefore", reasoning_content="why")],
    [SYSTEM, ASK, *calling(PARIS, OSLO, content="textBefore"), *calling(NOW), REPLY, MORE],
    [ASK, *calling(PARIS), MORE],
    [ASK, calling(PARIS)[0], MORE],
    [ASK, calling(PARIS)[1], MORE],
    [*calling(OSLO)],
    [ASK, REPLY, *calling(OSLO)],
]
CASES = [(chat, ()) for chat in CHATS + TOOL_CHATS[2:4]] + [(chat, TOOLS) for chat in TOOL_CHATS]


def transformers_text(name, messages, tools, **how):
    source, tokenizer = real(name)
    declared = [tool.declaration() for tool in tools] or None
    try:
        return tokenizer.pretrained.apply_chat_template(
            messages, declared, chat_template=source, tokenize=False, **{"add_generation_prompt": True} | how
        )
    except Exception:
        return ""


def is_whole(text, messages, tools):
    said = re.findall(r"text[A-Z]\w+|resultcall\d+", json.dumps(messages))
    return all(part in text for part in said + [tool.description for tool in tools])


def markup_of(name):
    return frontend(*real(name), 100_000).template.markup


def test_no_text_or_call_is_lost_and_whole_prompts_equal_transformers(name):
    for messages, tools in CASES:
        chat, theirs = Chat(name, messages, tools=tools), transformers_text(name, messages, tools)
        assert is_whole(chat.prompt, messages, tools), messages
        assert not re.search(r"\d{30}", chat.prompt)
        if is_whole(theirs, messages, tools):
            assert list(chat.request.prompt) == chat.tokenizer.encode(theirs), messages


def test_a_turn_stays_a_prefix_of_the_next_wherever_it_does_in_transformers(name):
    messages = [
        SYSTEM,
        ASK,
        *calling(PARIS),
        *calling(OSLO, NOW),
        REPLY,
        MORE,
        AGAIN,
        say("user", "textLast"),
    ]
    turns = [messages[:end] for end in (2, 4, 7, 9, 11)]
    for earlier, later in pairwise(turns):
        theirs = [transformers_text(name, turn, TOOLS) for turn in (earlier, later)]
        if theirs[0] and is_whole(theirs[1], later, ()) and theirs[1].startswith(theirs[0]):
            assert Chat(name, later, tools=TOOLS).prompt.startswith(Chat(name, earlier, tools=TOOLS).prompt)


def own_reply(name, calls, reasoning):
    """What the template says that the model wrote behind the prompt, up to the end of its turn."""
    chat = Chat(name, [ASK], tools=TOOLS, thinking=reasoning is not None)
    on = frontend(*real(name), 100_000).template._thinking.variables(reasoning is not None, None)
    turn = calling(*calls, reasoning_content=reasoning)[0]
    whole = transformers_text(name, [ASK, turn], TOOLS, add_generation_prompt=False, **on)
    if "textParis" not in whole:
        return None
    reply = whole.removeprefix(chat.prompt)
    if not whole.startswith(chat.prompt):  # history shows no empty thought, or another one
        reply = whole[whole.rindex(markup_of(name).calls.openers[0], 0, whole.rindex("textParis")) :]
    tokens = chat.tokenizer.encode(reply)
    end = next((place for place, token in enumerate(tokens) if token in chat.request.stop_token_ids), None)
    return chat.tokenizer.decode(tokens[:end]), whole.startswith(chat.prompt)


@pytest.mark.parametrize("calls", [[PARIS], [PARIS, NOW]], ids=["one", "two"])
@pytest.mark.parametrize("reasoning", [None, "Hm, a < b."])
def test_a_reply_in_the_templates_own_format_parses_back_and_is_taken_as_history(name, calls, reasoning):
    markup = markup_of(name)
    written = None if markup.taught else own_reply(name, calls, reasoning)
    said, follows_prompt = written or (
        markup.calls.write([dict(zip(("name", "arguments"), call, strict=True)) for call in calls]),
        False,
    )
    if markup.calls.between is None and len(calls) > 1:
        return
    chat = Chat(name, [ASK], tools=TOOLS, thinking=reasoning is not None)
    if not follows_prompt and chat.prompt.rstrip().endswith(markup.thought.start):
        said = f"{reasoning or ''}{markup.thought.end}{said}"
    expected = [("reasoning", reasoning)] * bool(reasoning and reasoning in said) + calls
    assert chat.hears(said) == expected
    assert chat.output.answer.finish == "tool_calls"

    spec = ReplySpec(markup, chat.output._style.reply.stage, {tool.name: tool for tool in TOOLS})
    by_character = []
    parser = new_parser(spec, lambda kind, text: by_character.extend((kind, character) for character in text))
    for character in said:
        parser.feed(character)
    parser.finish()
    assert by_character == [(kind, character) for kind, text in parse_whole(spec, said) for character in text]

    history = [ASK, *calling(*calls, content="textBefore", reasoning_content=reasoning)]
    assert is_whole(Chat(name, history, tools=TOOLS).prompt, history, TOOLS)

    # gpt-oss's template orders a header otherwise than the model does, and some print lists as Python's.
    if not (markup.final_header or "'" in said or name == "deepseekv4_1_flash"):
        for how in (
            {"tools": TOOLS, "tool_choice": "required"},
            {"tools": [replace(WEATHER, strict=True), TOOLS[1]]},
        ):
            bound = Chat(name, [ASK], thinking=reasoning is not None, parallel_calls=True, **how)
            assert bound.allows(said.strip()), how
            assert not bound.allows(said.strip().replace("days", "daze"))


def test_a_template_that_shows_and_writes_tools_keeps_its_own_format(name):
    messages = [ASK, *calling(PARIS)]
    if is_whole(transformers_text(name, messages, TOOLS), messages, TOOLS) or name.startswith("smollm3"):
        assert not markup_of(name).taught
        assert "You can use these tools" not in Chat(name, messages, tools=TOOLS).prompt
    else:
        assert Chat(name, messages, tools=TOOLS).prompt.count("You can use these tools") == 1


def test_every_effort_and_every_valid_schema_renders(name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        assert "textAsk" in Chat(name, [ASK], reasoning_effort=effort).prompt
    odd = {
        "a": {"type": ["string", "null"]},
        "b": {"$ref": "#/$defs/B"},
        "c": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "d": True,
        "e": {"type": "array"},
        "f": {"enum": [1, None], "default": 1},
    }
    schemas = [{"type": "object", "properties": odd, "$defs": {"B": {"type": "string"}}}, {"type": "object"}]
    tools = [Tool("odd", sent={"name": "textOdd", "parameters": schema}) for schema in schemas]
    assert "textOdd" in Chat(name, [ASK], tools=[*tools, Tool("bare", sent={"name": "bare"})]).prompt


def test_quoted_control_tokens_stay_text(name):
    tokenizer = real(name)[1]

    def controls(text):
        messages = [say("system", text), say("user", text), *calling(("now", {"a": text})), say("user", text)]
        messages[3]["content"] = text
        chat = Chat(name, messages, tools=[Tool("now", text)])
        return [token for token in chat.request.prompt if token in tokenizer.added.values()]

    assert controls(" ".join(tokenizer.added)) == controls("harmless")
