"""The config.json that a GGUF file's metadata stands for. What the file leaves out is as in llama.cpp."""

import math
from collections.abc import Callable
from typing import Any

from gguf import dequantize

from tailrace.models.errors import CheckpointError
from tailrace.models.formats.gguf.header import Header

Json = dict[str, Any]

YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
    "truncate": "yarn_truncate",
}


def gguf_config(header: Header) -> Json:
    refuse_unsupported(header)
    model_type, particulars = ARCHITECTURES[header.architecture]
    config = {"model_type": model_type} | _common(header)
    return config | particulars(header, config)


def refuse_unsupported(header: Header) -> None:
    kind = header.value("general.type", "model")
    if kind == "mmproj" or header.architecture == "clip":
        raise CheckpointError(f"{header.path} is a vision projector; serve the language model's GGUF file.")
    if kind == "adapter":
        raise CheckpointError(f"{header.path} is a LoRA adapter, not a model; merge it into its base model.")
    if kind != "model":
        raise CheckpointError(f"{header.path} is not a model, but of the type {kind!r}.")
    refuse_architecture(header.architecture)
    # Weights of this kind need their inputs turned, and nothing else in the file shows it.
    if turned := next((key for key in header.metadata if "hadamard" in key), None):
        raise CheckpointError(f"{header.path} sets {turned}, which is not supported.")


def refuse_architecture(name: str) -> None:
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"The GGUF architecture {name!r} is not supported (only {', '.join(sorted(ARCHITECTURES))})."
        )


def _common(header: Header) -> Json:
    hidden, heads = header.value(".embedding_length"), header.value(".attention.head_count")
    head_size = header.value(".attention.key_length", None) or hidden // heads
    down = header.tensors.get("blk.0.ffn_down.weight")  # some architectures state no true size for it
    eps = header.value(".attention.layer_norm_rms_epsilon", None) or header.value(
        ".attention.layer_norm_epsilon"
    )
    return {
        "vocab_size": header.tensor("token_embd.weight").shape[0],
        "hidden_size": hidden,
        "intermediate_size": down.shape[-1] if down else header.value(".feed_forward_length", hidden),
        "num_hidden_layers": header.value(".block_count") - header.value(".nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": header.value(".attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": header.value(".context_length"),
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), eps),
        "rope_parameters": _rope(header, head_size),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "is_causal": header.value(".attention.causal", True),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _numbers(header: Header, name: str) -> list[float]:
    tensor = header.tensor(name)
    return dequantize(tensor.map(), tensor.type).tolist()


def _rope(header: Header, head_size: int) -> Json:
    rope = {"rope_type": "default", "rope_theta": header.value(".rope.freq_base", 10_000.0)}
    if (rotated := header.value(".rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = math.nextafter(rotated / head_size, 1)  # its product is rounded down
    context = header.value(".context_length")
    original = {
        "original_max_position_embeddings": header.value(".rope.scaling.original_context_length", context)
    }
    factor = header.value(".rope.scaling.factor", None) or header.value(".rope.scale_linear", None)
    kind = header.value(".rope.scaling.type", "linear")

    if "rope_factors_long.weight" in header.tensors:
        factors = {
            f"{size}_factor": _numbers(header, f"rope_factors_{size}.weight") for size in ("short", "long")
        }
        magnitude = header.value(".rope.scaling.attn_factor", 1.0)
        return (
            rope
            | original
            | factors
            | {"rope_type": "longrope", "factor": 1.0, "attention_factor": magnitude}
        )
    if "rope_freqs.weight" in header.tensors:
        # A divisor for each frequency, which is LongRoPE with no longer context to switch to.
        factors = dict.fromkeys(("short_factor", "long_factor"), _numbers(header, "rope_freqs.weight"))
        return (
            rope
            | factors
            | {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": context}
        )
    if not factor or kind == "none":
        return rope
    if kind != "yarn":
        return rope | {"rope_type": kind, "factor": factor}
    stated = {name: header.value(f".rope.scaling.{key}", None) for name, key in YARN_KEYS.items()}
    yarn = {name: value for name, value in stated.items() if value is not None}
    if "mscale_all_dim" in yarn:
        yarn["mscale"] = 1.0
    return rope | original | yarn | {"rope_type": "yarn", "factor": factor}


def _layer_types(marks: list[bool] | int, config: Json, kind: str) -> list[str]:
    """`marks` says which layers are of that kind, or that one in so many is not."""
    layers = range(config["num_hidden_layers"])
    marked = marks if isinstance(marks, list) else [(layer + 1) % marks != 0 for layer in layers]
    return [kind if marked[layer] else "full_attention" for layer in layers]


def _windows(header: Header, config: Json, period: int, window: int = 0) -> Json:
    window = header.value(".attention.sliding_window", window)
    marks = header.value(".attention.sliding_window_pattern", period) if window else 1
    return {"sliding_window": window or None, "layer_types": _layer_types(marks, config, "sliding_attention")}


def _local_rope(header: Header, far: Json, base: float) -> Json:
    """Windowed layers are never scaled, and may have a base of their own."""
    near = {"rope_type": "default", "rope_theta": header.value(".rope.freq_base_swa", base)}
    return {"rope_parameters": {"full_attention": far, "sliding_attention": near}}


def _experts(header: Header, config: Json) -> Json:
    return {
        "num_experts": header.value(".expert_count"),
        "num_experts_per_tok": header.value(".expert_used_count"),
        "moe_intermediate_size": header.tensor("blk.0.ffn_down_exps.weight").shape[-1],
    }


def _plain(header: Header, config: Json) -> Json:
    return {}


def _llama(header: Header, config: Json) -> Json:
    if not header.value(".expert_count", 0):
        return {}
    return _experts(header, config) | {"model_type": "mixtral"}


def _mistral3(header: Header, config: Json) -> Json:
    if not (beta := header.value(".attention.temperature_scale", 0)):
        return {"sliding_window": None}
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _smollm3(header: Header, config: Json) -> Json:
    rotates = header.value(".attention.rope_pattern", None)
    return {"no_rope_layers": rotates and [int(flag) for flag in rotates]}


def _phi3(header: Header, config: Json) -> Json:
    original = header.value(".rope.scaling.original_context_length", config["max_position_embeddings"])
    window = header.value(".attention.sliding_window", 0)
    return {"original_max_position_embeddings": original, "sliding_window": window or None}


def _olmo(header: Header, config: Json) -> Json:
    if not header.value(".attention.sliding_window", 0):
        return {}
    rope = config["rope_parameters"]
    return (
        _windows(header, config, 4) | _local_rope(header, rope, rope["rope_theta"]) | {"model_type": "olmo3"}
    )


def _granite(header: Header, config: Json) -> Json:
    return {
        "attention_multiplier": header.value(".attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": header.value(".embedding_scale", 1.0),
        "residual_multiplier": header.value(".residual_scale", 1.0),
        "logits_scaling": header.value(".logit_scale"),
    }


def _granite_moe(header: Header, config: Json) -> Json:
    experts = _experts(header, config)
    sizes = {
        "intermediate_size": experts["moe_intermediate_size"],
        "num_local_experts": experts["num_experts"],
    }
    return _granite(header, config) | experts | sizes


def _gpt_neox(header: Header, config: Json) -> Json:
    return {
        "use_parallel_residual": header.value(".use_parallel_residual"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }


def _gpt2(header: Header, config: Json) -> Json:
    return {"n_inner": config["intermediate_size"], "rope_parameters": None}


def _gemma_scale(config: Json, layers_of_27b: int) -> Json:
    """The file does not state it, and the 27B models alone depart from the head size."""
    wide = config["num_hidden_layers"] == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"] if wide else config["head_dim"]
    return {"query_pre_attn_scalar": size}


def _final_cap(header: Header) -> Json:
    return {"final_logit_softcapping": header.value(".final_logit_softcapping", 0) or None}


def _gemma2(header: Header, config: Json) -> Json:
    cap = {"attn_logit_softcapping": header.value(".attn_logit_softcapping")}
    return _windows(header, config, 2, 4096) | _gemma_scale(config, 46) | _final_cap(header) | cap


def _gemma3(header: Header, config: Json) -> Json:
    rope = _local_rope(header, config["rope_parameters"], 10_000.0)
    return _windows(header, config, 6) | _gemma_scale(config, 62) | _final_cap(header) | rope


def _gemma4(header: Header, config: Json) -> Json:
    windows = _windows(header, config, 6)
    full, windowed = (windows["layer_types"].index(kind) for kind in ("full_attention", "sliding_attention"))
    kv_heads = config["num_key_value_heads"]
    divisors = config["rope_parameters"]["short_factor"]  # 1, or so large that the pair never turns
    far = {
        "rope_type": "proportional",
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": math.nextafter(divisors.count(1) / len(divisors), 1),
    }
    own = {
        "head_dim": header.value(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[windowed] if isinstance(kv_heads, list) else kv_heads,
        "num_global_key_value_heads": kv_heads[full] if isinstance(kv_heads, list) else kv_heads,
        "attention_k_eq_v": not {f"blk.{full}.attn_{x}.weight" for x in ("v", "qkv")} & header.tensors.keys(),
        "num_kv_shared_layers": header.value(".attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(header.value(".feed_forward_length"), list),
        "hidden_size_per_layer_input": header.value(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if header.value(".expert_count", 0):
        experts = _experts(header, config)
        own |= experts | {"enable_moe_block": True, "top_k_experts": experts["num_experts_per_tok"]}
    return windows | own | _final_cap(header) | _local_rope(header, far, 10_000.0)


def _qwen2_moe(header: Header, config: Json) -> Json:
    return _experts(header, config) | _shared_expert(header) | {"norm_topk_prob": False}


def _qwen3_moe(header: Header, config: Json) -> Json:
    return _experts(header, config) | {"norm_topk_prob": True}


def _gpt_oss(header: Header, config: Json) -> Json:
    rope = {"rope_parameters": {"truncate": False} | config["rope_parameters"]}
    return _experts(header, config) | _windows(header, config, 2) | rope


def _qwen35(header: Header, config: Json) -> Json:
    marks = header.value(".attention.recurrent_layers", None) or header.value(".full_attention_interval", 4)
    value_heads = header.value(".ssm.time_step_rank")
    return {
        "layer_types": _layer_types(marks, config, "linear_attention"),
        "linear_conv_kernel_dim": header.value(".ssm.conv_kernel"),
        "linear_num_key_heads": header.value(".ssm.group_count"),
        "linear_key_head_dim": header.value(".ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": header.value(".ssm.inner_size") // value_heads,
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }


def _shared_expert(header: Header) -> Json:
    return {"shared_expert_intermediate_size": header.tensor("blk.0.ffn_down_shexp.weight").shape[-1]}


def _qwen35_moe(header: Header, config: Json) -> Json:
    return _qwen35(header, config) | _experts(header, config) | _shared_expert(header)


def _bert(header: Header, config: Json) -> Json:
    """RoBERTa's files are BERT's, since the converter drops the positions that it skips."""
    own: Json = {"is_causal": None, "rope_parameters": None, "attention_bias": True, "mlp_bias": True}
    if types := header.tensors.get("token_types.weight"):
        own["type_vocab_size"] = types.size // config["hidden_size"]
    else:
        own |= {"model_type": "distilbert", "hidden_dim": config["intermediate_size"]}
    if head := header.tensors.get("cls.output.weight") or header.tensors.get("cls.weight"):
        count = head.size // config["hidden_size"]
        labels = header.value(".classifier.output_labels", [f"LABEL_{index}" for index in range(count)])
        own |= {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    return own


# GGUF's name: the model type, and what the config needs beyond the common keys.
ARCHITECTURES: dict[str, tuple[str, Callable[[Header, Json], Json]]] = {
    "llama": ("llama", _llama),
    "mistral3": ("mistral", _mistral3),
    "qwen2": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen3vl": ("qwen3_vl_text", _plain),
    "smollm3": ("smollm3", _smollm3),
    "phi2": ("phi", _plain),
    "phi3": ("phi3", _phi3),
    "olmo2": ("olmo2", _olmo),
    "granite": ("granite", _granite),
    "gptneox": ("gpt_neox", _gpt_neox),
    "gemma": ("gemma", _plain),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "granitemoe": ("granitemoe", _granite_moe),
    "qwen2moe": ("qwen2_moe", _qwen2_moe),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35_moe),
    "qwen3next": ("qwen3_next", _qwen35_moe),
    "gpt2": ("gpt2", _gpt2),
    "bert": ("bert", _bert),
}
