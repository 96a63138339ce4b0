"""Qwen3-Next and Qwen3.5: Gated DeltaNet layers between gated attention layers."""

from dataclasses import replace
from itertools import accumulate, pairwise
from operator import itemgetter

from tailrace.models.families.base import Family
from tailrace.models.families.experts import QwenExperts
from tailrace.models.spec import AttentionSpec, Body, DeltaNetSpec, NormSpec
from tailrace.models.weights import MatrixSpec, Projection, Weight, fuse


class Qwen35(Family):
    layer_types = ("full_attention", "linear_attention")
    norm_offset = 1.0

    def unused(self) -> list[str]:
        return [r"^mtp\.", r"^visual\."]

    def mixer(self, index: int) -> Body:
        return (
            self.delta_net(index) if self.layer_type(index) == "linear_attention" else self.attention(index)
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(self.head_norms(index, super().attention(index)), gated=True)

    def qkv(self, index: int, query_rows: int, kv_rows: int) -> list[MatrixSpec]:
        by_head, keys, values = super().qkv(index, 2 * query_rows, kv_rows)
        queries, gate = by_head.unweave(2, self.config.head_dim)
        return [queries, keys, values, gate]

    def delta_net(self, index: int) -> DeltaNetSpec:
        self.require("hidden_act", "silu")
        config, module = self.config, self.at(index, "linear_attn")
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        value_heads, value_size = config.linear_num_value_heads, config.linear_value_head_dim
        keys, values = key_heads * key_size, value_heads * value_size
        channels = (keys, keys, values)

        taps = Weight(f"{module}.conv1d.weight", (sum(channels), 1, config.linear_conv_kernel_dim))
        convolution = MatrixSpec((taps.then(lambda stored: stored[:, 0]),)).split(*channels)
        return DeltaNetSpec(
            Projection((fuse(self.delta_net_inputs(index, keys, values)),)),
            self.linear(f"{module}.out_proj", self.hidden, values),
            key_heads,
            value_heads,
            key_size,
            value_size,
            convolution=fuse(convolution).bands,
            decay_rate=Weight(f"{module}.A_log", (value_heads,)).then(lambda log: log.float().exp()),
            decay_bias=Weight(f"{module}.dt_bias", (value_heads,)),
            # The only norm of this family that is stored without the offset.
            norm=NormSpec(Weight(f"{module}.norm.weight", (value_size,)), config.rms_norm_eps),
        )

    def delta_net_inputs(self, index: int, keys: int, values: int) -> list[MatrixSpec]:
        heads = self.config.linear_num_value_heads
        parts = {"z": (values,), "qkv": (keys, keys, values), "b": (heads,), "a": (heads,)}
        return [
            band
            for name, rows in parts.items()
            for band in self.bands(index, (f"linear_attn.in_proj_{name}",), rows)
        ]


class Qwen35Moe(QwenExperts, Qwen35):
    pass


class Qwen3Next(Qwen35Moe):
    def delta_net_inputs(self, index: int, keys: int, values: int) -> list[MatrixSpec]:
        """Each key head's rows lie together."""
        heads, value_heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads

        def by_head(name: str, *rows: int) -> list[MatrixSpec]:
            (whole,) = self.bands(index, (f"linear_attn.in_proj_{name}",), (sum(rows),))
            grouped = whole.rows(lambda weight: weight.unflatten(0, (heads, -1)))
            bounds = pairwise(accumulate((count // heads for count in rows), initial=0))
            return [grouped.rows(itemgetter((slice(None), slice(*bound)))) for bound in bounds]

        *qkv, gate = by_head("qkvz", keys, keys, values, values)
        return [gate, *qkv, *by_head("ba", value_heads, value_heads)]
