"""Families with absolute positions, LayerNorm and an ungated feed-forward."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.interface import Activation
from tailrace.models.families.base import Family, Names
from tailrace.models.spec import AttentionSpec, Block, Body, LayerSpec, NormSpec, StackSpec
from tailrace.models.weights import MatrixSpec, Projection, Weight

FIRST_POSITION = 2  # fairseq's models number their positions from here


def post_norm(layer: LayerSpec) -> LayerSpec:
    return LayerSpec(tuple(Block(block.body, norm_sum=block.norm_before) for block in layer.blocks))


class Classic(Family):
    activation_key = "activation_function"
    gated = False
    centered = True

    def rotary(self, index: int, head_size: int) -> None:
        return None


class Gpt2(Classic):
    names = Names(
        embedding="wte",
        final_norm="ln_f",
        layer="h",
        mixer_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    positions = "wpe"
    eps_key = "layer_norm_epsilon"

    def stack(self) -> StackSpec:
        return replace(
            super().stack(), positions=self.table(self.positions, self.config.n_positions, self.hidden)
        )

    def attention(self, index: int) -> AttentionSpec:
        spec = super().attention(index)
        scale = spec.scale if self.option("scale_attn_weights", True) else 1.0
        return replace(
            spec,
            scale=scale / (index + 1) if self.option("scale_attn_by_inverse_layer_idx", False) else scale,
        )

    def feed_forward(self, index: int) -> Body:
        return self.mlp(index, self.option("n_inner", 4 * self.hidden))

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> MatrixSpec:
        transposed = Weight(f"{name}.weight", (inputs, outputs)).then(torch.t)
        return replace(super().matrix(name, outputs, inputs, bias), bands=(transposed,))


class Gpt(Gpt2):
    names = replace(Gpt2.names, embedding="tokens_embed", final_norm="")
    positions = "positions_embed"
    activation_key = "afn"

    def layer(self, index: int) -> LayerSpec:
        return post_norm(super().layer(index))

    def activation(self, key: str | None = None) -> Activation:
        return Activation("gelu_tanh") if self.config.afn == "gelu" else super().activation()


class Opt(Classic):
    names = Names(
        final_norm="final_layer_norm",
        mixer_norm="self_attn_layer_norm",
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        up=("fc1",),
        down="fc2",
    )
    mlp_size_key = "ffn_dim"

    def stack(self) -> StackSpec:
        config = self.config
        spec = super().stack()
        positions = self.position_table(
            "embed_positions", FIRST_POSITION + self.max_positions(), FIRST_POSITION
        )
        spec = replace(spec, positions=positions)
        if not config.do_layer_norm_before or config._remove_final_layer_norm:
            spec = replace(spec, final_norm=None)
        if (width := config.word_embed_proj_dim) != self.hidden:
            widen, narrow = (
                self.linear("project_in", self.hidden, width),
                self.linear("project_out", width, self.hidden),
            )
            spec = replace(spec, widen=widen, narrow=narrow)
        return spec

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        return layer if self.config.do_layer_norm_before else post_norm(layer)

    def biased(self, name: str) -> bool:
        return self.config.enable_bias

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        norm = super().norm(name, size)
        if self.config.layer_norm_elementwise_affine:
            return norm
        return replace(norm, weight=replace(norm.weight, name=None), bias=None)


class Xglm(Classic):
    names = replace(Opt.names, final_norm="layer_norm")
    mlp_size_key = "ffn_dim"

    def stack(self) -> StackSpec:
        spec = super().stack()
        table = Weight(None, (self.max_positions(), self.hidden), view=sinusoids)
        return replace(
            spec,
            positions=Projection((MatrixSpec((table,)),), narrowest="float"),
            embedding_scale=self.hidden**0.5 if self.config.scale_embedding else 1.0,
        )


def sinusoids(like: Tensor) -> Tensor:
    """Sines, then cosines, of wavelengths from 2 pi to 10,000 times that."""
    positions, half = len(like), like.shape[1] // 2
    frequencies = torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    angles = torch.outer(FIRST_POSITION + torch.arange(positions), frequencies)
    return torch.cat([angles.sin(), angles.cos(), angles.new_zeros(positions, like.shape[1] % 2)], dim=1)
