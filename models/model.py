"""A loaded model: its stacks, its head and its caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from tailrace.kernels.interface import Attention, Batch, Kernels
from tailrace.models.spec import AttentionSpec, Mixer, ModelSpec, NormSpec, PoolingSpec, find
from tailrace.models.stack import Caches, Parameters, Stack
from tailrace.models.weights import Projection


@dataclass(frozen=True, eq=False)
class Model:
    spec: ModelSpec
    kernels: Kernels
    parameters: Parameters
    adapter_digests: tuple[bytes, ...] = ()

    def forward(self, batch: Batch, caches: Caches) -> Tensor:
        """Fills the caches, and returns the hidden states of the rows that the batch names."""
        return Stack(self.spec.stack, self.kernels, self.parameters, batch, caches).forward()

    def logits(self, hidden: Tensor) -> Tensor:
        assert isinstance(self.spec.head, Projection)
        return self.kernels.linear(hidden, self.parameters.linears[self.spec.head], float32=True)

    def pool(self, batch: Batch, caches: Caches) -> Tensor:
        """One vector for each text of the batch, whose outputs name the first row that each one pools."""
        head, kernels, parameters = self.spec.head, self.kernels, self.parameters
        assert isinstance(head, PoolingSpec) and batch.outputs is not None
        if head.modes in (("first",), ("last",)):  # then no other row needs the last feed-forward
            x = self.forward(batch, caches)
        else:
            hidden = self.forward(replace(batch, outputs=None), caches)
            pooled = [kernels.pool(hidden, mode, batch.outputs, batch.starts[1:]) for mode in head.modes]
            x = kernels.join(pooled) if len(pooled) > 1 else pooled[0]
        for layer in head.layers:
            if isinstance(layer, NormSpec):
                x = kernels.norm(x, parameters.norms[layer])
            else:
                x = kernels.linear(x, parameters.linears[layer], float32=True)
        return x

    def encode(self, batch: Batch, caches: Caches) -> Tensor:
        """Runs the encoder, and stores the keys and values that each cross attention makes of its result."""
        assert self.spec.encoder
        encoder = Stack(self.spec.encoder, self.kernels, self.parameters, replace(batch, outputs=None), {})
        hidden = encoder.forward()
        for spec, mixer in self.parameters.mixers.items():
            if isinstance(spec, AttentionSpec) and isinstance(mixer, Attention) and spec.source:
                self.kernels.store(encoder.linear(hidden, spec.source), mixer, caches[spec], batch)
        return hidden

    @cached_property
    def cache_groups(self) -> list[list[Mixer]]:
        """For each page table, the mixers that have a cache of their own."""
        groups: dict[int, list[Mixer]] = {}
        for spec, mixer in self.parameters.mixers.items():
            borrows = isinstance(spec, AttentionSpec) and spec.borrows_from is not None
            if mixer.cache_kind != "none" and not borrows:
                groups.setdefault(mixer.group, []).append(spec)
        return list(groups.values())

    def page_bytes(self, spec: Mixer) -> int:
        mixer = self.parameters.mixers[spec]
        if isinstance(mixer, Attention):
            return self.kernels.page_bytes(mixer)
        return self.kernels.new_state(mixer, 1).nbytes

    def new_caches(self, pages_per_group: Sequence[int]) -> Caches:
        """A layer that borrows another's keys and values gets the same tensor."""
        caches = {}
        for group, pages in zip(self.cache_groups, pages_per_group, strict=True):
            for spec in group:
                mixer = self.parameters.mixers[spec]
                if isinstance(mixer, Attention):
                    caches[spec] = self.kernels.new_cache(mixer, pages)
                else:
                    caches[spec] = self.kernels.new_state(mixer, pages)
        for spec in find(self.spec.stack, AttentionSpec):
            if spec.borrows_from is not None:
                caches[spec] = caches[next(find(self.spec.stack.layers[spec.borrows_from], AttentionSpec))]
        return caches
