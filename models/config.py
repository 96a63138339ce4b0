"""Reads config.json. transformers supplies the defaults, and translates old spellings to new ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig

from tailrace.models.errors import CheckpointError
from tailrace.models.families import FAMILIES, MULTIMODAL, Family
from tailrace.models.formats.quantized import refuse_unsupported

# LlamaConfig imports torch.distributed and sympy, a large part of start-up. Granite's has the same defaults.
PARSED_AS = {"llama": "granite"}
ROPE_KEYS = ("rope_scaling", "rope_parameters")


class Config(NamedTuple):
    family: type[Family]
    text: Any  # transformers' config of the language model
    multimodal: bool
    quantization: dict[str, Any]  # which the family never sees


def read_config(stated: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    outer = text = stated
    model_type = overrides.get("model_type", outer.get("model_type"))
    if multimodal := model_type in MULTIMODAL:
        shared = {key: outer[key] for key in ("dtype", "torch_dtype", "quantization_config") if key in outer}
        text = {"model_type": MULTIMODAL[model_type]} | shared | (outer.get("text_config") or {})
        # Tying is a safe default: a stored head that differs from the embedding is used anyway.
        text["tie_word_embeddings"] = outer.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
        model_type = text["model_type"]
    own = {key: value for key, value in overrides.items() if key != "text_config"}
    text = _override(text, own | (overrides.get("text_config") or {}))
    if model_type == "mistral" and "layer_types" in text:
        model_type = "ministral"
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"The model type {model_type!r} is not supported (only {', '.join(sorted(FAMILIES))})."
        )
    if quantization := text.get("quantization_config") or {}:
        refuse_unsupported(quantization)
    values = {key: value for key, value in text.items() if key not in ("model_type", "quantization_config")}
    parsed = AutoConfig.for_model(PARSED_AS.get(model_type, model_type), **values)
    return Config(FAMILIES[model_type], parsed, multimodal, quantization)


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has two spellings, and the user's wins in either. A new scaling keeps the model's own base."""
    result = config | overrides
    if not overrides.keys() & {"rope_theta", *ROPE_KEYS}:
        return result
    old = config.get("rope_scaling") or config.get("rope_parameters") or {}
    new = next((overrides[key] or {} for key in ROPE_KEYS if key in overrides), old)
    theta = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    result.pop("rope_scaling", None)
    if "full_attention" in old and "full_attention" not in new:  # only these layers see far
        return result | {
            "rope_parameters": old | {"full_attention": _unscaled(old["full_attention"]) | new | theta}
        }
    return result | {"rope_parameters": _unscaled(old) | new | theta or None}


def _unscaled(rope: dict[str, Any]) -> dict[str, Any]:
    return {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
