"""The checkpoint's tokenizer and generation defaults, safe to share between threads."""

import json
from collections.abc import Sequence
from pathlib import Path

from llguidance import LLTokenizer

from tailrace.server.messages import EngineError
from tailrace.server.text.request import ContextOverflow, Json
from tailrace.server.text.sandbox import Sandbox
from tailrace.server.vocabulary import load_tokenizer

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
COUNTING_SLICE = 1 << 15  # characters
SLICE_ERROR = 16  # tokens that cutting a text may add


def read_settings(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}


class Tokenizer:
    def __init__(self, folder: Path, model_folder: Path, sampling: Json | None = None):
        """`sampling` takes the place of the checkpoint's defaults."""
        try:
            self.pretrained = load_tokenizer(folder)
            self.backend = self.pretrained.backend_tokenizer
            config = read_settings(model_folder / "config.json")
            generation = read_settings(model_folder / "generation_config.json")
        except Exception as error:  # tokenizers raises plain Exceptions
            raise EngineError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        if not self.encode("a"):  # transformers builds an empty tokenizer where its files are missing
            raise EngineError(f"There is no tokenizer in {folder}; name one with --tokenizer.")

        self.size: int = max(self.backend.get_vocab().values()) + 1
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special = frozenset(index for index, token in added.items() if token.special)
        self.bos: int | None = self.pretrained.bos_token_id
        sources = (generation, config, config.get("text_config") or {})
        ends = [source.get("eos_token_id") for source in sources] + [self.pretrained.eos_token_id]
        flat = (token for end in ends for token in (end if isinstance(end, list) else [end]))
        self.eos = list(
            dict.fromkeys(token for token in flat if token is not None and 0 <= token < self.size)
        )

        if config.get("is_encoder_decoder"):  # greedy unless told to sample; old ones have only a config
            generation = {"do_sample": False} | (generation or config)
        generation = generation if sampling is None else sampling
        self.defaults = {
            name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None
        }
        if generation.get("do_sample") is False:
            self.defaults["temperature"] = 0.0
        # Of an encoder-decoder's output, with the tokens that start it.
        self.min_length: int = generation.get("min_length") or 0

        definition = self.backend.to_str()
        try:
            self.guidance: LLTokenizer | None = LLTokenizer(definition, eos_token=self.eos or None)
        except ValueError:  # its tokens are not runs of bytes, as in the original GPT
            self.guidance = None
        self._newline = self.encode("\n")
        self.sandbox = Sandbox(definition, self.eos)
        self._spellings: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL.
        tokens = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens[1:] if add_special_tokens and tokens[:2] == [self.bos] * 2 else tokens

    def encode_within(self, text: str) -> list[int]:
        """Behind a newline, SentencePiece adds none of the space that it puts at the start of a text."""
        newline, behind = self._newline, self.encode("\n" + text)
        return behind[len(newline) :] if behind[: len(newline)] == newline else self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def refuse_hopeless(self, text: str, limit: int, field: str) -> None:
        """Counts a long text slice by slice, so that refusing it costs no more than a full context."""
        if len(text) <= max(limit, COUNTING_SLICE):
            return
        count = 0
        for start in range(0, len(text), COUNTING_SLICE):
            count += len(self.encode(text[start : start + COUNTING_SLICE])) - SLICE_ERROR
            if count > limit:
                raise ContextOverflow(field, limit, count)

    def spelling(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character. Padding ids have none."""
        if token not in self._spellings:
            if self.guidance and token < self.size and token not in self.special:
                self._spellings[token] = self.guidance.decode_bytes([token])
            else:
                self._spellings[token] = self.decode([token]).encode()
        return self._spellings[token]

    def label(self, token: int) -> str:
        """A token as OpenAI's logprobs show it."""
        spelling = self.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
