"""Tiny tokenizers of both common kinds, saved as a checkpoint saves them."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from tailrace.server.text.tokenizer import Tokenizer

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TOOL_CONTROLS = [
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "[THINK]",
    "[/THINK]",
    "<|tool_call>",
    "<tool_call|>",
    "<|channel>",
    "<channel|>",
    '<|"|>',
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|constrain|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
]
PLAIN_ADDED = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
]  # as Qwen has them: added, but not special
WORDS = [" red", " fox", " the", "?\n", "Hello", '{"', '": ', '"}', "ello", "><", "\n\n"]
SCRATCH = TemporaryDirectory()


def merges_for(words):
    return list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))


def byte_level():
    """GPT-2's kind."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = merges_for(splitter.pre_tokenize_str(word)[0][0] for word in WORDS)
    tokens = [*CONTROLS, *sorted(splitter.alphabet()), *dict.fromkeys(map("".join, merges))]
    backend = Backend(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    return backend


def sentencepiece():
    """Llama 2's kind: a space before the text, bytes for unknown characters, and a BOS."""
    merges = merges_for(["▁red", "▁fox", "▁Hello"])
    letters = "▁Habcdefghijklmnopqrstuvwxyz"
    tokens = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    backend = Backend(
        models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


def save_tokenizer(folder, kind=byte_level, template=None, plain_added=PLAIN_ADDED, special=TOOL_CONTROLS):
    backend = kind()
    backend.add_special_tokens([*CONTROLS, *special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain_added])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@cache
def tokenizer_with(special, plain_added, kind=byte_level):
    folder = Path(mkdtemp(dir=SCRATCH.name))
    return Tokenizer(save_tokenizer(folder, kind, plain_added=plain_added, special=special), folder)


def tiny_tokenizer(kind=byte_level):
    return tokenizer_with(tuple(TOOL_CONTROLS), tuple(PLAIN_ADDED), kind)
