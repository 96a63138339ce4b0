"""Random operands for the tests of the kernels."""

from dataclasses import replace

import torch

from tailrace.kernels.interface import Activation, Attention, Batch, Matrix, Norm, Transform
from tailrace.kernels.interface.packed import Field, Scheme
from tailrace.kernels.interface.samples import random_packed
from tailrace.models.formats.mxfp4 import DOUBLED_VALUES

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


def scheme(bits, *fields, zero=0, table=None, dtype=torch.uint8):
    return Scheme(dtype, bits, zero, table, fields)


def floats(span, name="scale", dtype=torch.float16):
    return Field(name, dtype, span, 8 * dtype.itemsize)


def blocks(group, name="scale", bits=8):
    return floats(256, name), Field(name, torch.int8, group, bits)


# Each type as its checkpoints have it.
PACKED_TYPES = {
    "Q4_0": scheme(4, floats(32), zero=8),
    "Q5_1": scheme(5, floats(32), floats(32, "offset")),
    "Q8_0": scheme(8, floats(32), dtype=torch.int8),
    "Q2_K": scheme(2, *blocks(16, bits=4), *blocks(16, "offset", bits=4)),
    "Q3_K": scheme(3, *blocks(16), zero=4),
    "Q4_K": scheme(4, *blocks(32), *blocks(32, "offset")),
    "Q6_K": scheme(6, *blocks(16), zero=32),
    "MXFP4": scheme(4, floats(32, dtype=torch.bfloat16), table=DOUBLED_VALUES),
    "GPTQ": scheme(4, Field("zero", torch.uint8, 128, 8), floats(128)),
    "GPTQ by channel": scheme(8, Field("zero", torch.uint8, 1 << 20, 8), floats(1 << 20)),
    "W8A8": scheme(8, dtype=torch.int8),
    "FP8": scheme(8, floats(128, dtype=torch.float32), dtype=torch.float8_e4m3fn),
    "FP8 by channel": scheme(8, dtype=torch.float8_e4m3fn),
}


def packed(kind, outputs, inputs):
    """GPTQ comes with act-order."""
    weight = random_packed(PACKED_TYPES[kind], outputs, inputs)
    return replace(weight, transform=Transform(torch.randperm(inputs).int())) if kind == "GPTQ" else weight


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
