"""The small files that a GGUF file stands for, for code that reads a model's folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import PoolingType

from tailrace.models.errors import CheckpointError, brief
from tailrace.models.formats.gguf.config import Json, gguf_config
from tailrace.models.formats.gguf.header import Header
from tailrace.models.formats.gguf.vocabulary import Vocabulary

SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
POOLING = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
TEMPLATE = "tokenizer.chat_template"


@contextmanager
def as_folder(model: str | Path, tokenizer: bool = True) -> Iterator[Path]:
    """A model's folder. For a GGUF file, a temporary one with all but the weights. Imports no torch."""
    path = Path(model)
    with settings_folder(Header(path), tokenizer) if path.is_file() else nullcontext(path) as folder:
        yield folder


@contextmanager
def settings_folder(header: Header, tokenizer: bool) -> Iterator[Path]:
    with TemporaryDirectory(prefix="tailrace-") as folder:
        for name, content in _files(header, tokenizer).items():
            (Path(folder) / name).parent.mkdir(exist_ok=True)
            (Path(folder) / name).write_text(content, encoding="utf-8")
        yield Path(folder)


def _files(header: Header, tokenizer: bool) -> dict[str, str]:
    try:
        config, vocabulary = gguf_config(header), Vocabulary(header)
        settings = _pooling(header) | {
            "config.json": config,
            "generation_config.json": _sampling(header) | {"eos_token_id": vocabulary.eos_ids()},
            "tokenizer_config.json": _tokenizer_config(header, vocabulary),
        }
        built = {"tokenizer.json": vocabulary.definition()} if tokenizer else {}
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{header.path} has an invalid value: {brief(error)}.") from error
    return built | {name: json.dumps(content) for name, content in settings.items()}


def _pooling(header: Header) -> Json:
    """As sentence-transformers saves it. llama.cpp's server normalizes every embedding."""
    if not (mode := POOLING.get(header.value(".pooling_type", PoolingType.NONE))):
        return {}
    modules = [{"type": kind, "path": kind} for kind in ("Pooling", "Normalize")]
    return {"modules.json": modules, "Pooling/config.json": {"pooling_mode": mode}}


def _sampling(header: Header) -> Json:
    stated = {name: header.value(f"general.sampling.{key}", None) for name, key in SAMPLING_KEYS.items()}
    return {name: round(value, 6) for name, value in stated.items() if value is not None}  # stored as float32


def _tokenizer_config(header: Header, vocabulary: Vocabulary) -> Json:
    config: Json = {f"{role}_token": token for role, token in vocabulary.roles.items()}
    templates = {
        key[len(TEMPLATE) + 1 :] or "default": source
        for key, source in header.metadata.items()
        if key == TEMPLATE or key.startswith(TEMPLATE + ".")
    }
    if "default" in templates:
        named = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = named if len(named) > 1 else templates["default"]
    if header.value("tokenizer.ggml.model", None) == "bert":
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return config | {"tokenizer_class": "TokenizersBackend", "complete": True}
