"""Qwen3.5: Gated DeltaNet layers between gated attention layers."""

from dataclasses import replace

from tailrace.models.families.base import Family, Names
from tailrace.models.families.experts import read_experts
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

        def projection(name: str, *rows: int) -> list[MatrixSpec]:
            return self.bands(index, (f"linear_attn.in_proj_{name}",), rows)

        bands = [
            *projection("z", values),
            *projection("qkv", *channels),
            *projection("b", value_heads),
            *projection("a", value_heads),
        ]
        taps = Weight(f"{module}.conv1d.weight", (sum(channels), 1, config.linear_conv_kernel_dim))
        convolution = MatrixSpec((taps.then(lambda stored: stored[:, 0]),)).split(*channels)
        return DeltaNetSpec(
            Projection((fuse(bands),)),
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


class Qwen35Moe(Qwen35):
    names = Names(
        up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), down="mlp.shared_expert.down_proj"
    )

    def feed_forward(self, index: int) -> Body:
        config = self.config
        experts = read_experts(self, index, config.moe_intermediate_size, config.num_experts_per_tok)
        gate = self.table(self.at(index, "mlp.shared_expert_gate"), 1, self.hidden)
        return replace(experts, shared=(self.mlp(index, config.shared_expert_intermediate_size), gate))
