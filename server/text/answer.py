"""The one stream of events that every protocol translates, and the answer that it adds up to."""

import secrets
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Finish = Literal["stop", "length", "tool_calls"]
Alternatives = tuple[tuple[int, float], ...]  # (token, logprob), likeliest first
BlockKind = Literal["text", "reasoning", "call"]


@dataclass(slots=True)
class ContentBlock:
    """A stretch of text or reasoning, or one tool call, whose text is its arguments in JSON."""

    kind: BlockKind
    index: int  # among the answer's blocks
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDelta(NamedTuple):
    """More text for a block. A block is complete once the next one opens."""

    block: ContentBlock
    text: str
    opens: bool


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for the first token of a prompt
    top: Alternatives
    offset: int  # where the token starts in the text


class Event(NamedTuple):
    """What one step added to one answer."""

    choice: int
    parts: list[BlockDelta]
    logprobs: list[Scored]
    finish: Finish | None
    generated: int  # tokens so far

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.block.kind == "text"])


@dataclass(slots=True)
class Answer:
    blocks: list[ContentBlock] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    prompt_logprobs: list[Scored] = field(default_factory=list)
    finish: Finish | None = None
    stop: str | None = None  # the stop string that ended it
    reasoning_tokens: int = 0
    cached_tokens: int = 0  # of its prompt

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "reasoning")

    @property
    def calls(self) -> list[ContentBlock]:
        return [block for block in self.blocks if block.kind == "call"]


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int
