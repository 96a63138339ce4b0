"""The pipeline from one sequence's tokens to its events: detokenize, cut at a stop string, parse."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tailrace.server.messages import Delta, Request
from tailrace.server.text.answer import Answer, Block, Event, Finish, Part, Scored
from tailrace.server.text.detokenizer import Detokenizer, Markers
from tailrace.server.text.parser import Expectation, Kind, Parser
from tailrace.server.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Style:
    """How the sequences of one request become text."""

    tokenizer: Tokenizer
    hidden: frozenset[int]  # tokens that leave no text
    stops: Markers | None
    expectation: Expectation | None  # None leaves the text unparsed
    continues_prompt: bool


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt's text, and where in it each token starts."""

    text: str
    offsets: list[int]

    @classmethod
    def of(cls, prompt: Sequence[int], tokenizer: Tokenizer, hidden: frozenset[int]) -> "Echo":
        detokenizer = Detokenizer(tokenizer)
        pieces = ["" if token in hidden else detokenizer.add(token) for token in prompt]
        return cls("".join(pieces) + detokenizer.flush(), list(accumulate(map(len, pieces), initial=0)))


class Output:
    def __init__(self, choice: int, request: Request, style: Style, echo: Echo | None):
        self.request = request
        self.answer = Answer()
        self._choice, self._style, self._echo = choice, style, echo
        self._detokenizer = Detokenizer(style.tokenizer, request.prompt if style.continues_prompt else ())
        self._parser = Parser(style.expectation, self._emit) if style.expectation else None
        self._parts: list[Part] = []
        self._held = ""  # may be the start of a stop string
        self._offset = 0
        self._called = False
        self._muted = False  # by a call too many
        self._cut = False  # the text is over, whatever the engine still sends

    def feed(self, delta: Delta) -> Event:
        """Goes token by token, so the answer is the same however many of them a step brings."""
        answer = self.answer
        scored = self._echo_prompt(self._echo, delta) if self._echo else []
        answer.cached_tokens += delta.cached_tokens
        last = len(delta.tokens) - 1
        for place, token in enumerate(delta.tokens):
            answer.tokens.append(token)
            if delta.logprobs:
                scored.append(Scored(token, *delta.logprobs[place], self._offset))
            is_stop = place == last and delta.finish == "stop" and token in self.request.stop_token_ids
            if not is_stop and token not in self._style.hidden:
                self._add(self._detokenizer.add(token))
            if self._parser and self._parser.reasoning:
                answer.reasoning_tokens += 1
            if self._cut:
                break
        if delta.finish or self._cut:
            answer.finish = self._finish(delta)
        answer.logprobs += scored
        parts, self._parts = self._parts, []
        return Event(self._choice, parts, scored, answer.finish, len(answer.tokens))

    def _echo_prompt(self, echo: Echo, delta: Delta) -> list[Scored]:
        self._echo = None
        self._emit("text", echo.text)
        self._offset = len(echo.text)
        if not self.request.score_prompt:
            return []
        scores = [(None, ()), *delta.prompt_logprobs]
        places = zip(self.request.prompt, scores, echo.offsets, strict=False)
        return [Scored(token, score[0], score[1], offset) for token, score, offset in places]

    def _add(self, text: str) -> None:
        self._offset += len(text)
        if self._style.stops:
            text, stop, self._held = self._style.stops.split(self._held + text)
            if stop and len(self.answer.tokens) >= self.request.min_tokens:
                self.answer.stop, self._held, self._cut = stop, "", True
            elif stop:
                text, self._held = text + stop + self._held, ""
        self._parse(text)

    def _parse(self, text: str, last: bool = False) -> None:
        if self._parser:
            self._parser.feed(text, last)
        else:
            self._emit("text", text)

    def _finish(self, delta: Delta) -> Finish:
        if not self._cut:
            self._add(self._detokenizer.flush())
        self._parse(self._held, last=True)
        if delta.finish == "length" and not self._cut:
            return "length"
        if not self._called or self.answer.stop:
            return "stop"
        self._close_call()
        return "tool_calls"

    def _close_call(self) -> None:
        block = self.answer.blocks[-1]
        if block.kind == "call" and not block.pieces:
            block.pieces.append("{}")
            self._parts.append(Part(block, "{}", False))

    def _emit(self, kind: Kind, text: str) -> None:
        blocks, expectation = self.answer.blocks, self._style.expectation
        if kind == "call" and self._called and expectation and not expectation.parallel_calls:
            self._cut = self._muted = True
        if not text or self._muted:
            return
        opens = kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind)
        if kind != "arguments" and opens:
            if blocks:
                self._close_call()
            blocks.append(Block(kind, len(blocks)))
        if kind == "call":
            blocks[-1].name, text, self._called = text, "", True
        else:
            blocks[-1].pieces.append(text)
        self._parts.append(Part(blocks[-1], text, opens))
