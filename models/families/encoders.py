"""BERT and its descendants: bidirectional, and served as embedders or classifiers."""

import math
from dataclasses import replace

import torch

from tailrace.kernels.interface import Activation
from tailrace.models.errors import CheckpointError
from tailrace.models.families.base import Family, Names
from tailrace.models.families.classic import FIRST_POSITION, Classic, post_norm
from tailrace.models.families.dense import WINDOWED
from tailrace.models.spec import AttentionSpec, LayerSpec, NormSpec, PoolingSpec, StackSpec
from tailrace.models.weights import Weight


class Bert(Classic):
    names = Names(
        embedding="embeddings.word_embeddings",
        final_norm="",
        layer="encoder.layer",
        mixer_norm="attention.output.LayerNorm",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_output="attention.output.dense",
        mlp_norm="output.LayerNorm",
        up=("intermediate.dense",),
        down="output.dense",
    )
    activation_key = "hidden_act"
    eps_key = "layer_norm_eps"
    mask = "bidirectional"
    first_position = 0
    pooler, pooler_activation, labels = "pooler.dense", Activation("tanh"), "classifier"

    def stack(self) -> StackSpec:
        self.require("is_decoder", False)
        self.require("position_embedding_type", "absolute")
        rows, types = self.config.max_position_embeddings, self.option("type_vocab_size", 0)
        return replace(
            super().stack(),
            positions=self.position_table("embeddings.position_embeddings", rows, self.first_position),
            token_types=self.table("embeddings.token_type_embeddings", types, self.hidden) if types else None,
            embedding_norm=self.norm("embeddings.LayerNorm"),
        )

    def max_positions(self) -> int:
        return self.config.max_position_embeddings - self.first_position

    def classifier(self) -> PoolingSpec:
        labels = self.config.num_labels
        pooler = self.head_layer(self.pooler, self.hidden, self.pooler_activation)
        return PoolingSpec("classify", ("first",), labels, (pooler, self.head_layer(self.labels, labels)))

    def unused(self) -> list[str]:
        return [*super().unused(), r"^(pooler|cls|vocab_\w+)\.", r"token_type_ids$"]

    def layer(self, index: int) -> LayerSpec:
        return post_norm(super().layer(index))

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        norm = super().norm(name, size)
        if f"{name}.gamma" not in self.stored:
            return norm
        weight, bias = (Weight(f"{name}.{part}", (self.hidden,)) for part in ("gamma", "beta"))
        return replace(norm, weight=weight, bias=bias)  # as the first checkpoints name them


class DistilBert(Bert):
    names = replace(
        Bert.names,
        layer="layer",
        mixer_norm="sa_layer_norm",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        mlp_norm="output_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
    )
    activation_key = "activation"
    mlp_size_key = "hidden_dim"
    pooler, pooler_activation = "pre_classifier", Activation("relu")

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return replace(super().norm(name, size), eps=1e-12)


class Roberta(Bert):
    first_position = FIRST_POSITION
    pooler, labels = "classifier.dense", "classifier.out_proj"

    def stack(self) -> StackSpec:
        self.require("pad_token_id", FIRST_POSITION - 1)  # positions are numbered from the id after it
        return super().stack()


class MpNet(Roberta):
    names = replace(
        Bert.names,
        mixer_norm="attention.LayerNorm",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
    )

    def attention(self, index: int) -> AttentionSpec:
        self.require("relative_attention_num_buckets", 32)
        spec = super().attention(index)
        table = Weight("encoder.relative_attention_bias.weight", (32, spec.heads))
        return replace(spec, position_bias=bias_by_distance(table, reach=128, two_sided=True))


class ModernBert(Family):
    names = Names(
        embedding="embeddings.tok_embeddings",
        final_norm="final_norm",
        mixer_norm="attn_norm",
        qkv=("attn.Wqkv",),
        attention_output="attn.Wo",
        mlp_norm="mlp_norm",
        up=("mlp.Wi",),
        down="mlp.Wo",
    )
    activation_key = "hidden_activation"
    eps_key = "norm_eps"
    layer_types = WINDOWED
    centered = True
    mask = "bidirectional"

    def stack(self) -> StackSpec:
        return replace(super().stack(), embedding_norm=self.norm("embeddings.norm"))

    def classifier(self) -> PoolingSpec:
        config = self.config
        activation = self.activation("classifier_activation")
        layers = (
            self.head_layer("head.dense", self.hidden, activation, config.classifier_bias),
            self.norm("head.norm"),
            self.head_layer("classifier", config.num_labels),
        )
        return PoolingSpec(
            "classify",
            ("first" if config.classifier_pooling == "cls" else "mean",),
            config.num_labels,
            layers,
        )

    def unused(self) -> list[str]:
        return [r"^head\.", r"^(weight|bias)$"]  # the masked language model's

    def layer(self, index: int) -> LayerSpec:
        attention, mlp = super().layer(index).blocks
        return LayerSpec((attention if index else replace(attention, norm_before=None), mlp))

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        norm = super().norm(name, size)
        return norm if self.config.norm_bias else replace(norm, bias=None)


def bias_by_distance(table: Weight, reach: int, two_sided: bool) -> Weight:
    """From T5's [buckets, heads] to [heads, 2 * reach + 1], by the key's position minus the query's.

    Half of a side's buckets hold one distance each. The others grow geometrically, up to `reach`.
    """
    offsets = torch.arange(-reach, reach + 1)
    side = table.shape[0] // (1 + two_sided)
    exact = side // 2
    if not 0 < exact < reach:
        raise CheckpointError(f"config.json has {side} buckets for distances of up to {reach}.")
    distances = offsets.abs() if two_sided else (-offsets).clamp(min=0)
    growth = torch.log(distances.clamp(min=exact) / exact) / math.log(reach / exact) * (side - exact)
    buckets = torch.where(distances < exact, distances, (exact + growth.long()).clamp(max=side - 1))
    buckets += side * two_sided * (offsets > 0)
    return table.then(lambda stored: stored[buckets].T)
