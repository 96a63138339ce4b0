"""OpenAI's /v1/chat/completions."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

from pydantic import AliasChoices, AliasPath, Field

from tailrace.server.api.protocols.body import GenerationBody, Thinking, TokenLimit, max_tokens_field
from tailrace.server.api.protocols.completions import ChoicesBody
from tailrace.server.api.protocols.content import Many, Message, tool_call
from tailrace.server.api.protocols.reply import LOWEST_LOGPROB, ChoicesReply, StreamOptions
from tailrace.server.api.protocols.tools import ToolFields, custom_input, offered
from tailrace.server.text import limits
from tailrace.server.text.answer import ContentBlock, Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Conversation, Generation, Json, TopLogprobs
from tailrace.server.text.tokenizer import Tokenizer


class ChatPrompt(ToolFields):
    """The fields that make the prompt, which /tokenize takes too."""

    messages: Many[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    reasoning_effort: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    thinking: Thinking | None = None
    thinking_token_budget: TokenLimit = None
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return Conversation(
            [plain for message in self.messages for plain in message.messages()],
            **self.tool_use(),
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else self.thinking_token_budget,
            template_variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(ChoicesBody, ChatPrompt):
    max_tokens: TokenLimit = max_tokens_field("max_completion_tokens")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Many[Literal["text"]] = Field([])
    unsupported: ClassVar[Json] = GenerationBody.unsupported | dict.fromkeys(("audio", "echo", "functions"))

    def generation(self) -> Generation:
        logprobs = self.n_probs or (self.top_logprobs if self.logprobs else None)
        return self.choosing(self.conversation(), logprobs=logprobs, prompt_field="messages")

    def reply(self, job: Job, model: str) -> "ChatReply":
        custom = {name for name, tool in offered(self.tools).items() if tool.definition.custom}
        return ChatReply(job, model, self.stream_options, self.logprobs or self.n_probs > 0, custom)


def token_logprobs(scored: Sequence[Scored], tokenizer: Tokenizer) -> list[Json]:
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

    def __init__(
        self, job: Job, model: str, stream_options: StreamOptions, logprobs: bool, custom: Collection[str]
    ):
        super().__init__(job, model, stream_options, logprobs)
        self._custom = custom  # the tools that take free text
        self._calls: dict[int, int] = {}  # how many each choice has made, once it has begun
        self._held: dict[int, ContentBlock] = {}  # a choice's custom call, which is sent once it is whole

    def whole(self) -> Json:
        scores = self.prompt_scores(0)
        return super().whole() | ({"prompt_logprobs": scores} if scores else {})

    def whole_choice(self, index: int) -> Json:
        answer = self.job.outputs[index].answer
        message: Json = {"role": "assistant", "content": answer.text}
        if reasoning := answer.reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [self._call(call, call.text) for call in answer.calls]:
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
        calls: list[Json] = []
        for block, text, opens in event.parts:
            if opens:
                calls += self._release(index)
            if block.kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif block.kind == "reasoning":
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            elif block.name in self._custom:
                self._held[index] = block
            elif opens:
                calls.append(self._announce(index, block, text))
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
        if event.finish:
            calls += self._release(index)
        if calls:
            delta["tool_calls"] = calls
        logprobs = self._logprobs(event.logprobs)
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": event.finish}

    def _call(self, block: ContentBlock, arguments: str) -> Json:
        if block.name not in self._custom:
            return tool_call(f"call_{block.id}", block.name, arguments)
        custom = {"name": block.name, "input": custom_input(arguments)}
        return {"id": f"call_{block.id}", "type": "custom", "custom": custom}

    def _announce(self, choice: int, block: ContentBlock, arguments: str) -> Json:
        self._calls[choice] += 1
        return {"index": self._calls[choice] - 1} | self._call(block, arguments)

    def _release(self, choice: int) -> list[Json]:
        block = self._held.pop(choice, None)
        return [self._announce(choice, block, block.text)] if block else []

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        return {"content": token_logprobs(scored, self.job.tokenizer)} if self.logprobs else None
