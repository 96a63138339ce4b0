"""The tokenizer that a GGUF file describes."""

import json
from collections.abc import Callable
from typing import Any

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tailrace.models.errors import CheckpointError
from tailrace.models.formats.gguf.config import Json
from tailrace.models.formats.gguf.header import Header
from tailrace.models.formats.gguf.splitting import BY_ARCHITECTURE, SPLITTINGS

SPACE = "▁"
ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# A file has room for one EOS id, where chat models have several. These end a turn in any vocabulary.
ENDINGS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
}
# transformers' names for the tokens that have a role, and GGUF's.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
DEFAULT_ROLES = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
    "t5": {"eos": 1, "unk": 2},
}


class Vocabulary:
    def __init__(self, header: Header):
        self._header = header
        self._kind: str = self._value("model", "none")
        self._tokens: list[str] = self._value("tokens", [])
        self._types: list[int] = self._value("token_type", None) or [TokenType.NORMAL] * len(self._tokens)
        self._added = {
            token: index
            for index, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if (kind in ADDED and token) or token in ENDINGS  # which some files take for plain text
        }
        defaults = DEFAULT_ROLES.get(self._kind, {})
        ids = {role: self._value(f"{key}_token_id", defaults.get(role, -1)) for role, key in ROLES.items()}
        self._ids = {role: index for role, index in ids.items() if 0 <= index < len(self._tokens)}
        self.roles = {role: self._tokens[index] for role, index in self._ids.items()}

    def eos_ids(self) -> list[int]:
        endings = ENDINGS & self._added.keys()
        if "<|return|>" in endings:  # in gpt-oss's format, this one only ends a part of a turn
            endings.discard("<|end|>")
        stated = [self._ids.get("eos"), *(self._value(f"{role}_token_id", None) for role in ("eot", "eom"))]
        found = sorted(self._added[token] for token in endings)
        return [index for index in dict.fromkeys(stated + found) if index is not None]

    def definition(self) -> str:
        """As tokenizer.json. The library writes all but the large model, which would take it a second."""
        builders: dict[str, Callable[[Tokenizer], Json]] = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._sentencepiece,
            "bert": self._wordpiece,
            "t5": self._unigram,
        }
        if self._kind not in builders:
            raise self._unsupported(f"has the tokenizer {self._kind!r}, which is not supported")
        steps = Tokenizer(models.BPE())
        model = builders[self._kind](steps)
        return json.dumps(json.loads(steps.to_str()) | {"model": model, "added_tokens": self._added_tokens()})

    def _added_tokens(self) -> list[Json]:
        # Phi-3's own tokenizer drops the white space after its markers.
        strips = self._kind == "llama" and self._header.architecture == "phi3"
        return [
            {
                "id": index,
                "content": token,
                "special": self._types[index] != TokenType.USER_DEFINED,
                "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "normalized", "single_word"), False),
            }
            for token, index in self._added.items()
        ]

    def _byte_level(self, tokenizer: Tokenizer) -> Json:
        name = self._value("pre", "default")
        if name == "default" and not (name := BY_ARCHITECTURE.get(self._header.architecture)):
            raise self._unsupported("is too old to name its pre-tokenizer")
        if name not in SPLITTINGS:
            raise self._unsupported(f"has the pre-tokenizer {name!r}, which is not supported")
        splitting = SPLITTINGS[name]
        if self._value("normalizer.nfc", False):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = self._frame(bos=splitting.bos, eos=name == "roberta-bpe")
        merges = {"merges": self._value("merges"), "ignore_merges": splitting.whole_words}
        return {"type": "BPE", "vocab": self._vocab()} | merges

    def _sentencepiece(self, tokenizer: Tokenizer) -> Json:
        prefixed = self._value("add_space_prefix", self._kind == "llama")
        if prefixed and self._value("metaspace.prepend_scheme", None) == "first":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            prefix = [normalizers.Prepend(SPACE)] * prefixed
            tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
        tokenizer.post_processor = self._frame(bos=True)
        vocab = self._vocab()
        merges = self._value("merges") if self._kind == "gemma4" else self._merges_by_score(vocab)
        unknown = {"unk_token": self.roles.get("unk"), "fuse_unk": True, "byte_fallback": True}
        return {"type": "BPE", "vocab": vocab, "merges": merges} | unknown

    def _wordpiece(self, tokenizer: Tokenizer) -> Json:
        """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
        vocab = {
            token if token in self._added else token[1:] if token[:1] == SPACE else "##" + token: index
            for token, index in self._vocab().items()
        }
        # Older files do not say, but an uncased vocabulary has no capitals.
        lowercase = self._value("normalizer.lowercase", "A" not in vocab)
        accents = self._value("normalizer.strip_accents", None)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=accents)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(
            *((self.roles[role], self._ids[role]) for role in ("sep", "bos"))
        )
        usual = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        return {"type": "WordPiece", "vocab": vocab, "unk_token": self.roles["unk"]} | usual

    def _unigram(self, tokenizer: Tokenizer) -> Json:
        table = bytes(byte & 0xFF for byte in self._value("precompiled_charsmap", []))
        if table:
            tokenizer.normalizer = normalizers.Precompiled(table)
        scheme = "always" if self._value("add_space_prefix", False) else "never"
        words = [pre_tokenizers.WhitespaceSplit()] * self._value("remove_extra_whitespaces", False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*words, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
        tokenizer.post_processor = self._frame(eos=True)
        pieces = list(zip(self._tokens, self._value("scores"), strict=True))
        return {"type": "Unigram", "vocab": pieces, "unk_id": self._ids["unk"]}

    def _vocab(self) -> dict[str, int]:
        """Without the tokens that the converter made up for an embedding's spare rows."""
        return {token: index for index, token in enumerate(self._tokens) if token != f"[PAD{index}]"}

    def _merges_by_score(self, vocab: dict[str, int]) -> list[str]:
        """SentencePiece joins whichever two neighbours make the piece with the highest score."""
        scores = self._value("scores", None) or [0.0] * len(self._tokens)
        joinable = (TokenType.NORMAL, TokenType.USER_DEFINED)
        pieces = sorted(
            (piece for piece, index in vocab.items() if self._types[index] in joinable and " " not in piece),
            key=lambda piece: -scores[vocab[piece]],
        )
        return [
            f"{piece[:cut]} {piece[cut:]}"
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in vocab and piece[cut:] in vocab
        ]

    def _frame(self, bos: bool = False, eos: bool = False) -> processors.TemplateProcessing:
        """What goes around a text. The arguments hold if the file does not say."""
        first, last = (
            [role] * (self._value(f"add_{role}_token", default) and role in self._ids)
            for role, default in (("bos", bos), ("eos", eos))
        )
        specials = [
            {"id": role, "ids": [self._ids[role]], "tokens": [self.roles[role]]} for role in first + last
        ]
        single = [*first, "$A", *last]
        return processors.TemplateProcessing(single, [*single, *last, "$B", *last], specials)

    def _value(self, key: str, *default: object) -> Any:
        return self._header.value(f"tokenizer.ggml.{key}", *default)

    def _unsupported(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._header.path} {problem}; name the original model with --tokenizer.")
