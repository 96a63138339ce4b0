"""Rotary positions: from a config's RoPE parameters to a table of cosines and sines."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tailrace.models.errors import CheckpointError

# "dynamic" only departs from the default past the model's context, which is never served.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor
    magnitude: float = 1.0
    reach: int = 0  # the context that YaRN stretches to, which configs often leave unstated
    switch: int | None = None
    long_frequencies: Tensor | None = None

    def table(self, positions: int) -> Tensor:
        """One row per position. Under LongRoPE, the long rows follow the first `switch` short ones."""
        angles = torch.outer(torch.arange(min(positions, self.switch or positions)).float(), self.frequencies)
        if self.long_frequencies is not None and positions > len(angles):
            angles = torch.cat([angles, torch.outer(torch.arange(positions).float(), self.long_frequencies)])
        table = torch.empty(len(angles), 2, len(self.frequencies))
        table[:, 0] = angles.cos()
        table[:, 1] = angles.sin_()
        return table.flatten(1).mul_(self.magnitude)


def read_rotary(config: Any, layer_type: str, head_size: int) -> Rotary:
    by_type = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if by_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in ROPE_TYPES:
        raise CheckpointError(f"RoPE of type {kind!r} is not supported (only {', '.join(ROPE_TYPES)}).")
    if kind == "default":
        rotated = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        if rotated + rotated % 2 > head_size:
            raise CheckpointError(
                f"config.json rotates {rotated} columns, in pairs, of heads of size {head_size}."
            )
        return Rotary(1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated))

    def scaled(length: int | None = None) -> tuple[Tensor, float]:
        return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type if by_type else None)

    original = parameters.get("original_max_position_embeddings")
    if kind == "longrope":
        return Rotary(*scaled(), switch=original, long_frequencies=scaled(original + 1)[0])
    return Rotary(*scaled(), reach=int(original * (parameters["factor"] or 1)) if kind == "yarn" else 0)
