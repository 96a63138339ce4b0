"""The text side of embedders and classifiers: texts to the engine's request, and its vectors to results."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np

from tailrace.server.messages import PoolRequest, Ready
from tailrace.server.text import limits
from tailrace.server.text.request import RequestError
from tailrace.server.text.tokenizer import Tokenizer, read_settings

Ability = Literal["generate", "embed", "classify", "rerank"]
Items = TypeVar("Items", str, list[int])
TEXTS_AT_ONCE = 64  # bounds the tokenizer's memory, which is many times that of the ids
CHARACTERS_PER_TOKEN = 64  # more than any real text has, so the rest of a text need not be read
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def abilities(ready: Ready) -> tuple[Ability, ...]:
    return ("rerank", "classify") if ready.task == "classify" and ready.output_size == 1 else (ready.task,)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


class Frame(NamedTuple):
    """The special tokens that the tokenizer puts around one text, or around a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type_length: int | None  # how many tokens have type 0, beside the first text's; None if all do

    @classmethod
    def of(cls, tokenizer: Tokenizer, *probes: str) -> Self:
        encoding = tokenizer.backend.encode(*probes)
        runs = itertools.groupby(zip(encoding.ids, encoding.sequence_ids, strict=True), lambda at: at[1])
        specials: list[list[int]] = [[], [], []]
        place = 0
        for text, run in runs:
            if text is None:
                specials[place] = [token for token, _ in run]
            else:
                place = 2 if text == len(probes) - 1 else 1
        typed = "token_type_ids" in tokenizer.pretrained.model_input_names and 1 in encoding.type_ids
        length = encoding.type_ids.index(1) - encoding.sequence_ids.count(0) if typed else None
        return cls(specials[0], specials[1], specials[2], length)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Pooler:
    """Follows sentence-transformers. Holds no state of any request, so threads may share it.

    `truncate` is the length to cut each text to, which the model's own length bounds. None refuses instead.
    """

    def __init__(self, tokenizer: Tokenizer, folder: Path, ready: Ready):
        self._tokenizer, self.ready = tokenizer, ready
        self.limited = True  # in the size of a request, which a program that owns the engine has no need for
        self._ids = itertools.count()
        self._single, self._pair = Frame.of(tokenizer, "a"), Frame.of(tokenizer, "a", "b")
        self._characters = max(CHARACTERS_PER_TOKEN * ready.max_model_len, 1 << 15)
        self._keeps_end = tokenizer.pretrained.truncation_side == "left"
        self._lowers = read_settings(folder / "sentence_bert_config.json").get("do_lower_case")
        settings = read_settings(folder / "config_sentence_transformers.json")
        self._prompts: dict[str, str] = settings.get("prompts") or {}
        self._default_prompt = self._prompts.get(settings.get("default_prompt_name") or "") or ""

        config = read_settings(folder / "config.json")
        names = config.get("id2label") or {}
        self.labels = [names.get(str(index), f"LABEL_{index}") for index in range(ready.output_size)]
        problem = config.get("problem_type")
        independent = ready.output_size == 1 or problem == "multi_label_classification"
        self.probabilities = np.asarray if problem == "regression" else sigmoid if independent else softmax
        named = (
            settings.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        self.relevance = ACTIVATIONS.get(str(named).rpartition(".")[2], sigmoid)

    def prompt(self, name: str | None = None, input_type: str | None = None) -> str:
        """The instruction that the model was trained to find before a text. It may have none for a type."""
        if name is not None:
            if name not in self._prompts:
                known = ", ".join(self._prompts) or "none"
                raise RequestError(f"prompt_name: this model's prompts are: {known}.", "prompt_name")
            return self._prompts[name] or ""
        kind = (input_type or "").removeprefix("search_").replace("passage", "document")
        prompts = filter(None, map(self._prompts.get, PROMPT_NAMES.get(kind, (kind,))))
        return next(prompts, self._default_prompt)

    def texts(self, texts: Sequence[str], prompt: str, truncate: int | None, tenant: int) -> PoolRequest:
        before, _, after, _ = frame = self._single
        room = self._limit(truncate, frame) - frame.size
        rows = (
            before + (ids if truncate is None else self._cut(ids, room)) + after
            for ids in self._encode(texts, truncate, "input", prompt)
        )
        tokens, lengths = self._pack(rows, "input")
        prompt_length = len(before) + len(next(self._encode([prompt], truncate, "input"))) if prompt else 0
        return PoolRequest(next(self._ids), tokens, lengths, None, prompt_length, tenant)

    def token_lists(self, rows: Sequence[list[int]], truncate: int | None, tenant: int) -> PoolRequest:
        """The caller has put in the special tokens."""
        size, limit = self.ready.vocab_size, self._limit(truncate, self._single)
        if not all(0 <= min(row) <= max(row) < size for row in rows if row):
            message = f"input: token ids must be this model's, from 0 to {size - 1}. Send text instead."
            raise RequestError(message, "input")
        tokens, lengths = self._pack(rows if truncate is None else (row[:limit] for row in rows), "input")
        return PoolRequest(next(self._ids), tokens, lengths, tenant=tenant)

    def pairs(
        self,
        query: str,
        documents: Sequence[str],
        truncate: int | None,
        document_tokens: int | None,
        tenant: int,
    ) -> PoolRequest:
        """The query is tokenized once. Truncation takes from the longer text of a pair first."""
        before, between, after, first_type_length = frame = self._pair
        room = self._limit(truncate, frame) - frame.size
        [question] = self._encode([query], truncate, "query", self._default_prompt)
        question_lengths = []

        def row(document: list[int]) -> list[int]:
            first, second = question, document[:document_tokens]
            if truncate is not None:
                half = (room + (len(first) > len(second))) // 2
                first = self._cut(first, max(room - len(second), half))
                second = self._cut(second, room - len(first))
            question_lengths.append(len(first))
            return before + first + between + second + after

        tokens, lengths = self._pack(map(row, self._encode(documents, truncate, "documents")), "documents")
        types = None
        if first_type_length is not None:
            boundaries = lengths.cumsum() - lengths + question_lengths + first_type_length
            types = (np.arange(len(tokens)) >= boundaries.repeat(lengths)).astype(np.int32)
        return PoolRequest(next(self._ids), tokens, lengths, types, tenant=tenant)

    def shorten(self, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
        if dimensions in (None, self.ready.output_size):
            return vectors
        short = np.ascontiguousarray(vectors[:, :dimensions])
        return unit_length(short) if self.ready.normalized else short

    def _limit(self, truncate: int | None, frame: Frame) -> int:
        if truncate is not None and truncate <= frame.size:
            message = f"truncate_prompt_tokens: the special tokens alone are {frame.size}."
            raise RequestError(message, "truncate_prompt_tokens")
        return min(truncate or self.ready.max_model_len, self.ready.max_model_len)

    def _cut(self, items: Items, length: int) -> Items:
        if len(items) <= length:
            return items
        return items[len(items) - length :] if self._keeps_end else items[:length]

    def _encode(
        self, texts: Sequence[str], truncate: int | None, field: str, prompt: str = ""
    ) -> Iterator[list[int]]:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = [prompt + text for text in texts[start : start + TEXTS_AT_ONCE]]
            if len(longest := max(some, key=len)) > self._characters:
                if truncate is None:
                    self._refuse(longest, f"{field}.{start + some.index(longest)}")
                some = [self._cut(text, self._characters) for text in some]
            if self._lowers:
                some = [text.lower() for text in some]
            for encoding in self._tokenizer.backend.encode_batch_fast(some, add_special_tokens=False):
                yield encoding.ids

    def _refuse(self, text: str, field: str) -> None:
        count, limit = len(self._tokenizer.encode(text[: self._characters])), self.ready.max_model_len
        if count > limit:
            raise too_long(field, limit, f"more than {count}")
        raise RequestError(f"{field}: a text has at most {self._characters} characters.", field)

    def _pack(self, rows: Iterable[list[int]], field: str) -> tuple[np.ndarray, np.ndarray]:
        """All the tokens end to end, and each row's length."""
        tokens, lengths, limit = array("i"), array("i"), self.ready.max_model_len
        for row in rows:
            if not 0 < len(row) <= limit:
                place = f"{field}.{len(lengths)}"
                raise too_long(place, limit, len(row)) if row else RequestError(f"{place}: is empty.", place)
            tokens.fromlist(row)
            lengths.append(len(row))
            if (len(tokens) > limits.POOLED_TOKENS or len(lengths) > limits.SEQUENCES) and self.limited:
                most = f"{limits.SEQUENCES} texts and {limits.POOLED_TOKENS} tokens"
                raise RequestError(f"{field}: a request holds at most {most}.", field)
        return np.frombuffer(tokens, np.int32), np.frombuffer(lengths, np.int32)


def too_long(field: str, limit: int, count: int | str) -> RequestError:
    message = (
        f"{field}: This model's maximum context length is {limit} tokens. However, this text has {count}. "
        'Split it, or send "truncate": true.'
    )
    return RequestError(message, field, code="context_length_exceeded")
