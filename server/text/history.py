"""Puts a conversation into the shape that a given chat template can render."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tailrace.server.text.formats import Format
from tailrace.server.text.request import Json

TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will follow in <tool_response> tags."""


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a template renders, rather than refuse or drop."""

    system: bool
    late_system: bool
    repeated_role: bool


def read_arguments(arguments: str | Json) -> Json:
    """Templates want an object, even where a model once wrote broken JSON."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def standardize(messages: Sequence[Json], form: Format) -> list[Json]:
    def call_id(given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9] if form.short_ids else given

    names: dict[str, str] = {}
    result = []
    for given in messages:
        message = {**given, "content": given.get("content") or ""}
        calls = []
        for call in message.pop("tool_calls", None) or ():
            name = names[call.get("id", "")] = call["function"]["name"]
            function = {"name": name, "arguments": read_arguments(call["function"].get("arguments", ""))}
            calls.append({"id": call_id(call.get("id", "")), "type": "function", "function": function})
        if calls:
            message["tool_calls"] = calls
        if message["role"] == "developer":
            message["role"] = "system"
        elif message["role"] == "tool":
            answered = message.get("tool_call_id") or ""
            message |= {"tool_call_id": call_id(answered), "name": names.get(answered, message.get("name"))}
        result.append(message)
    return result


def spell_out_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Writes tools, calls and results as ordinary messages, for a template that knows none of them."""
    result = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif "tool_calls" in message:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls"))
            written = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
            message["content"] = "\n".join(filter(None, [message["content"], *written]))
        result.append(message)
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        place = int(result[0]["role"] == "system")
        result.insert(place, {"role": "system", "content": TOOL_INSTRUCTIONS.format(tools=listing)})
    return result


def fit_roles(messages: list[Json], abilities: Abilities) -> list[Json]:
    """A system message that the template cannot place becomes the user's, and neighbours are joined."""
    leading = True
    for message in messages:
        leading = leading and message["role"] == "system"
        if message["role"] == "system" and not (abilities.system if leading else abilities.late_system):
            message["role"] = "user"
    joined = ("system",) if abilities.repeated_role else ("system", "user")
    result: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        group = list(run)
        content = "\n\n".join(message["content"] for message in group)
        result += [group[0] | {"content": content}] if role in joined else group
    return result
