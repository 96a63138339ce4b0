"""From GGUF's names for tensors to transformers'."""

from tailrace.models.families.base import Family, Names
from tailrace.models.families.encoders import Bert

# Of modules, whose weight and bias keep those endings, or else of single tensors.
COMMON = {
    "position_embd": "wpe",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA4 = GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
PARTICULAR = {
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma4": GEMMA4,
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
        "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
    },
    "qwen3next": DELTA_NET,
    "qwen35": DELTA_NET,
    "qwen35moe": DELTA_NET,
}


def original_name(name: str, layer: int | None, architecture: str, family: type[Family]) -> str:
    """`name` is without its layer. One that is unknown is kept, to be refused as left over."""
    table = _by_family(family.names) | COMMON | PARTICULAR.get(architecture, {})
    if issubclass(family, Bert):
        table |= _by_encoder(family)
    module, _, ending = name.rpartition(".")
    found = table.get(name) or f"{table.get(module, module)}.{ending}"
    return found if layer is None else f"{family.names.layer}.{layer}.{found}"


def _by_family(names: Names) -> dict[str, str]:
    qkv = ("attn_qkv",) if len(names.qkv) == 1 else ("attn_q", "attn_k", "attn_v")
    up = ("ffn_up",) if len(names.up) == 1 else ("ffn_gate", "ffn_up")
    return dict(zip(qkv + up, names.qkv + names.up, strict=True)) | {
        "token_embd": names.embedding,
        "output_norm": names.final_norm,
        "output": names.head,
        "attn_norm": names.mixer_norm,
        "attn_output": names.attention_output,
        "ffn_norm": names.mlp_norm,
        "ffn_down": names.down,
    }


def _by_encoder(family: type[Bert]) -> dict[str, str]:
    return {
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "attn_output_norm": family.names.mixer_norm,
        "layer_output_norm": family.names.mlp_norm,
        "cls": family.pooler,
        "cls.output": family.labels,
    }
