"""Which of a checkpoint's files matter."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailrace.models.errors import CheckpointError, brief

GGUF_MAGIC = b"GGUF"
# In order of preference. Only exact names count: other .bin and .safetensors files often lie beside them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {brief(error)}.") from error
    if not isinstance(content, kind):
        raise CheckpointError(f"{path} does not hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def is_gguf(path: Path) -> bool:
    """By its content too, since Ollama's files have digests for names."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def refuse_adapter(folder: Path, available: Collection[str], model: str) -> None:
    if ADAPTER_CONFIG in available and not any(name in available for name in WEIGHT_FILES):
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"{model} is a LoRA adapter, not a model; serve {base} with --lora-modules NAME={model}."
        )


def weight_files(folder: Path, available: Collection[str], model: str) -> list[str]:
    """Those of the `available` names that hold the weights. An index must already be in `folder`."""
    entry = next((name for name in WEIGHT_FILES if name in available), None)
    if entry is None:
        raise CheckpointError(f"{model} has no model.safetensors or pytorch_model.bin, whole or in shards.")
    if not entry.endswith(".json"):
        return [entry]
    weight_map = read_json(folder / entry).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{entry} of {model} has no weight_map.")
    shards = sorted({str(name) for name in weight_map.values()})
    for name in shards:
        if name not in available:
            raise CheckpointError(f"{model} lacks the file {name}, which {entry} lists.")
    return shards
