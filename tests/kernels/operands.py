"""Random operands for the tests of the kernels."""

import math

import torch

from tailrace.kernels.interface import Activation, Attention, Batch, Matrix, Norm, Packed, Scales, Transform
from tailrace.kernels.interface.quantize import DOUBLED_E2M1

CPU = torch.device("cpu")
ACTIVATIONS = [
    Activation("identity"),
    Activation("silu", gated=True),
    Activation("gelu"),
    Activation("gelu_tanh", gated=True),
    Activation("relu"),
    Activation("sigmoid"),
    Activation("soft_cap", limit=3.0),
    Activation("clamped_swiglu", gated=True, limit=1.5),
    Activation("tanh"),
]


def sliced(rows, columns):
    return torch.randn(rows, columns + 7)[:, 3 : 3 + columns]


def matrix(outputs, inputs):
    return Matrix(torch.randn(inputs, outputs).T / inputs**0.5, torch.randn(outputs))


def random_packed(
    outputs,
    inputs,
    bits,
    group,
    floats=torch.float16,
    multipliers=0,
    offsets=False,
    codes=torch.uint8,
    **options,
):
    """Scales have `multipliers` bits under a float for 256 inputs. A group of 0 is the whole row."""
    group = group or inputs
    groups = math.ceil(inputs / group)

    def scales(size):
        numbers = (torch.rand(outputs, inputs // 256 if multipliers else groups) + 0.5) * size / inputs**0.5
        if not multipliers:
            return Scales(numbers.to(floats))
        integers = torch.randint(2**multipliers, (outputs, groups)).to(torch.int8)
        return Scales((numbers / 2**multipliers).to(floats), integers, multipliers)

    raw = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    raw[(raw & 127 == 127) & codes.is_floating_point] = 0  # NaN
    if options.get("zero") == "each":
        options["zero"] = torch.randint(2**bits, (outputs, groups), dtype=torch.uint8)
    if options.pop("ordered", False):
        options["transform"] = Transform(torch.randperm(inputs).int())
    return Packed(
        raw.view(codes), bits, group, scales(2 / 2**bits), scales(1) if offsets else None, **options
    )


# Each type as its checkpoints have it.
PACKED_TYPES = {
    "Q4_0": {"bits": 4, "group": 32, "zero": 8},
    "Q5_1": {"bits": 5, "group": 32, "offsets": True},
    "Q8_0": {"bits": 8, "group": 32, "codes": torch.int8},
    "Q2_K": {"bits": 2, "group": 16, "multipliers": 4, "offsets": True},
    "Q3_K": {"bits": 3, "group": 16, "multipliers": 8, "zero": 4},
    "Q4_K": {"bits": 4, "group": 32, "multipliers": 6, "offsets": True},
    "Q6_K": {"bits": 6, "group": 16, "multipliers": 8, "zero": 32},
    "MXFP4": {"bits": 4, "group": 32, "floats": torch.bfloat16, "table": DOUBLED_E2M1},
    "GPTQ": {"bits": 4, "group": 128, "zero": "each", "ordered": True},
    "GPTQ by channel": {"bits": 8, "group": 0, "zero": "each"},
    "W8A8": {"bits": 8, "group": 0, "floats": torch.float32, "codes": torch.int8},
    "FP8": {"bits": 8, "group": 128, "floats": torch.float32, "codes": torch.float8_e4m3fn},
    "FP8 by channel": {"bits": 8, "group": 0, "floats": torch.float32, "codes": torch.float8_e4m3fn},
}


def packed(kind, outputs, inputs):
    return random_packed(outputs, inputs, **PACKED_TYPES[kind])


def ragged_batch(spans, tables, padding=0):
    """Each span is a sequence's (first position, end position). Its page table is in group 1."""
    positions = [position for span in spans for position in range(*span)] + [0] * padding
    owners = [index for index, span in enumerate(spans) for _ in range(*span)] + [-1] * padding
    lengths = [end - start for start, end in spans] + [0] * padding
    page_tables = torch.zeros(2, len(lengths), max(map(len, tables)), dtype=torch.int32)
    for index, table in enumerate(tables):
        page_tables[1, index, : len(table)] = torch.tensor(table)
    positions = torch.tensor(positions, dtype=torch.int32)
    starts = torch.tensor([0, *lengths]).cumsum(0).int()
    owners = torch.tensor(owners, dtype=torch.int32)
    return Batch(positions * 0, positions, positions + 3, owners, starts, page_tables, max(lengths))


def attention_layer(heads, kv_heads, head_size, rotated=0, normed=False, sinks=False, **options):
    angles = torch.rand(400, rotated // 2) * 6
    norms = [Norm(torch.randn(head_size), 1e-3) if normed else None for _ in range(3)]
    return Attention(
        heads,
        kv_heads,
        head_size,
        head_size**-0.5,
        group=1,
        rotary=torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None,
        sinks=torch.randn(heads) if sinks else None,
        **dict(zip(["query_norm", "key_norm", "value_norm"], norms, strict=True)),
        **options,
    )
