"""Ways to reshape a conversation, for templates that would refuse it or drop a part of it."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from tailrace.server.text.markup import CallSyntax
from tailrace.server.text.renderer import say
from tailrace.server.text.request import Json, read_json

FILLER = f"f{secrets.randbits(128)}f"  # the content of a message that must not be empty; cut from the prompt
TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will follow in <tool_response> tags."""


def read_arguments(arguments: str | Json) -> Json:
    """Templates want an object, even where a model once wrote broken JSON."""
    value: object = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = read_json((arguments or "{}").encode(errors="surrogatepass"))
    return value if isinstance(value, dict) else {"arguments": arguments}


def standardize(messages: Sequence[Json]) -> list[Json]:
    """Every message gets content, every call an id, and every result the id and the name of its call."""
    result: list[Json] = []
    unanswered: dict[str, list[Json]] = {}  # the latest turn's calls, by id
    for given in messages:
        message = {**given, "content": given.get("content") or ""}
        calls: list[Json] = []
        for call in message.pop("tool_calls", None) or ():
            arguments = read_arguments(call["function"].get("arguments", ""))
            function = {"name": call["function"]["name"], "arguments": arguments}
            call_id = call.get("id") or f"call_{len(result)}_{len(calls)}"
            calls.append({"id": call_id, "type": "function", "function": function})
        if message["role"] == "tool":
            message["tool_call_id"] = answered = message.get("tool_call_id") or ""
            if unanswered:
                if answered not in unanswered:  # Ollama's results have only their tool's name
                    names = {
                        key: open_calls[-1]["function"]["name"] for key, open_calls in unanswered.items()
                    }
                    answered = min(names, key=lambda key: names[key] != message.get("name"))
                call = unanswered[answered].pop()
                message |= {"tool_call_id": answered, "name": call["function"]["name"]}
                if not unanswered[answered]:
                    del unanswered[answered]
        elif message["role"] == "assistant":
            unanswered = {}
            for call in calls:
                unanswered.setdefault(call["id"], []).insert(0, call)
            message |= {"tool_calls": calls} if calls else {}
        elif message["role"] == "developer":
            message["role"] = "system"
        result.append(message)
    return result


def explain_tools(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    place = int(messages[0]["role"] == "system")
    return [*messages[:place], say("system", TOOL_INSTRUCTIONS.format(tools=listing)), *messages[place:]]


def adopt_stray_results(messages: list[Json]) -> Iterator[Json]:
    """A result whose call has been cut from the history becomes the user's."""
    expected = False
    for message in messages:
        if message["role"] != "tool":
            expected = "tool_calls" in message
        elif not expected:
            message = say("user", f"Result of {message.get('name') or 'a tool'}:\n{message['content']}")
        yield message


def spell_out_calls(messages: list[Json], syntax: CallSyntax) -> Iterator[Json]:
    for message in messages:
        if "tool_calls" in message:
            message = dict(message)
            written = syntax.write([call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        yield message


def spell_out_results(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        is_result = message["role"] == "tool"
        yield (
            say("user", f"<tool_response>\n{message['content']}\n</tool_response>") if is_result else message
        )


def separate_calls(messages: list[Json]) -> Iterator[Json]:
    """One call a turn, each followed by its own result."""
    turns: list[list[Json]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    for turn, *results in turns:
        waiting: dict[str, list[Json]] = {}
        for result in reversed(results):
            waiting.setdefault(result["tool_call_id"], []).append(result)
        if "tool_calls" not in turn:
            yield turn
        for number, call in enumerate(turn.get("tool_calls", ())):
            yield (say("assistant", "") if number else turn) | {"tool_calls": [call]}
            if waiting.get(call["id"]):
                yield waiting[call["id"]].pop()
        yield from (result for rest in waiting.values() for result in reversed(rest))


def system_to_user(messages: list[Json], leading_too: bool) -> Iterator[Json]:
    kept = not leading_too
    for message in messages:
        kept = kept and message["role"] == "system"
        yield message | {"role": "user"} if message["role"] == "system" and not kept else message


def join_neighbours(messages: list[Json], *roles: str) -> Iterator[Json]:
    for role, run in groupby(messages, lambda message: message["role"]):
        group = list(run)
        if role not in roles:
            yield from group
            continue
        joined = dict(group[0])
        for field in ("content", "reasoning_content"):
            if text := "\n\n".join(filter(None, (message.get(field) for message in group))):
                joined[field] = text
        if calls := [call for message in group for call in message.get("tool_calls", ())]:
            joined["tool_calls"] = calls
        yield joined


def take_turns(messages: list[Json]) -> Iterator[Json]:
    """The user speaks first, the assistant answers before the user speaks again, and nobody says nothing."""
    previous = say("system", "")
    for message in join_neighbours(messages, "user", "assistant"):
        if message["role"] == "assistant" and previous["role"] == "system":
            yield say("user", FILLER)
        elif message["role"] == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            yield say("assistant", FILLER)
        yield message if message["content"] or "tool_calls" in message else message | {"content": FILLER}
        previous = message
    if previous["role"] == "system":
        yield say("user", FILLER)
