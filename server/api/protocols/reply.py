"""What the replies of all generating protocols share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

from pydantic_core import to_json

from tailrace.server.api.protocols.errors import openai_error
from tailrace.server.text import limits
from tailrace.server.text.answer import Answer, ContentBlock, Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Fields, Json, RequestError

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
LOGPROB_ITEMS = limits.TOP_LOGPROBS + 1  # for one token, at most


class Whole(NamedTuple):
    json: Json  # a long list in it may be an iterator, whose entries are built as they are written
    items: int  # about how many tokens, logprobs or floats it holds


def write_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")  # 1e999 may come in, but JSON has no way to send it back


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % write_json(data)


def named_frame(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), frame(data))


class Framing(NamedTuple):
    """What a protocol's stream can say without a job. The defaults are OpenAI's."""

    content_type: bytes = b"text/event-stream; charset=utf-8"
    keep_alive: Callable[[str], bytes] = lambda model: b": keep-alive\n\n"
    error: Callable[[RequestError], bytes] = lambda error: frame(openai_error(error))


class Reply(ABC):
    """A job in one protocol's words: whole, or as a stream."""

    id_prefix: str

    def __init__(self, job: Job, model: str):
        self.job, self.model = job, model
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    def items(self) -> int:
        """At most, since a prompt counts whether it is echoed or not."""
        outputs = self.job.outputs
        tokens = sum(len(output.request.prompt) + len(output.answer.tokens) for output in outputs)
        request = outputs[0].request
        return tokens * LOGPROB_ITEMS if request.score_prompt or request.logprobs is not None else tokens

    def items_in(self, events: list[Event]) -> int:
        """Of these events' frames. Only an echo or logprobs make a frame long."""
        return 0

    def opening(self) -> Iterable[bytes]:
        """Sent together with the first tokens, since clients time the first chunk as the first token."""
        return ()

    @abstractmethod
    def frames(self, event: Event) -> Iterable[bytes]: ...

    def closing(self) -> Iterable[bytes]:
        return ()

    def failure(self, error: RequestError) -> bytes | None:
        """For a protocol that ends a stream which has begun otherwise than its Framing says."""
        return None

    def abandon(self) -> None:  # noqa: B027
        """The client has left in mid-stream."""


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesReply(Reply):
    """The envelope of OpenAI's completions and chat completions."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, model: str, stream_options: StreamOptions, logprobs: bool):
        super().__init__(job, model)
        self.logprobs = logprobs
        self._options = stream_options
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": model}

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    @abstractmethod
    def chunk_choice(self, event: Event) -> Json | None: ...

    def whole(self) -> Json:
        choices = map(self.whole_choice, range(len(self.job.outputs)))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def prompt_scores(self, index: int) -> list[dict[int, Json] | None]:
        """vLLM's `prompt_logprobs`. A token that is not among the alternatives has no known rank."""
        label = self.job.tokenizer.label

        def place(entry: Scored) -> dict[int, Json] | None:
            if entry.logprob is None:
                return None
            ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
            return {
                token: {
                    "logprob": max(logprob, LOWEST_LOGPROB),
                    "rank": ranks.get(token),
                    "decoded_token": label(token),
                }
                for token, logprob in ((entry.token, entry.logprob), *entry.top)
            }

        return list(map(place, self.job.outputs[index].answer.prompt_logprobs))

    def items_in(self, events: list[Event]) -> int:
        characters = sum(len(part.text) for event in events for part in event.parts)
        return characters // 4 + LOGPROB_ITEMS * sum(len(event.logprobs) for event in events)

    def frames(self, event: Event) -> Iterable[bytes]:
        if choice := self.chunk_choice(event):
            chunk = {**self._head, "choices": [choice]}
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage(event)
            yield frame(chunk)

    def closing(self) -> Iterable[bytes]:
        if self._options.include_usage:
            yield frame(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self, event: Event | None = None) -> Json:
        """Of the whole job, or of one choice up to `event`."""
        if event:
            prompts, output = self.job.prompts, event.generated
            prompt = len(prompts[event.choice * len(prompts) // len(self.job.outputs)])
            return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        usage = self.job.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class BlocksReply(Reply):
    """A protocol that streams one answer as blocks, each opened, filled and closed in turn."""

    _open: ContentBlock | None = None

    @abstractmethod
    def open_block(self, block: ContentBlock) -> Iterable[bytes]: ...

    @abstractmethod
    def fill_block(self, block: ContentBlock, text: str) -> Iterable[bytes]: ...

    @abstractmethod
    def close_block(self, block: ContentBlock) -> Iterable[bytes]: ...

    @property
    def answer(self) -> Answer:
        return self.job.outputs[0].answer

    def frames(self, event: Event) -> Iterable[bytes]:
        for block, text, opens in event.parts:
            if opens:
                if self._open:
                    yield from self.close_block(self._open)
                self._open = block
                yield from self.open_block(block)
            if text:
                yield from self.fill_block(block, text)
        if event.finish and self._open:
            yield from self.close_block(self._open)
