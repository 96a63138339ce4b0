"""The tokenizer that a GGUF file describes."""

from collections.abc import Callable
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tailrace.models.errors import CheckpointError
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

    def tokenizer(self) -> Tokenizer:
        builders: dict[str, Callable[[], Tokenizer]] = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._sentencepiece,
            "bert": self._wordpiece,
            "t5": self._unigram,
        }
        if self._kind not in builders:
            raise self._unsupported(f"has the tokenizer {self._kind!r}, which is not supported")
        tokenizer = builders[self._kind]()
        # Phi-3's own tokenizer drops the white space after its markers.
        strips = self._kind == "llama" and self._header.architecture == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=self._types[index] != TokenType.USER_DEFINED,
                    normalized=False,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, index in self._added.items()
            ]
        )
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        name = self._value("pre", "default")
        if name == "default" and not (name := BY_ARCHITECTURE.get(self._header.architecture)):
            raise self._unsupported("is too old to name its pre-tokenizer")
        if name not in SPLITTINGS:
            raise self._unsupported(f"has the pre-tokenizer {name!r}, which is not supported")
        splitting = SPLITTINGS[name]
        tokenizer = Tokenizer(models.BPE(self._vocab(), self._merges(), ignore_merges=splitting.whole_words))
        if self._value("normalizer.nfc", False):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = self._frame(bos=splitting.bos, eos=name == "roberta-bpe")
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        vocab = self._vocab()
        merges = self._merges() if self._kind == "gemma4" else self._merges_by_score(vocab)
        unknown = self.roles.get("unk")
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        prefixed = self._value("add_space_prefix", self._kind == "llama")
        if prefixed and self._value("metaspace.prepend_scheme", None) == "first":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            prefix = [normalizers.Prepend(SPACE)] * prefixed
            tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
        tokenizer.post_processor = self._frame(bos=True)
        return tokenizer

    def _wordpiece(self) -> Tokenizer:
        """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
        vocab = {
            token if token in self._added else token[1:] if token[:1] == SPACE else "##" + token: index
            for token, index in self._vocab().items()
        }
        tokenizer = Tokenizer(models.WordPiece(vocab, unk_token=self.roles["unk"]))
        # Older files do not say, but an uncased vocabulary has no capitals.
        lowercase = self._value("normalizer.lowercase", "A" not in vocab)
        accents = self._value("normalizer.strip_accents", None)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=accents)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(
            *((self.roles[role], self._ids[role]) for role in ("sep", "bos"))
        )
        return tokenizer

    def _unigram(self) -> Tokenizer:
        pieces = list(zip(self._tokens, self._value("scores"), strict=True))
        tokenizer = Tokenizer(models.Unigram(pieces, self._ids["unk"]))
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
        return tokenizer

    def _vocab(self) -> dict[str, int]:
        """Without the tokens that the converter made up for an embedding's spare rows."""
        return {token: index for index, token in enumerate(self._tokens) if token != f"[PAD{index}]"}

    def _merges(self) -> list[tuple[str, str]]:
        cuts = ((merge, merge.index(" ", 1)) for merge in self._value("merges"))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the highest score."""
        scores = self._value("scores", None) or [0.0] * len(self._tokens)
        joinable = (TokenType.NORMAL, TokenType.USER_DEFINED)
        pieces = sorted(
            (piece for piece, index in vocab.items() if self._types[index] in joinable),
            key=lambda piece: -scores[vocab[piece]],
        )
        return [
            (piece[:cut], piece[cut:])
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
