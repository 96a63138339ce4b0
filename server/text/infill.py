"""Prompts that ask a code model to fill the gap between two texts."""

from typing import NamedTuple

from tailrace.server.text.quoting import Quoter
from tailrace.server.text.tokenizer import Tokenizer


class InfillFormat(NamedTuple):
    markers: tuple[str, ...]
    text: str  # numbers stand for the markers


USUAL = "{0}{prefix}{1}{suffix}{2}"
LAYOUTS = (
    InfillFormat(
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), USUAL
    ),  # Qwen, CodeGemma, Granite 4, OLMo
    InfillFormat(("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), USUAL),  # StarCoder, Granite 3
    InfillFormat(("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), USUAL),  # DeepSeek Coder  # noqa: RUF001
    InfillFormat(("▁<PRE>", "▁<SUF>", "▁<MID>"), USUAL),  # Code Llama
    InfillFormat(("[SUFFIX]", "[PREFIX]"), "{0}{suffix}{1}{prefix}"),  # Codestral
)
ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|repo_name|>",
    "<|file_separator|>",
    "<file_sep>",
    "▁<EOT>",
)


class Infill:
    def __init__(self, tokenizer: Tokenizer, layout: InfillFormat):
        self._tokenizer, self._layout = tokenizer, layout
        markers = (*layout.markers, *ENDS)
        self._quoter = Quoter(tokenizer, " ".join(markers))
        # An instruction-tuned checkpoint lists only the end of a turn as its EOS.
        self.ends = [tokenizer.added[marker] for marker in markers if marker in tokenizer.added]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "Infill | None":
        known = (layout for layout in LAYOUTS if tokenizer.added.keys() >= set(layout.markers))
        return next((cls(tokenizer, layout) for layout in known), None)

    def encode(self, prefix: str, suffix: str, add_special_tokens: bool) -> list[int]:
        quote, layout = self._quoter.quote, self._layout
        text = layout.text.format(*layout.markers, prefix=quote(prefix), suffix=quote(suffix))
        start = [
            token for token in self._tokenizer.encode("", add_special_tokens) if token == self._tokenizer.bos
        ]
        return start + self._quoter.encode(text)
