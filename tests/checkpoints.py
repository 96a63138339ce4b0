"""Tiny random checkpoints of every family, made and scored by transformers."""

import copy
from functools import cache
from pathlib import Path

import torch
import transformers

VOCAB_SIZE = 211
WINDOW = 40  # more than a page, and not a multiple of one
ROPE_THRESHOLD = 48

COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SHAPE = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
DENSE = SHAPE | {"intermediate_size": 88, "num_key_value_heads": 2}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA4 = DENSE | MIXED | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
HYBRID = DENSE | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}

# Each is a config; its model_type is the key, unless it gives one.
FAMILIES = {
    "llama": DENSE,
    "llama3": DENSE
    | {
        "model_type": "llama",
        "head_dim": 24,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": DENSE | {"sliding_window": WINDOW},
    "ministral3": DENSE
    | {
        "head_dim": 24,
        "rope_parameters": STRETCHED
        | {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "qwen2": DENSE | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": DENSE | {"head_dim": 24, "rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    "smollm3": DENSE | {"no_rope_layer_interval": 2},
    "phi": DENSE | {"hidden_size": 80, "partial_rotary_factor": 0.4},
    "phi3": DENSE
    | {
        "hidden_size": 64,
        "original_max_position_embeddings": ROPE_THRESHOLD,
        "partial_rotary_factor": 0.75,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
        },
    },
    "olmo2": DENSE,
    "olmo3": DENSE | MIXED | {"rope_scaling": STRETCHED | {"rope_type": "yarn"}},
    "granite": DENSE
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "gpt_neox": SHAPE | {"hidden_size": 96, "intermediate_size": 88},
    "gemma": DENSE | {"head_dim": 24, "hidden_act": "gelu"},
    "gemma2": DENSE
    | MIXED
    | {
        "head_dim": 24,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3": DENSE
    | MIXED
    | {
        "model_type": "gemma3_text",
        "head_dim": 24,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_moe": GEMMA4
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 44,
    },
    "gemma4_unified": GEMMA4 | {"model_type": "gemma4_unified_text"},
    "mixtral": DENSE | {"num_local_experts": 5},
    "granitemoe": DENSE | {"num_local_experts": 5, "residual_multiplier": 0.4, "attention_multiplier": 0.1},
    "qwen2_moe": DENSE | EXPERTS | {"mlp_only_layers": [0], "shared_expert_intermediate_size": 36},
    "qwen3_moe": DENSE | EXPERTS | {"mlp_only_layers": [0]},
    "gpt_oss": DENSE
    | MIXED
    | {
        "hidden_size": 96,
        "intermediate_size": 64,
        "head_dim": 16,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False},
    },
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 36},
    "qwen3_5": HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": HYBRID
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 36},
    "gpt2": SHAPE,
    "openai-gpt": SHAPE,
    "opt": SHAPE | {"ffn_dim": 88},
    "opt_post_norm": SHAPE
    | {"model_type": "opt", "ffn_dim": 88, "do_layer_norm_before": False, "word_embed_proj_dim": 40},
    "xglm": SHAPE | {"ffn_dim": 88},
}
BERT = SHAPE | {"intermediate_size": 88}
ENCODERS = {
    "bert": BERT,
    "distilbert": SHAPE | {"hidden_dim": 88},
    "roberta": BERT | {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": BERT | {"pad_token_id": 1, "type_vocab_size": 1},
    "mpnet": BERT | {"pad_token_id": 1},
    "modernbert": BERT | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}
T5 = {"d_model": 72, "d_kv": 12, "d_ff": 88, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
ENCODER_DECODERS = {
    "t5": T5 | {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 30},
    "flan_t5": T5
    | {
        "model_type": "t5",
        "num_decoder_layers": 3,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    "bart": {
        "d_model": 72,
        "encoder_layers": 2,
        "decoder_layers": 3,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 88,
        "decoder_ffn_dim": 56,
        "max_position_embeddings": 512,
        "scale_embedding": True,
    },
}


def tiny_config(family, **overrides):
    values = copy.deepcopy(
        {"model_type": family} | COMMON | (FAMILIES | ENCODERS | ENCODER_DECODERS)[family] | overrides
    )
    return transformers.AutoConfig.for_model(**values)


def randomize(model):
    """transformers starts norms at 1, biases at 0 and matrices near 0, where most mistakes would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("gate_up_proj_bias"):
            tensor.copy_(noise * 4)  # so that gpt-oss's clamp matters
        elif tensor.ndim > 1:
            tensor.copy_(noise * (0.5 if "conv1d" in name else 0.12))
        elif name.endswith("A_log"):
            tensor.copy_(noise - 3)  # slow decay, so that old state matters
        else:
            tensor.copy_(noise * 0.2 + bool(tensor.any()))
    return model.eval()


def tiny_model(family, **overrides):
    return randomize(transformers.AutoModelForCausalLM.from_config(tiny_config(family, **overrides)))


def tiny_checkpoint(family, folder, dtype=torch.float32, **overrides) -> Path:
    """Saves config and weights, without a tokenizer. `overrides` change the config."""
    tiny_model(family, **overrides).to(dtype).save_pretrained(folder)
    return Path(folder)


@cache
def reference_model(folder):
    # Only eager attention applies soft caps.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def model_logprobs(model, tokens):
    return model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1)


def reference_logprobs(folder, tokens) -> torch.Tensor:
    """[len(tokens), vocabulary] in float32: row i is the distribution of the token after tokens[i]."""
    return model_logprobs(reference_model(str(folder)), tokens)
