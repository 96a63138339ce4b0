"""How a model writes reasoning and tool calls. `learning.py` finds this out from its chat template."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tailrace.server.text.request import Json

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
CALL_ID = "\0"  # stands where a model makes up an id for its call
NAME_IN_JSON = re.compile(r'(?P<opener>.*?)\s*\[?\s*\{.*"(?P<key>\w+)":\s*"', re.DOTALL)


def words(text: str) -> list[str]:
    """Markup in the pieces that a model may space differently, or leave out."""
    return re.sub(f"{MARKER.pattern}|{CALL_ID}", r" \g<0> ", text).split()


class Enclosure(NamedTuple):
    start: str
    end: str


@dataclass(frozen=True)
class ArgumentSyntax:
    """Other than in JSON, one argument reads `before_key KEY start VALUE end`."""

    kind: Literal["json", "python", "bare_keys", "tags"] = "json"
    brackets: Enclosure = Enclosure("{", "}")  # noqa: RUF009
    separator: str = ", "
    before_key: str = ""
    string: Enclosure = Enclosure(': "', '"')  # noqa: RUF009
    value: Enclosure = Enclosure(": ", "")  # noqa: RUF009
    sorts_keys: bool = False


@dataclass(frozen=True)
class CallSyntax:
    """Two calls read `head NAME middle ARGUMENTS between NAME middle ARGUMENTS tail`."""

    head: str
    middle: str
    tail: str
    between: str | None  # None if a reply holds only one
    arguments: ArgumentSyntax = ArgumentSyntax()

    @cached_property
    def name_key(self) -> str | None:
        """Set if a call is a JSON object, with the tool's name among its values."""
        match = NAME_IN_JSON.fullmatch(self.head)
        return match["key"] if match and self.arguments.kind == "json" else None

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What announces a call: the first, or a later one if the model has left that out.

        There is none if a call is bare JSON that starts the reply.
        """
        match = NAME_IN_JSON.fullmatch(self.head) if self.name_key else None
        pieces = words(match["opener"] if match else self.head)
        return tuple(dict.fromkeys([*pieces[:1], *(piece for piece in pieces if re.match(r"<\S{3}", piece))]))

    def write(self, calls: list[Json]) -> str:
        """For arguments in JSON."""
        written = (
            call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls
        )
        return self.head + (self.between or "").join(written) + self.tail


def tagged_json(start: str, end: str) -> CallSyntax:
    head, tail = f'{start}\n{{"name": "', f"}}\n{end}"
    return CallSyntax(head, '", "arguments": ', tail, f"{tail}\n{head}")


def json_list(start: str) -> CallSyntax:
    return CallSyntax(f'{start}[{{"name": "', '", "arguments": ', "}]", '}, {"name": "')


@dataclass(frozen=True)
class Markup:
    calls: CallSyntax
    thought: Enclosure
    thinks: bool = (
        False  # the template or the vocabulary knows those markers, so a grammar leaves room for them
    )
    taught: bool = False  # the template knows no tools, so the prompt has to explain the calls
    answer: Enclosure | None = None  # around the answer that follows a thought
    # gpt-oss writes a row of messages, each with a header. These start those that hold text.
    final_header: str = ""
    preamble: Enclosure = Enclosure("", "")  # noqa: RUF009
    other_markers: tuple[str, ...] = ()

    @property
    def call_text(self) -> str:
        """Text in which all the control tokens of a call occur."""
        calls, arguments = self.calls, self.calls.arguments
        around = (arguments.before_key, *arguments.string, *arguments.value, *self.other_markers)
        return " ".join((calls.head, calls.middle, calls.tail, calls.between or "", *around))

    @property
    def other_text(self) -> str:
        return " ".join((*self.thought, *(self.answer or ()), self.final_header))


THOUGHTS = (
    Enclosure("<think>", "</think>"),
    Enclosure("[THINK]", "[/THINK]"),
    Enclosure("<|channel>thought", "<channel|>"),
)
ANSWERS = (Enclosure("<response>", "</response>"), Enclosure("<answer>", "</answer>"))
HERMES = tagged_json("<tool_call>", "</tool_call>")
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call, though its template never does
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY = Markup(
    CallSyntax("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", None),
    Enclosure("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    thinks=True,
    final_header="<|channel|>final<|message|>",
    preamble=Enclosure("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
    other_markers=HARMONY_ENDS,
)
