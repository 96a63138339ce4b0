"""Builds the front end from a model's small files, with the user's settings laid over them."""

import logging
from collections.abc import Callable

from pydantic import ValidationError

from tailrace.models.formats.gguf.settings import as_folder  # noqa: TID251
from tailrace.server.messages import EngineConfig, EngineError, Ready
from tailrace.server.service.choice import TextSettings
from tailrace.server.text.frontend import Frontend
from tailrace.server.text.pooling import Pooler
from tailrace.server.text.request import Json, Options, refusal
from tailrace.server.text.template import ChatTemplate
from tailrace.server.text.tokenizer import SAMPLING_DEFAULTS, Tokenizer

log = logging.getLogger("tailrace")


def load_frontend(
    config: EngineConfig, settings: TextSettings, wait_ready: Callable[[], Ready]
) -> tuple[Frontend, Pooler | None]:
    """Loads the tokenizer while the engine warms up, then waits for it. Raises EngineError."""
    with (
        as_folder(config.model, tokenizer=not config.tokenizer) as model,
        as_folder(config.tokenizer or model) as vocabulary,
    ):
        tokenizer = Tokenizer(vocabulary, model, settings.sampling)
        tokenizer.defaults = sampling_defaults(tokenizer.defaults, settings.sampling_overrides or {})
        template = None
        if settings.chat_template or tokenizer.pretrained.chat_template:
            template = ChatTemplate(tokenizer, settings.chat_template, settings.template_variables)
        ready = wait_ready()
        pooler = None if ready.task == "generate" else Pooler(tokenizer, model, ready)
    return Frontend(tokenizer, template, ready), pooler


def sampling_defaults(defaults: Json, overrides: Json) -> Json:
    """They pass a request's checks, since the engine trusts what it is sent."""
    if unknown := overrides.keys() - SAMPLING_DEFAULTS:
        log.warning("Ignoring %s: only a request can set that.", ", ".join(sorted(unknown)))
    try:
        options = Options.model_validate(defaults | overrides)
    except ValidationError as error:
        raise EngineError(f"The generation config is invalid: {refusal(error.errors())}.") from None
    return {name: getattr(options, name) for name in SAMPLING_DEFAULTS if name in options.model_fields_set}
