"""The pipeline from one sequence's tokens to its events: detokenize, parse, cut at a stop string."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat

from tailrace.server.messages import Delta, Request
from tailrace.server.text.answer import Alternatives, Answer, BlockDelta, ContentBlock, Event, Finish, Scored
from tailrace.server.text.detokenizer import Detokenizer, Markers
from tailrace.server.text.parser import Kind, ReplySpec, new_parser
from tailrace.server.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Style:
    """How the sequences of one request become text."""

    tokenizer: Tokenizer
    hidden: frozenset[int]  # tokens that leave no text
    stops: Markers | None
    reply: ReplySpec | None  # None leaves the text unparsed
    continues_prompt: bool
    shows_reasoning: bool = True
    prompt_logprobs: int | None = None  # how many alternatives; these are apart from any echo
    logprobs: int | None = None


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
        self._parser = new_parser(style.reply, self._emit) if style.reply else None
        self._parts: list[BlockDelta] = []
        self._held = ""  # may be the start of a stop string
        self._offset = 0
        self._called = False
        self._cut = False  # the text is over, whatever the engine still sends

    def feed(self, delta: Delta) -> Event:
        """Goes token by token, so the answer is the same however many of them a step brings."""
        answer = self.answer
        scored = self._echo_prompt(self._echo, delta) if self._echo else []
        if self._style.prompt_logprobs is not None and not answer.prompt_logprobs:
            answer.prompt_logprobs = self._score_prompt(delta, self._style.prompt_logprobs, repeat(0))
        answer.cached_tokens += delta.cached_tokens
        last = len(delta.tokens) - 1
        for place, token in enumerate(delta.tokens):
            answer.tokens.append(token)
            if (top := self._style.logprobs) is not None:
                logprob, likeliest = delta.logprobs[place]
                scored.append(Scored(token, logprob, self._cut_to(top, likeliest), self._offset))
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
        self._append("text", echo.text)
        self._offset = len(echo.text)
        top = self._style.logprobs
        return [] if top is None else self._score_prompt(delta, top, echo.offsets)

    def _score_prompt(self, delta: Delta, top: int, offsets: Iterable[int]) -> list[Scored]:
        places = zip(self.request.prompt, [(None, ()), *delta.prompt_logprobs], offsets, strict=False)
        return [
            Scored(token, score[0], self._cut_to(top, score[1]), offset) for token, score, offset in places
        ]

    def _cut_to(self, top: int, likeliest: Alternatives) -> Alternatives:
        """The engine reports as many as the prompt or the answer asks for, whichever is more."""
        return likeliest if top == self.request.logprobs else likeliest[:top]

    def _add(self, text: str) -> None:
        self._offset += len(text)
        if self._parser:
            self._parser.feed(text)
        else:
            self._emit("text", text)

    def _finish(self, delta: Delta) -> Finish:
        if not self._cut:
            self._add(self._detokenizer.flush())
            if self._parser:
                self._parser.finish(cut=delta.finish == "length")
        self._release_held()
        if delta.finish == "length" and not self._cut:
            return "length"
        if not self._called:
            return "stop"
        self._close_call()
        return "stop" if self.answer.stop else "tool_calls"

    def _close_call(self) -> None:
        block = self.answer.blocks[-1]
        if block.kind == "call" and not block.pieces:
            block.pieces.append("{}")
            self._parts.append(BlockDelta(block, "{}", False))

    def _emit(self, kind: Kind, text: str) -> None:
        """Stop strings end the answer's text, and mean nothing in reasoning or in a call."""
        style = self._style
        if kind == "call" and self._called and style.reply and not style.reply.parallel_calls:
            self._cut = True
        if not text or self._cut or (kind == "reasoning" and not style.shows_reasoning):
            return
        if kind != "text":
            self._release_held()
        elif style.stops:
            text, stop, self._held = style.stops.split(self._held + text)
            if stop and len(self.answer.tokens) >= self.request.min_tokens:
                self.answer.stop, self._held, self._cut = stop, "", True
            elif stop:
                text, self._held = text + stop + self._held, ""
        self._append(kind, text)

    def _release_held(self) -> None:
        text, self._held = self._held, ""
        self._append("text", text)

    def _append(self, kind: Kind, text: str) -> None:
        if not text:
            return
        blocks = self.answer.blocks
        opens = kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind)
        if kind != "arguments" and opens:
            if blocks:
                self._close_call()
            blocks.append(ContentBlock(kind, len(blocks)))
        if kind == "call":
            blocks[-1].name, text, self._called = text, "", True
        else:
            blocks[-1].pieces.append(text)
        self._parts.append(BlockDelta(blocks[-1], text, opens))
