"""A model as the user named it, and how to run it. Imports nothing heavy."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tailrace.server.messages import EngineConfig, EngineError


@dataclass(frozen=True)
class ModelChoice:
    config: EngineConfig  # with the model and the tokenizer as the user named them
    revision: str | None = None
    template: str | None = None  # a file, or the template itself

    @property
    def model(self) -> str:
        return self.config.model

    @property
    def chat_template(self) -> str | None:
        if self.template is None or (not os.path.exists(self.template) and "{" in self.template):
            return self.template
        try:
            return Path(self.template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise EngineError(f"Cannot read the chat template {self.template} as UTF-8: {error}") from error

    def download(self) -> EngineConfig:
        """The same configuration with local folders."""
        from tailrace.models.hub import download  # noqa: TID251  (it imports no torch)

        model = download(self.model, self.revision, weights=self.config.load_format != "dummy")
        tokenizer = self.config.tokenizer and str(download(self.config.tokenizer, weights=False))
        return replace(self.config, model=str(model), tokenizer=tokenizer)
