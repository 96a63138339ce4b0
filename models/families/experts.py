"""Mixtures of experts."""

from dataclasses import replace

import torch

from tailrace.kernels.interface import Activation
from tailrace.kernels.interface.quantize import MXFP4_GROUP
from tailrace.models.errors import CheckpointError
from tailrace.models.families.base import Family
from tailrace.models.families.dense import Mistral, Qwen3
from tailrace.models.spec import AttentionSpec, Body, ExpertsSpec
from tailrace.models.weights import MatrixSpec, Projection, Weight, fuse


def read_experts(
    family: Family,
    index: int,
    size: int,
    top_k: int,
    module: str = "mlp.experts",
    router: str = "mlp.gate",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> ExpertsSpec:
    """Experts are stored one by one under `names`, or all in two stacked tensors."""
    count, hidden, module = family.config.num_experts, family.hidden, family.at(index, module)
    if not 0 < top_k <= count:
        raise CheckpointError(f"config.json routes each token to {top_k} of {count} experts.")
    ups, downs = [], []
    for expert in range(count):
        if f"{module}.gate_up_proj" in family.stored:
            up = MatrixSpec((Weight(f"{module}.gate_up_proj", (count, 2 * size, hidden), expert),))
            ups.append(fuse(up.split(size, size)))
            downs.append(MatrixSpec((Weight(f"{module}.down_proj", (count, hidden, size), expert),)))
        else:
            ups.append(fuse(family.matrix(f"{module}.{expert}.{name}", size, hidden) for name in names[:2]))
            downs.append(family.matrix(f"{module}.{expert}.{names[2]}", hidden, size))
    return ExpertsSpec(
        family.table(family.at(index, router), count, hidden),
        Projection(tuple(ups), replace(family.activation(), gated=True)),
        Projection(tuple(downs)),
        top_k,
    )


class Mixtral(Mistral):
    def feed_forward(self, index: int) -> Body:
        module = "mlp" if self.at(index, "mlp.gate.weight") in self.stored else "block_sparse_moe"
        size, top_k = self.config.intermediate_size, self.config.num_experts_per_tok
        return read_experts(
            self, index, size, top_k, f"{module}.experts", f"{module}.gate", ("w1", "w3", "w2")
        )


class Qwen3Moe(Qwen3):
    def feed_forward(self, index: int) -> Body:
        config = self.config
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(index)
        experts = read_experts(self, index, config.moe_intermediate_size, config.num_experts_per_tok)
        return replace(experts, renormalize=config.norm_topk_prob)


class GptOss(Mistral):
    def attention(self, index: int) -> AttentionSpec:
        spec = super().attention(index)
        return replace(spec, sinks=Weight(self.at(index, "self_attn.sinks"), (spec.heads,)))

    def feed_forward(self, index: int) -> Body:
        self.require("swiglu_alpha", 1.702)
        count, size = self.config.num_experts, self.config.intermediate_size
        router = self.matrix(self.at(index, "mlp.router"), count, self.hidden, bias=True)
        up = self.stacked(self.at(index, "mlp.experts.gate_up_proj"), 2 * size, self.hidden)
        down = self.stacked(self.at(index, "mlp.experts.down_proj"), self.hidden, size)
        activation = Activation("clamped_swiglu", gated=True, limit=self.option("swiglu_limit", 7.0))
        return ExpertsSpec(
            Projection((router,), narrowest="float"),
            Projection(tuple(fuse(matrix.unweave(2, 1)) for matrix in up), activation),
            Projection(down),
            self.config.num_experts_per_tok,
        )

    def stacked(self, name: str, outputs: int, inputs: int) -> tuple[MatrixSpec, ...]:
        count, groups = self.config.num_experts, inputs // MXFP4_GROUP
        packed = self.option("quantization_config", {}).get("quant_method") == "mxfp4"

        def matrix(expert: int) -> MatrixSpec:
            biases = (Weight(f"{name}_bias", (count, outputs), expert),)
            if not packed:
                return MatrixSpec((Weight(name, (count, inputs, outputs), expert, torch.t),), biases)
            codes = Weight(f"{name}_blocks", (count, outputs, groups, MXFP4_GROUP // 2), expert)
            exponents = Weight(f"{name}_scales", (count, outputs, groups), expert)
            return MatrixSpec((codes.then(lambda blocks: blocks.flatten(1)),), biases, (exponents,))

        return tuple(map(matrix, range(count)))
