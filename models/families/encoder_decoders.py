"""T5 and BART: an encoder reads the prompt, and a decoder attends to its result."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tailrace.kernels.interface import Mask
from tailrace.models.errors import CheckpointError
from tailrace.models.families.base import Family, Names, scaled, with_bias
from tailrace.models.families.classic import FIRST_POSITION, Classic, Opt, post_norm
from tailrace.models.families.encoders import bias_by_distance
from tailrace.models.sentence_transformers import read_optional
from tailrace.models.spec import AttentionSpec, Block, LayerSpec, ModelSpec, PoolingSpec, StackSpec
from tailrace.models.weights import Projection, Weight, fuse

T5_POSITIONS = 16_384  # relative positions have no end, so this only bounds --max-model-len


class Encoder(Family):
    mask: Mask = "bidirectional"

    def embedding_name(self) -> str:
        """Both stacks share one embedding, which may be saved under any of its names."""
        names = ("shared", "encoder.embed_tokens", "embed_tokens", "lm_head")
        return next((name for name in names if f"{name}.weight" in self.stored), names[0])

    def unused(self) -> list[str]:
        return [*super().unused(), r"embed_tokens\.weight$", r"version$"]

    def classifier(self) -> PoolingSpec:
        raise CheckpointError("An encoder-decoder with a classification head is not supported.")


class Decoder(Encoder):
    """Makes a causal stack of an encoder's layers, and adds a cross attention to each."""

    mask = "causal"
    encoder: type[Encoder]
    cross_norm: str
    cross_attention: tuple[str, ...]  # queries, keys, values and output

    def spec(self) -> ModelSpec:
        spec, encoder = super().spec(), self.encoder(self.config, self.stored, self.folder)
        if isinstance(spec.head, PoolingSpec):
            raise CheckpointError("An encoder-decoder cannot serve as an embedder; T5's encoder alone can.")
        generation = read_optional(self.folder, "generation_config.json")
        start, forced = (
            generation.get(key, self.option(key, None))
            for key in ("decoder_start_token_id", "forced_bos_token_id")
        )
        prompt = (self.config.pad_token_id if start is None else start, *([] if forced is None else [forced]))
        if not all(isinstance(token, int) and 0 <= token < spec.vocab_size for token in prompt):
            raise CheckpointError(f"The decoder's first tokens, {list(prompt)}, are not in the vocabulary.")
        stack = replace(encoder.stack(), embedding=spec.embedding)
        return replace(spec, trained_length=self.trained_length(), encoder=stack, decoder_prompt=prompt)

    def layer(self, index: int) -> LayerSpec:
        block, mlp = super().layer(index).blocks
        own = block.body
        assert isinstance(own, AttentionSpec)
        width = own.heads * own.head_size
        queries, keys, values = self.bands(index, self.cross_attention[:3], (width,) * 3)
        attention = replace(
            own,
            input=Projection((queries,)),
            source=Projection((fuse([keys, values]),)),
            output=Projection((self.module(index, self.cross_attention[3], self.hidden, width),)),
            mask="cross",
            position_bias=None,
        )
        norm = self.norm(self.at(index, self.cross_norm))
        cross = Block(attention, norm_sum=norm) if block.norm_sum else Block(attention, norm)
        return LayerSpec((block, cross, mlp))


def t5_names(prefix: str, mlp_block: int) -> Names:
    mlp = f"layer.{mlp_block}.DenseReluDense"
    return Names(
        final_norm=f"{prefix}final_layer_norm",
        layer=f"{prefix}block",
        mixer_norm="layer.0.layer_norm",
        qkv=tuple(f"layer.0.SelfAttention.{name}" for name in "qkv"),
        attention_output="layer.0.SelfAttention.o",
        mlp_norm=f"layer.{mlp_block}.layer_norm",
        up=(f"{mlp}.wi",),
        down=f"{mlp}.wo",
    )


class T5Encoder(Encoder):
    names = t5_names("encoder.", mlp_block=1)
    activation_key = "dense_act_fn"
    eps_key = "layer_norm_epsilon"
    mlp_size_key = "d_ff"

    def __init__(self, config: Any, stored: Container[str], folder: Path | None = None):
        super().__init__(config, stored, folder)
        self.gated = config.is_gated_act
        if self.gated:
            self.names = replace(self.names, up=(f"{self.names.up[0]}_0", f"{self.names.up[0]}_1"))

    def unused(self) -> list[str]:
        decoder = [] if self.task == "generate" else [r"^(block|final_layer_norm)\."]
        return [*super().unused(), r"EncDecAttention\.relative_attention_bias", *decoder]

    def max_positions(self) -> int:
        return T5_POSITIONS

    def trained_length(self) -> int | None:
        return super().trained_length() or self.option("n_positions", 512)

    def attention(self, index: int) -> AttentionSpec:
        config, spec = self.config, super().attention(index)
        name = self.at(0, "layer.0.SelfAttention.relative_attention_bias.weight")  # for all layers
        table = Weight(name, (config.relative_attention_num_buckets, spec.heads))
        bias = bias_by_distance(table, config.relative_attention_max_distance, self.mask != "causal")
        return replace(spec, scale=1.0, position_bias=bias)

    def rotary(self, index: int, head_size: int) -> None:
        return None


class T5(Decoder, T5Encoder):
    names = t5_names("", mlp_block=2)
    layers_key = "num_decoder_layers"
    encoder = T5Encoder
    cross_norm = "layer.1.layer_norm"
    cross_attention = tuple(f"layer.1.EncDecAttention.{name}" for name in "qkvo")

    def spec(self) -> ModelSpec:
        if self.task == "embed" or self.architecture == "T5EncoderModel":
            return T5Encoder(self.config, self.stored, self.folder).spec()
        return super().spec()

    def stack(self) -> StackSpec:
        return scaled(super().stack(), self.hidden**0.5 if self.config.scale_decoder_outputs else 1.0)


class BartEncoder(Encoder, Classic):
    names = replace(Opt.names, final_norm="", layer="encoder.layers")
    prefix = "encoder."
    mlp_size_key = "encoder_ffn_dim"

    def stack(self) -> StackSpec:
        self.require("tie_word_embeddings", True)
        rows = FIRST_POSITION + self.max_positions()
        return replace(
            super().stack(),
            embedding_scale=self.hidden**0.5 if self.config.scale_embedding else 1.0,
            positions=self.position_table(f"{self.prefix}embed_positions", rows, FIRST_POSITION),
            embedding_norm=self.norm(f"{self.prefix}layernorm_embedding"),
        )

    def layer(self, index: int) -> LayerSpec:
        return post_norm(super().layer(index))


class Bart(Decoder, BartEncoder):
    names = replace(BartEncoder.names, layer="layers")
    prefix = ""
    layers_key = "decoder_layers"
    heads_key = "decoder_attention_heads"
    mlp_size_key = "decoder_ffn_dim"
    encoder = BartEncoder
    cross_norm = "encoder_attn_layer_norm"
    cross_attention = tuple(f"encoder_attn.{name}_proj" for name in ("q", "k", "v", "out"))

    def language_head(self) -> Projection:
        head = super().language_head()
        if "final_logits_bias" not in self.stored:
            return head
        return with_bias(head, Weight("final_logits_bias", (1, self.config.vocab_size)).then(torch.flatten))
