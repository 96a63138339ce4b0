"""Packed weights of any scheme with random values, for checking a back end."""

from math import ceil

import torch

from tailrace.kernels.interface.packed import Packed, Scales, Scheme


def random_packed(scheme: Scheme, outputs: int, inputs: int) -> Packed:
    """Its products with unit noise are of about unit size. The inputs must fill whole blocks."""

    def scales(name: str, size: float) -> Scales | None:
        fields = [field for field in scheme.fields if field.name == name]
        if not fields:
            return None
        floats, *integers = fields
        numbers = (torch.rand(outputs, ceil(inputs / floats.span)) + 0.5) * size / inputs**0.5
        if not integers:
            return Scales(numbers.to(floats.dtype))
        bits = integers[0].bits
        multipliers = torch.randint(2**bits, (outputs, groups)).to(torch.int8)
        return Scales((numbers / 2**bits).to(floats.dtype), multipliers, bits)

    group = min([inputs, *(field.span for field in scheme.fields)])
    groups, size = ceil(inputs / group), 1 / max(scheme.table or [2**scheme.bits / 2])
    codes = torch.randint(2**scheme.bits, (outputs, inputs), dtype=torch.uint8)
    if scheme.dtype.is_floating_point:
        codes[codes & 127 == 127] = 0  # NaN
    zeros = torch.randint(2**scheme.bits, (outputs, groups), dtype=torch.uint8)
    return Packed(
        codes.view(scheme.dtype),
        scheme.bits,
        group,
        scales("scale", size) or Scales((torch.rand(outputs, 1) + 0.5) * size / inputs**0.5),
        scales("offset", 1),
        zeros if any(field.name == "zero" for field in scheme.fields) else scheme.zero,
        scheme.table,
    )
