"""OpenAI's /v1/chat/completions."""

from typing import Literal

from pydantic import AliasChoices, Field

from tailrace.server.api.protocols.common import (
    LOWEST_LOGPROB,
    Body,
    ChoicesReply,
    Content,
    Function,
    Many,
    StreamOptions,
    join,
    tool_call,
)
from tailrace.server.api.protocols.completions import ChoicesBody
from tailrace.server.text import limits
from tailrace.server.text.answer import Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Conversation, Fields, Generation, Json, TopLogprobs
from tailrace.server.text.tokenizer import Tokenizer


class CalledFunction(Fields):
    name: str
    arguments: str | Json = ""


class Call(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Many[Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        return self.model_dump(exclude={"content"}, exclude_none=True) | {"content": join(self.content)}


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    function: Function


class ChatPrompt(Fields):
    """The fields that make the prompt, which /tokenize takes too."""

    messages: Many[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Many[FunctionTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [message.plain() for message in self.messages],
            tools=[tool.function.tool() for tool in self.tools],
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            named_tool=choice.function.name if isinstance(choice, NamedTool) else None,
            parallel_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(ChoicesBody, ChatPrompt):
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Many[Literal["text"]] = Field([])
    unsupported = ("audio", "echo", "functions", "web_search_options", *Body.unsupported)

    def generation(self) -> Generation:
        return Generation(
            self.options(self.response_format, "response_format", max_tokens=self.max_completion_tokens),
            self.conversation(),
            logprobs=self.top_logprobs if self.logprobs else None,
            stream=self.stream,
            prediction=join(self.prediction.content),
            prompt_field="messages",
            constraint_field=self.constraint_field,
        )

    def reply(self, job: Job, model: str) -> "ChatReply":
        return ChatReply(job, model, self.stream_options, self.logprobs)


def token_logprobs(scored: list[Scored], tokenizer: Tokenizer) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelling = list(tokenizer.spelling(token))
        return {"token": tokenizer.label(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": spelling}

    return [
        entry(token, logprob or 0.0) | {"top_logprobs": [entry(*other) for other in top]}
        for token, logprob, top, _ in scored
    ]


class ChatReply(ChoicesReply):
    """Reasoning goes under both of the names that clients look for."""

    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, model: str, stream_options: StreamOptions, logprobs: bool):
        super().__init__(job, model, stream_options, logprobs)
        self._calls: dict[int, int] = {}  # how many each choice has made, once it has begun

    def whole_choice(self, index: int) -> Json:
        answer = self.job.outputs[index].answer
        message: Json = {"role": "assistant", "content": answer.text}
        if reasoning := answer.reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [tool_call(f"call_{call.id}", call.name, call.text) for call in answer.calls]:
            message |= {"content": answer.text or None, "tool_calls": calls}
        logprobs = self._logprobs(answer.logprobs)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish}

    def chunk_choice(self, event: Event) -> Json | None:
        index = event.choice
        delta: Json = {}
        if index not in self._calls:
            self._calls[index] = 0
            delta = {"role": "assistant", "content": ""}
        elif not (event.parts or event.logprobs or event.finish):
            return None
        for block, text, opens in event.parts:
            if block.kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif block.kind == "reasoning":
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            else:
                calls = delta.setdefault("tool_calls", [])
                if opens:
                    calls.append(
                        {"index": self._calls[index]} | tool_call(f"call_{block.id}", block.name, "")
                    )
                    self._calls[index] += 1
                elif not calls:
                    calls.append({"index": self._calls[index] - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += text
        logprobs = self._logprobs(event.logprobs)
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": event.finish}

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        return {"content": token_logprobs(scored, self.job.tokenizer)} if self.logprobs else None
