"""Ollama's replies: one JSON object, or a stream of them, a line each."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

from tailrace.server.api.protocols.chat import token_logprobs
from tailrace.server.api.protocols.errors import ollama_error
from tailrace.server.api.protocols.reply import Framing, Reply, write_json
from tailrace.server.api.protocols.tools import read_object
from tailrace.server.service.runs import Account, JobRun, current_account
from tailrace.server.text.answer import ContentBlock, Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Json


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


def head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


def line(data: Json) -> bytes:
    return write_json(data) + b"\n"


def framing(empty: Json) -> Framing:
    """Clients parse every line, so a keep-alive is an empty part of the reply."""
    return Framing(
        b"application/x-ndjson",
        keep_alive=lambda model: line(head(model) | empty | {"done": False}),
        error=lambda error: line(ollama_error(error)),
    )


class Lines(Reply):
    """A call goes out whole, once the next block opens or the answer ends."""

    id_prefix = ""

    def __init__(self, job: Job, model: str, arrived: float):
        super().__init__(job, model)
        self._arrived, self._prepared = arrived, time.monotonic()
        self._answer = job.outputs[0].answer
        self._call_numbers = itertools.count()
        self._open: ContentBlock | None = None

    @abstractmethod
    def content(self, text: str, thinking: Json, calls: Sequence[ContentBlock]) -> Json: ...

    def whole(self) -> Json:
        answer = self._answer
        return self._object(answer.text, answer.reasoning, answer.calls, answer.logprobs) | self.ending()

    def frames(self, event: Event) -> Iterable[bytes]:
        blocks = [self._open, *(part.block for part in event.parts if part.opens)]
        self._open = None if event.finish else blocks.pop()
        calls = [block for block in blocks if block and block.kind == "call"]
        reasoning = "".join(part.text for part in event.parts if part.block.kind == "reasoning")
        if event.text or reasoning or calls or event.logprobs:
            yield line(self._object(event.text, reasoning, calls, event.logprobs))

    def closing(self) -> Iterable[bytes]:
        yield line(self._object() | self.ending())

    def ending(self) -> Json:
        usage, now, run = self.job.usage, time.monotonic(), current_account.get(Account()).run
        first_token_at = run.first_token_at if isinstance(run, JobRun) else now
        return {
            "done": True,
            "done_reason": "length" if self._answer.finish == "length" else "stop",
            "total_duration": nanoseconds(now - self._arrived),
            "load_duration": nanoseconds(self._prepared - self._arrived),
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "prompt_eval_duration": nanoseconds(first_token_at - self._prepared),
            "eval_count": usage.output,
            "eval_duration": nanoseconds(now - first_token_at),
        }

    def _object(
        self,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[ContentBlock] = (),
        scored: Sequence[Scored] = (),
    ) -> Json:
        content = self.content(text, {"thinking": reasoning} if reasoning else {}, calls)
        logprobs = {"logprobs": token_logprobs(scored, self.job.tokenizer)} if scored else {}
        return head(self.model) | content | logprobs | {"done": False}


class ChatLines(Lines):
    def content(self, text: str, thinking: Json, calls: Sequence[ContentBlock]) -> Json:
        message = {"role": "assistant", "content": text} | thinking
        return {"message": message | {"tool_calls": list(map(self._call, calls))} if calls else message}

    def _call(self, block: ContentBlock) -> Json:
        function = {
            "index": next(self._call_numbers),
            "name": block.name,
            "arguments": read_object(block.text),
        }
        return {"id": f"call_{block.id}", "function": function}


class GenerateLines(Lines):
    def __init__(self, job: Job, model: str, arrived: float, context: Callable[[str], Json]):
        super().__init__(job, model, arrived)
        self._context = context

    def content(self, text: str, thinking: Json, calls: Sequence[ContentBlock]) -> Json:
        return {"response": text} | thinking

    def ending(self) -> Json:
        return super().ending() | self._context(self._answer.text)
