"""How each byte-level tokenizer cuts text into words. A GGUF file gives only a name for that."""

from typing import NamedTuple

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CASED = "[[\\p{Lu}\\p{Ll}\\p{Lt}]&&[^\u0560-\u0588\u10c7-\u10ff\U0001d400-\U0001d7cb]]"
MARKS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(number: str, letter: str = r"\p{L}") -> str:
    return rf"{CONTRACTION}|{LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before left
    whole_words: bool = False  # a word that is a token is taken as it is, without merging
    bos: bool = False  # if the file does not say


_NAMES = {
    "gpt-2 phi-2 roberta-bpe modern-bert jina-v2-code jina-v2-de jina-v2-es gigachat mellum trillion "
    "olmo mpt granite-docling a.x-4.0": Splitting((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((DIGIT, GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting((_words(THREE_DIGITS),), True, bos=True),
    "smaug-bpe": Splitting((_words(THREE_DIGITS),), True),
    "dbrx": Splitting((_words(THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": Splitting((_words(DIGIT),)),
    "qwen35": Splitting((_words(DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_cased_words(DIGIT),), True, bos=True),
    "tekken-num3": Splitting((_cased_words(THOUSANDS),), True, bos=True),
    "gpt-4o llama4 kanana2": Splitting((_cased_words(THREE_DIGITS, CONTRACTION + "?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    "deepseek-llm": Splitting((r"[\r\n]", rf"\s?{CASED}+", rf"\s?{MARKS}+", r"\s+\z", CJK, r"\p{N}+")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
# Files from before April 2024 give no name. These architectures had only one tokenizer then.
BY_ARCHITECTURE = {"gpt2": "gpt-2", "phi2": "phi-2", "gptneox": "olmo", "qwen2": "qwen2"}
