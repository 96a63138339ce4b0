"""A model as the user named it, and how to run it. Imports nothing heavy."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tailrace.models.folder import read_json  # noqa: TID251
from tailrace.server.messages import EngineConfig, EngineError
from tailrace.server.service.lora_modules import parse_modules


class TextSettings(NamedTuple):
    """What the user gives the front end, in place of the checkpoint's own."""

    chat_template: str | None = None
    template_variables: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None  # instead of generation_config.json
    sampling_overrides: dict[str, Any] | None = None  # on top of either


class Listed(NamedTuple):
    """A model that a server answers for, with its files at hand."""

    names: Sequence[str]
    config: EngineConfig
    text_settings: TextSettings


@dataclass(frozen=True)
class ModelChoice:
    config: EngineConfig  # with the model and the tokenizer as the user named them
    revision: str | None = None
    chat_template: str | None = None  # a file, or the template itself
    default_chat_template_kwargs: dict[str, Any] | None = None
    generation_config: str = "auto"  # the checkpoint's; or "vllm" for none, or a folder or file
    override_generation_config: dict[str, Any] | None = None
    download_dir: str | None = None
    lora_modules: list[str] | None = None  # NAME=PATH, or JSON

    @classmethod
    def of(cls, model: str, **flags: Any) -> Self:
        """Each flag is a field of this class or of EngineConfig."""
        own = {field.name: flags.pop(field.name) for field in fields(cls) if field.name in flags}
        return cls(EngineConfig(model, **flags), **own)

    @property
    def model(self) -> str:
        return self.config.model

    @property
    def flags(self) -> dict[str, Any]:
        values = vars(self) | {field.name: getattr(self.config, field.name) for field in fields(self.config)}
        return {field.name: values[field.name] for field in FLAG_FIELDS}

    def names(self, served: Sequence[str] | None = None) -> list[str]:
        """All that a request may call it: its own names, and then its adapters'."""
        own = served or [self.model]
        return [*own, *parse_modules(self.lora_modules or (), taken=own)]

    def text_settings(self) -> TextSettings:
        variables, overrides = self.default_chat_template_kwargs, self.override_generation_config
        return TextSettings(self._read_template(), variables, self._read_sampling(), overrides)

    def download(self) -> EngineConfig:
        """The same configuration with local paths."""
        from tailrace.models.hub import download, download_adapter  # noqa: TID251

        config, place = self.config, self.download_dir
        sources = parse_modules(self.lora_modules or ())
        adapters = tuple((name, str(download_adapter(source, place))) for name, source in sources.items())
        model = download(self.model, self.revision, config.load_format != "dummy", place, config.hf_overrides)
        tokenizer = config.tokenizer and str(download(config.tokenizer, weights=False, cache_dir=place))
        return replace(config, model=str(model), tokenizer=tokenizer, adapters=adapters)

    def _read_template(self) -> str | None:
        given = self.chat_template
        if given is None or (not os.path.exists(given) and "{" in given):
            return given
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise EngineError(f"Cannot read the chat template {given} as UTF-8: {error}") from error

    def _read_sampling(self) -> dict[str, Any] | None:
        if self.generation_config in ("auto", "vllm"):
            return None if self.generation_config == "auto" else {}
        path = Path(self.generation_config).expanduser()
        return read_json(path / "generation_config.json" if path.is_dir() else path)


FLAG_FIELDS = [
    field
    for kind in (ModelChoice, EngineConfig)
    for field in fields(kind)
    if field.default is not MISSING and field.name != "adapters"
]
