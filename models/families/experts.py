"""Mixtures of experts."""

from dataclasses import replace

import torch

from tailrace.kernels.interface import Activation
from tailrace.models.errors import CheckpointError
from tailrace.models.families.base import Family, Names
from tailrace.models.families.dense import Granite, Mistral, Qwen2, Qwen3
from tailrace.models.spec import AttentionSpec, Body, ExpertsSpec
from tailrace.models.weights import MatrixSpec, Projection, Weight, fuse

SHARED_EXPERT = Names(
    up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), down="mlp.shared_expert.down_proj"
)


def read_experts(
    family: Family,
    index: int,
    size: int,
    top_k: int,
    module: str = "mlp.experts",
    router: str = "mlp.gate",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    stacked: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> ExpertsSpec:
    """Experts are stored one by one under `names`, or all in two stacked tensors."""
    count = family.option("num_local_experts", None) or family.config.num_experts
    hidden, module = family.hidden, family.at(index, module)
    all_ups, all_downs = (f"{module}.{name}" for name in stacked)
    if not 0 < top_k <= count:
        raise CheckpointError(f"config.json routes each token to {top_k} of {count} experts.")
    ups, downs = [], []
    for expert in range(count):
        if all_ups in family.stored:
            up = MatrixSpec((Weight(all_ups, (count, 2 * size, hidden), expert),))
            ups.append(fuse(up.split(size, size)))
            downs.append(MatrixSpec((Weight(all_downs, (count, hidden, size), expert),)))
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


class GraniteMoe(Granite):
    def feed_forward(self, index: int) -> Body:
        size, top_k, module = (
            self.config.intermediate_size,
            self.config.num_experts_per_tok,
            "block_sparse_moe",
        )
        if self.at(index, f"{module}.router.layer.weight") not in self.stored:  # as transformers holds them
            return read_experts(self, index, size, top_k, f"{module}.experts", f"{module}.router")
        stacked = ("input_linear.weight", "output_linear.weight")
        return read_experts(self, index, size, top_k, module, f"{module}.router.layer", stacked=stacked)


class QwenExperts(Family):
    """Some layers may be dense, and the others may have an expert that every token takes."""

    def feed_forward(self, index: int) -> Body:
        config = self.config
        if index in self.option("mlp_only_layers", ()) or (index + 1) % self.option("decoder_sparse_step", 1):
            return super().feed_forward(index)
        experts = read_experts(self, index, config.moe_intermediate_size, config.num_experts_per_tok)
        experts = replace(experts, renormalize=self.option("norm_topk_prob", True))
        if not (size := self.option("shared_expert_intermediate_size", 0)):
            return experts
        gate = self.table(self.at(index, "mlp.shared_expert_gate"), 1, self.hidden)
        return replace(experts, shared=(self.mlp(index, size, SHARED_EXPERT), gate))


class Qwen2Moe(QwenExperts, Qwen2):
    def biased(self, name: str) -> bool:
        return self.config.qkv_bias and super().biased(name)


class Qwen3Moe(QwenExperts, Qwen3):
    pass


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
        count = self.config.num_experts
        return tuple(
            MatrixSpec(
                (Weight(name, (count, inputs, outputs), expert, torch.t),),
                (Weight(f"{name}_bias", (count, outputs), expert),),
            )
            for expert in range(count)
        )
