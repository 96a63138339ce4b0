"""The tokenizer's routes."""

from pydantic import Field

from tailrace.server.api.protocols.anthropic import MessagesBody
from tailrace.server.api.protocols.chat import ChatPrompt
from tailrace.server.api.protocols.content import Many, Message
from tailrace.server.text import limits
from tailrace.server.text.frontend import Frontend
from tailrace.server.text.request import Fields, Json, RequestError, TokenIds


class TokenizeBody(ChatPrompt):
    model: str | None = None
    prompt: str | None = None
    messages: Many[Message] = Field([], max_length=limits.MESSAGES)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def answer(self, frontend: Frontend) -> Json:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("prompt: give either prompt or messages.", "prompt")
        source, field = (self.conversation(), "messages") if self.prompt is None else (self.prompt, "prompt")
        tokens = frontend.encode(source, limits.COUNTED_TOKENS, field, self.add_special_tokens)
        labels = list(map(frontend.tokenizer.label, tokens)) if self.return_token_strs else None
        limit = frontend.ready.max_model_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": labels}


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: TokenIds = Field(max_length=limits.COUNTED_TOKENS)

    def answer(self, frontend: Frontend) -> Json:
        frontend.check_ids(self.tokens, "tokens")
        return {"prompt": frontend.tokenizer.decode(self.tokens)}


class CountTokensBody(MessagesBody):
    def answer(self, frontend: Frontend) -> Json:
        return {"input_tokens": len(frontend.encode(self.conversation(), limits.COUNTED_TOKENS, "messages"))}


def tokenizer_info(frontend: Frontend) -> Json:
    pretrained = frontend.tokenizer.pretrained
    return {
        "tokenizer_class": type(pretrained).__name__,
        "chat_template": frontend.template.source if frontend.template else None,
        **{name: getattr(pretrained, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
    }
