"""Gemma. From the second on, a norm on both sides of every block, and windowed layers between full ones."""

import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailrace.kernels.interface import IDENTITY, Activation
from tailrace.models.families.base import Family
from tailrace.models.families.dense import WINDOWED
from tailrace.models.families.experts import read_experts
from tailrace.models.spec import (
    AttentionSpec,
    Block,
    Body,
    LayerEmbeddings,
    LayerInputSpec,
    LayerSpec,
    NormSpec,
    Parallel,
    StackSpec,
)
from tailrace.models.weights import MatrixSpec, Projection, Weight


class Gemma(Family):
    norm_offset = 1.0

    def stack(self) -> StackSpec:
        if self.mask == "causal":
            self.require("use_bidirectional_attention", False, "vision")
        return replace(super().stack(), embedding_scale=self.hidden**0.5)


class Sandwiched(Gemma):
    activation_key = "hidden_activation"
    layer_types = WINDOWED

    def language_head(self) -> Projection:
        cap = self.config.final_logit_softcapping
        return replace(
            super().language_head(), activation=Activation("soft_cap", limit=cap) if cap else IDENTITY
        )

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            (
                self.sandwich(index, "input_layernorm", self.attention(index), "post_attention_layernorm"),
                self.sandwich(
                    index, "pre_feedforward_layernorm", self.feed_forward(index), "post_feedforward_layernorm"
                ),
            )
        )

    def sandwich(self, index: int, before: str, body: Body, after: str) -> Block:
        return Block(body, self.norm(self.at(index, before)), self.norm(self.at(index, after)))


class Gemma2(Sandwiched):
    def attention(self, index: int) -> AttentionSpec:
        scale = self.config.query_pre_attn_scalar**-0.5
        return replace(super().attention(index), scale=scale, soft_cap=self.config.attn_logit_softcapping)


class Gemma3(Sandwiched):
    def __init__(self, config: Any, stored: Container[str], folder: Path | None = None):
        super().__init__(config, stored, folder)
        if self.option("use_bidirectional_attention", False):  # as EmbeddingGemma does
            self.mask = "bidirectional"

    def attention(self, index: int) -> AttentionSpec:
        return replace(
            self.head_norms(index, super().attention(index)), scale=self.config.query_pre_attn_scalar**-0.5
        )


class Gemma4(Sandwiched):
    norm_offset = 0.0

    def stack(self) -> StackSpec:
        spec, size = super().stack(), self.option("hidden_size_per_layer_input", 0)
        if not size:
            return spec
        self.require("vocab_size_per_layer_input", self.config.vocab_size)
        width = size * len(spec.layers)
        norm = self.norm("per_layer_projection_norm", size)
        embeddings = LayerEmbeddings(
            self.table("embed_tokens_per_layer", self.config.vocab_size, width),
            size**0.5,
            self.linear("per_layer_model_projection", width, self.hidden),
            # The projection is to be divided by sqrt(hidden), which a norm notices only in its epsilon.
            replace(norm, eps=norm.eps * self.hidden),
        )
        return replace(spec, layer_embeddings=embeddings)

    def unused(self) -> list[str]:
        borrowers = filter(self.borrows, range(self.config.num_hidden_layers))
        return [re.escape(self.at(index, "self_attn.")) + "[kv]_" for index in borrowers]

    def layer(self, index: int) -> LayerSpec:
        blocks = list(super().layer(index).blocks)
        if self.option("enable_moe_block", False):
            mlp = replace(blocks[1], norm_after=self.norm(self.at(index, "post_feedforward_layernorm_1")))
            blocks[1] = Block(Parallel(mlp, self.experts(index)), norm_after=blocks[1].norm_after)
        if size := self.option("hidden_size_per_layer_input", 0):
            layer_input = LayerInputSpec(
                self.linear(self.at(index, "per_layer_input_gate"), size, self.hidden),
                self.linear(self.at(index, "per_layer_projection"), self.hidden, size),
                self.activation(),
                columns=slice(index * size, (index + 1) * size),
            )
            blocks.append(
                Block(layer_input, norm_after=self.norm(self.at(index, "post_per_layer_input_norm")))
            )
        return LayerSpec(tuple(blocks), Weight(self.at(index, "layer_scalar"), (1,)))

    def borrows(self, index: int) -> bool:
        return index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers

    def attention(self, index: int) -> AttentionSpec:
        spec = replace(self.head_norms(index, super().attention(index)), scale=1.0)
        if not self.borrows(index):
            return replace(
                spec, value_norm=NormSpec(Weight(None, (spec.head_size,)), self.config.rms_norm_eps)
            )
        kind = self.layer_type(index)
        lender = max(i for i in range(index) if not self.borrows(i) and self.layer_type(i) == kind)
        return replace(spec, key_norm=None, borrows_from=lender)

    def heads(self, index: int) -> tuple[int, int, int]:
        config = self.config.per_layer_config[index]
        return config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def qkv(self, index: int, query_rows: int, kv_rows: int) -> list[MatrixSpec]:
        queries, keys, values = super().qkv(index, query_rows, kv_rows)
        if self.config.attention_k_eq_v and self.layer_type(index) == "full_attention":
            values = keys
        return [queries] if self.borrows(index) else [queries, keys, values]

    def feed_forward(self, index: int) -> Body:
        doubled = self.config.use_double_wide_mlp and self.borrows(index)
        return self.mlp(index, self.config.intermediate_size * (2 if doubled else 1))

    def experts(self, index: int) -> Block:
        config = self.config
        scale = Weight(self.at(index, "router.scale"), (self.hidden,))
        experts = replace(
            read_experts(
                self, index, config.moe_intermediate_size, config.top_k_experts, "experts", "router.proj"
            ),
            scales=Weight(self.at(index, "router.per_expert_scale"), (config.num_experts,)),
            router_norm=NormSpec(
                scale.then(lambda stored: stored.float() * self.hidden**-0.5), config.rms_norm_eps
            ),
        )
        return self.sandwich(index, "pre_feedforward_layernorm_2", experts, "post_feedforward_layernorm_2")
