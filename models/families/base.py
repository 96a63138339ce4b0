"""How a config becomes a spec. This is Llama; every other family overrides only where it differs."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tailrace.kernels.interface import IDENTITY, Activation, Mask
from tailrace.models.errors import CheckpointError
from tailrace.models.rotary import Rotary, read_rotary
from tailrace.models.sentence_transformers import read_embedder, read_length, read_modules
from tailrace.models.spec import (
    AttentionSpec,
    Block,
    Body,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    PoolingSpec,
    StackSpec,
    find_mixers,
)
from tailrace.models.weights import MatrixSpec, Projection, Weight, fuse

ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "relu": Activation("relu"),
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_fast": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
}


@dataclass(frozen=True)
class Names:
    """Modules in the checkpoint, without wrappers such as `model.`. Those after `layer` are inside one."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"  # empty if there is none
    head: str = "lm_head"
    layer: str = "layers"
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, fused or ungated
    down: str = "mlp.down_proj"


class Family:
    names = Names()
    # What this family's configs call these values.
    activation_key = "hidden_act"
    eps_key = "rms_norm_eps"
    heads_key = "num_attention_heads"
    layers_key = "num_hidden_layers"
    mlp_size_key = "intermediate_size"

    layer_types: tuple[str, ...] = ("full_attention",)  # the kinds that it can have
    mask: Mask = "causal"
    gated = True
    centered = False  # LayerNorm, and biases everywhere by default
    norm_offset = 0.0  # added to the stored weights of norms

    def __init__(self, config: Any, stored: Container[str], folder: Path | None = None):
        """The names of the `stored` tensors and the folder's other files tell what a config does not."""
        self.config, self.stored, self.folder = config, stored, folder
        self.hidden: int = config.hidden_size
        self.architecture: str = (config.architectures or [""])[0]
        self._rotaries: dict[str, Rotary] = {}

    @cached_property
    def task(self) -> str:
        if self.architecture.endswith("ForSequenceClassification"):
            return "classify"
        if self.architecture.endswith(
            ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
        ):
            raise CheckpointError(f"The head of {self.architecture} is not supported.")
        pools = any(kind == "Pooling" for kind, _ in read_modules(self.folder))
        return "embed" if pools or self.mask == "bidirectional" else "generate"

    def spec(self) -> ModelSpec:
        vocab_size, stack = self.config.vocab_size, self.stack()
        if self.task == "generate":
            return ModelSpec(vocab_size, self.max_positions(), stack, self.language_head())
        if any(
            not isinstance(part, AttentionSpec) or part.borrows_from is not None
            for part in find_mixers(stack)
        ):
            raise CheckpointError("A model with recurrent layers or shared keys cannot embed or classify.")
        head = (
            self.classifier()
            if self.task == "classify"
            else read_embedder(read_modules(self.folder), self.width)
        )
        return ModelSpec(vocab_size, self.max_positions(), stack, head, self.trained_length())

    def stack(self) -> StackSpec:
        self.require("is_causal", True)
        self.require("add_cross_attention", False)
        layers = tuple(self.layer(index) for index in range(getattr(self.config, self.layers_key)))
        if not layers:
            raise CheckpointError("config.json describes a model without layers.")
        final_norm = self.norm(self.names.final_norm) if self.names.final_norm else None
        return StackSpec(
            self.table(self.embedding_name(), self.config.vocab_size, self.width), layers, final_norm
        )

    @property
    def width(self) -> int:
        """Of the embedding, and of what the stack returns."""
        return self.option("word_embed_proj_dim", self.hidden)

    def max_positions(self) -> int:
        return max(
            [self.config.max_position_embeddings, *(rotary.reach for rotary in self._rotaries.values())]
        )

    def trained_length(self) -> int | None:
        return read_length(self.folder)

    def embedding_name(self) -> str:
        """Where they are tied, the head may stand for the embedding, or the other way round."""
        embedding, head = self.names.embedding, self.names.head
        only_head = f"{head}.weight" in self.stored and f"{embedding}.weight" not in self.stored
        return head if only_head and self.option("tie_word_embeddings", False) else embedding

    def language_head(self) -> Projection:
        name = self.names.head
        if self.config.tie_word_embeddings and f"{name}.weight" not in self.stored:
            name = self.embedding_name()
        return replace(self.table(name, self.config.vocab_size, self.width), narrowest="int8")

    def classifier(self) -> PoolingSpec:
        labels = self.config.num_labels
        return PoolingSpec("classify", ("last",), labels, (self.head_layer("score", labels, bias=False),))

    def head_layer(
        self, name: str, outputs: int, activation: Activation = IDENTITY, bias: bool = True
    ) -> Projection:
        """It runs once for a text, so quantizing it would gain nothing."""
        table = replace(self.table(name, outputs, self.width), activation=activation)
        return with_bias(table, Weight(f"{name}.bias", (outputs,))) if bias else table

    def unused(self) -> list[str]:
        """Patterns of tensors that checkpoints of this family carry without need."""
        return [] if self.task == "generate" else [rf"^{self.names.head}\."]

    def layer(self, index: int) -> LayerSpec:
        mixer = Block(self.mixer(index), self.norm(self.at(index, self.names.mixer_norm)))
        feed_forward = Block(self.feed_forward(index), self.norm(self.at(index, self.names.mlp_norm)))
        return LayerSpec((mixer, feed_forward))

    def mixer(self, index: int) -> Body:
        return self.attention(index)

    def feed_forward(self, index: int) -> Body:
        return self.mlp(index, getattr(self.config, self.mlp_size_key))

    def attention(self, index: int) -> AttentionSpec:
        heads, kv_heads, size = self.heads(index)
        if min(heads, kv_heads, size) < 1 or heads % kv_heads:
            raise CheckpointError(
                f"config.json has {heads} heads of size {size} for {kv_heads} key-value heads."
            )
        qkv, rotary = self.qkv(index, heads * size, kv_heads * size), self.rotary(index, size)
        if self.centered:  # these families have biased keys, and no key norm, soft cap or sinks
            qkv[1] = without_idle_bias(qkv[1], size, rotary)
        output = self.module(index, self.names.attention_output, self.hidden, heads * size)
        windowed = self.layer_type(index) == "sliding_attention"
        return AttentionSpec(
            Projection((fuse(qkv),)),
            Projection((output,)),
            heads,
            kv_heads,
            size,
            scale=size**-0.5,
            mask=self.mask,
            # A two-sided window is stated as the distance of the farthest key.
            window=self.config.sliding_window + (self.mask == "bidirectional") if windowed else None,
            rotary=rotary,
        )

    def heads(self, index: int) -> tuple[int, int, int]:
        """Query heads, key-value heads and their size."""
        heads = getattr(self.config, self.heads_key)
        return heads, self.option("num_key_value_heads", heads), self.option("head_dim", self.hidden // heads)

    def qkv(self, index: int, query_rows: int, kv_rows: int) -> list[MatrixSpec]:
        return self.bands(index, self.names.qkv, (query_rows, kv_rows, kv_rows))

    def layer_type(self, index: int) -> str:
        windowed = "sliding_attention" in self.layer_types and self.option("sliding_window", None)
        stated = self.option("layer_types", None)
        kind = stated[index] if stated else "sliding_attention" if windowed else "full_attention"
        if kind not in self.layer_types:
            raise CheckpointError(f"Layers of type {kind!r} are not supported in this family of models.")
        if kind == "sliding_attention" and not (windowed and windowed > 0):
            raise CheckpointError("config.json has sliding_attention layers but no positive sliding_window.")
        return kind

    def rotary(self, index: int, head_size: int) -> Rotary | None:
        """Layers with the same parameters share one table."""
        kind = self.layer_type(index) if self.layer_type(index) in self.config.rope_parameters else ""
        if kind not in self._rotaries:
            self._rotaries[kind] = read_rotary(self.config, kind, head_size)
        return self._rotaries[kind]

    def mlp(self, index: int, size: int, names: Names | None = None) -> MlpSpec:
        names = names or self.names
        up = self.bands(index, names.up, (size, size) if self.gated else (size,))
        down = self.module(index, names.down, self.hidden, size)
        return MlpSpec(
            Projection((fuse(up),), replace(self.activation(), gated=self.gated)), Projection((down,))
        )

    def activation(self, key: str | None = None) -> Activation:
        name = getattr(self.config, key or self.activation_key)
        if name not in ACTIVATIONS:
            raise CheckpointError(
                f"The activation {name!r} is not supported (only {', '.join(ACTIVATIONS)})."
            )
        return ACTIVATIONS[name]

    def head_norms(self, index: int, spec: AttentionSpec) -> AttentionSpec:
        query, key = (self.norm(self.at(index, f"self_attn.{x}_norm"), spec.head_size) for x in "qk")
        return replace(spec, query_norm=query, key_norm=key)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        shape = (size or self.hidden,)
        weight = Weight(f"{name}.weight", shape).then(lambda stored: stored.float() + self.norm_offset)
        bias = Weight(f"{name}.bias", shape) if self.centered else None
        return NormSpec(weight, self.option(self.eps_key, 1e-5), bias, self.centered)

    def bands(self, index: int, names: tuple[str, ...], rows: tuple[int, ...]) -> list[MatrixSpec]:
        """Matrices that read the residual, stored each under its name or all under one."""
        if len(names) == 1:
            return self.module(index, names[0], sum(rows), self.hidden).split(*rows)
        return [self.module(index, name, count, self.hidden) for name, count in zip(names, rows, strict=True)]

    def module(self, index: int, name: str, outputs: int, inputs: int) -> MatrixSpec:
        return self.matrix(self.at(index, name), outputs, inputs, self.biased(name))

    def biased(self, name: str) -> bool:
        if name in (*self.names.qkv, self.names.attention_output):
            return self.option("attention_bias", self.centered)
        return self.option("mlp_bias", self.centered)

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> MatrixSpec:
        biases = (Weight(f"{name}.bias", (outputs,)),) if bias else ()
        return MatrixSpec((Weight(f"{name}.weight", (outputs, inputs)),), biases)

    def linear(self, name: str, outputs: int, inputs: int) -> Projection:
        return Projection((self.matrix(name, outputs, inputs),))

    def table(self, name: str, rows: int, width: int) -> Projection:
        """A matrix that is never transposed or quantized: an embedding or a router."""
        return Projection((MatrixSpec((Weight(f"{name}.weight", (rows, width)),)),), IDENTITY, "float")

    def position_table(self, name: str, rows: int, first: int) -> Projection:
        """Position 0 has the row `first`."""
        table = self.table(name, rows, self.hidden)
        return replace(table, matrices=(table.matrices[0].rows(lambda stored: stored[first:]),))

    def at(self, index: int, name: str) -> str:
        return f"{self.names.layer}.{index}.{name}"

    def option(self, key: str, default: Any) -> Any:
        value = getattr(self.config, key, None)
        return default if value is None else value

    def require(self, key: str, *supported: object) -> None:
        if (value := self.option(key, supported[0])) not in supported:
            raise CheckpointError(f"config.json sets {key} to {value!r}, which is not supported.")


def with_bias(projection: Projection, bias: Weight) -> Projection:
    return replace(projection, matrices=(replace(projection.matrices[0], biases=(bias,)),))


def scaled(stack: StackSpec, divisor: float) -> StackSpec:
    """Divides the stack's result, in its last RMS norm."""
    norm = stack.final_norm
    assert norm
    return replace(stack, final_norm=replace(norm, weight=norm.weight.then(lambda weight: weight / divisor)))


def without_idle_bias(keys: MatrixSpec, head_size: int, rotary: Rotary | None) -> MatrixSpec:
    """A key bias on columns that do not rotate shifts all of a query's scores alike, and softmax ignores it.

    It can dwarf the keys themselves, as in Pythia, and would then use up a 16-bit cache's precision.
    """
    rotates = torch.arange(head_size) < (2 * len(rotary.frequencies) if rotary else 0)
    biases = (bias.then(lambda b: (b.reshape(-1, head_size) * rotates).view(b.shape)) for bias in keys.biases)
    return replace(keys, biases=tuple(biases))
