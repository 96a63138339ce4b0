"""Random operands for the tests of the kernels."""

import torch

from tailrace.kernels.interface import Activation, Attention, Batch, Matrix, Mxfp4, Norm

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
]


def sliced(rows, columns):
    return torch.randn(rows, columns + 7)[:, 3 : 3 + columns]


def matrix(outputs, inputs):
    return Matrix(torch.randn(inputs, outputs).T / inputs**0.5, torch.randn(outputs))


def mxfp4(outputs, inputs):
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    exponents = torch.randint(120, 125, (outputs, inputs // 32), dtype=torch.uint8)
    return Matrix(Mxfp4(codes, exponents), torch.randn(outputs))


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
