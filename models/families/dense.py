"""Dense families with rotary positions."""

from dataclasses import replace
from functools import cached_property

import torch

from tailrace.models.families.base import Family, Names, scaled, with_bias
from tailrace.models.rotary import Rotary
from tailrace.models.spec import AttentionSpec, Block, LayerSpec, Parallel, StackSpec, WideNorm
from tailrace.models.weights import MatrixSpec, Projection, Weight

WINDOWED = ("full_attention", "sliding_attention")


class Mistral(Family):
    layer_types = WINDOWED


class Ministral3(Mistral):
    """Queries grow with the logarithm of their position, in steps of the original context."""

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), query_scales=self.query_scales)

    @cached_property
    def query_scales(self) -> Projection | None:
        rope = self.config.rope_parameters
        if not (beta := rope.get("llama_4_scaling_beta")):
            return None
        steps = torch.arange(self.max_positions())[:, None] // rope["original_max_position_embeddings"]
        table = Weight(None, tuple(steps.shape)).then(lambda ones: ones + beta * steps.log1p())
        return Projection((MatrixSpec((table,)),), narrowest="float")


class Qwen2(Family):
    layer_types = WINDOWED

    def biased(self, name: str) -> bool:
        return name in self.names.qkv


class Qwen3(Family):
    layer_types = WINDOWED

    def attention(self, index: int) -> AttentionSpec:
        return self.head_norms(index, super().attention(index))


class SmolLM3(Family):
    layer_types = WINDOWED

    def rotary(self, index: int, head_size: int) -> Rotary | None:
        # Despite its name, the list has a 1 for the layers that do rotate.
        return super().rotary(index, head_size) if self.config.no_rope_layers[index] else None


class Phi3(Family):
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    layer_types = WINDOWED


class Granite(Family):
    def stack(self) -> StackSpec:
        return replace(
            scaled(super().stack(), self.config.logits_scaling if self.task == "generate" else 1.0),
            embedding_scale=self.config.embedding_multiplier,
            update_scale=self.config.residual_multiplier,
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), scale=self.config.attention_multiplier)


class Olmo2(Family):
    def layer(self, index: int) -> LayerSpec:
        attention = Block(
            self.attention(index), norm_after=self.norm(self.at(index, "post_attention_layernorm"))
        )
        mlp = Block(
            self.feed_forward(index), norm_after=self.norm(self.at(index, "post_feedforward_layernorm"))
        )
        return LayerSpec((attention, mlp))

    def attention(self, index: int) -> AttentionSpec:
        spec = super().attention(index)
        queries, keys = (
            WideNorm(self.norm(self.at(index, f"self_attn.{name}"), heads * spec.head_size), slice(None))
            for name, heads in (("q_norm", spec.heads), ("k_norm", spec.kv_heads))
        )
        return replace(spec, wide_norms=(queries, keys))


class Olmo3(Olmo2):
    layer_types = WINDOWED


class Phi2(Family):
    names = Names(
        final_norm="final_layernorm", attention_output="self_attn.dense", up=("mlp.fc1",), down="mlp.fc2"
    )
    eps_key = "layer_norm_eps"
    gated = False
    centered = True

    def language_head(self) -> Projection:
        return with_bias(super().language_head(), Weight("lm_head.bias", (self.config.vocab_size,)))

    def layer(self, index: int) -> LayerSpec:
        self.require("qk_layernorm", False)
        norm = self.norm(self.at(index, self.names.mixer_norm))
        return LayerSpec(
            (Block(Parallel(Block(self.attention(index), norm), Block(self.feed_forward(index), norm))),)
        )


class GptNeoX(Family):
    names = Names(
        embedding="embed_in",
        final_norm="final_layer_norm",
        head="embed_out",
        qkv=("attention.query_key_value",),
        attention_output="attention.dense",
        up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
    )
    eps_key = "layer_norm_eps"
    gated = False
    centered = True

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        return LayerSpec((Block(Parallel(*layer.blocks)),)) if self.config.use_parallel_residual else layer

    def qkv(self, index: int, query_rows: int, kv_rows: int) -> list[MatrixSpec]:
        (by_head,) = self.bands(index, self.names.qkv, (3 * query_rows,))
        return by_head.unweave(3, query_rows // self.config.num_attention_heads)
