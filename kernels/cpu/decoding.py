"""Turns a step of a panel into operands of the dot instruction, in registers."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from tailrace.kernels.cpu.formats import (
    BFLOAT16,
    FLOAT32,
    INT8_DOT,
    PANEL,
    Format,
    narrow_bfloat16,
    widen_bfloat16,
    widen_float16,
)
from tailrace.kernels.cpu.native import FEATURES, I8, I16, I32, I64, call
from tailrace.kernels.cpu.vector import FLOATS, INTS, LANES, SHORTS, broadcast, constant
from tailrace.kernels.interface.packed import Field, planes

BYTES = ir.VectorType(I8, 4 * LANES)


def read(builder: Any, kind: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [I64(offset)]), kind.as_pointer()), align=1)


def masked(builder: Any, value: Any, mask: int) -> Any:
    return builder.and_(value, constant(value.type, mask))


def shifted(builder: Any, value: Any, left: int) -> Any:
    shift = builder.shl if left > 0 else builder.lshr
    return shift(value, constant(value.type, abs(left)))


def look_up(builder: Any, table: tuple[int, ...], codes: Any) -> Any:
    """Replaces each byte, which is below 16, by its entry."""
    codes = builder.bitcast(codes, BYTES)
    if "avx512bw" in FEATURES:
        found = call(builder, "llvm.x86.avx512.pshuf.b.512", BYTES, BYTES(list(table) * 4), codes)
    elif "avx2" in FEATURES:
        half, lanes = ir.VectorType(I8, 32), ir.VectorType(I32, 32)
        sides = [builder.shuffle_vector(codes, codes, lanes(list(range(at, at + 32)))) for at in (0, 32)]
        sides = [call(builder, "llvm.x86.avx2.pshuf.b", half, half(list(table) * 2), side) for side in sides]
        found = builder.shuffle_vector(*sides, ir.VectorType(I32, 64)(list(range(64))))
    else:
        found = codes
        for code, entry in enumerate(table):
            matches = builder.icmp_unsigned("==", codes, constant(BYTES, code))
            found = builder.select(matches, constant(BYTES, entry), found)
    return builder.bitcast(found, INTS)


class PanelStep(NamedTuple):
    """One step of a segment, for the 16 outputs of half a panel. Inputs count from the step's first."""

    builder: Any
    form: Format
    segment: Any  # its address
    number: Any
    half: int

    def floats(self) -> Iterator[Any]:
        """The weights that meet each 32-bit word of activations."""
        builder, form = self.builder, self.form
        if form.name == "float16":
            yield widen_float16(builder, self.vector(SHORTS, I64(0)))
        elif form.name == "bfloat16" and form.operand == FLOAT32:
            yield shifted(builder, self.vector(INTS, I64(0)), 16)
            yield masked(builder, self.vector(INTS, I64(0)), 0xFFFF0000)
        elif not form.packed:
            yield self.vector(INTS, I64(0))
        elif form.operand == BFLOAT16:
            pairs = ir.VectorType(I32, 2 * LANES)([lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
            values = (builder.bitcast(narrow_bfloat16(builder, value), SHORTS) for value in self.values())
            for even, odd in zip(values, values, strict=True):
                yield builder.bitcast(builder.shuffle_vector(even, odd, pairs), INTS)
        else:
            yield from self.values()

    def integers(self, word: Any) -> list[Any]:
        """Without a dot of bytes, one of 16-bit integers takes the even inputs, then the odd ones."""
        builder, codes = self.builder, self.codes(word)
        if INT8_DOT:
            return [codes]
        return [masked(builder, shifted(builder, codes, bits), 0x00FF00FF) for bits in (0, -8)]

    def vector(self, kind: Any, index: Any) -> Any:
        builder, form, size = self.builder, self.form, LANES * kind.element.width // 8
        offset = builder.add(
            builder.mul(self.number, I64(form.step_bytes)), builder.mul(index, I64(2 * size))
        )
        return read(builder, kind, builder.gep(self.segment, [offset]), form.header_bytes + self.half * size)

    def codes(self, word: Any) -> Any:
        """The stored levels of inputs 4 * word and the next three, as unsigned bytes."""
        builder, first, pieces = self.builder, 0, []
        for bits, lowest in planes(self.form.bits):
            index, place = builder.udiv(word, I64(8 // bits)), builder.urem(word, I64(8 // bits))
            shift = broadcast(builder, builder.trunc(builder.mul(place, I64(bits)), I32))
            piece = builder.lshr(self.vector(INTS, builder.add(index, I64(first))), shift)
            pieces.append(
                masked(builder, shifted(builder, piece, lowest), (2**bits - 1 << lowest) * 0x01010101)
            )
            first += bits
        codes = reduce(builder.or_, pieces)
        return look_up(builder, self.form.table, codes) if self.form.table else codes

    def values(self) -> Iterator[Any]:
        """Each input's weights in float32, as `Packed.dequantize` gives them."""
        builder, form = self.builder, self.form
        for input in range(form.step):
            if input % form.group == 0:
                zero, scale, offset = (self.factor(name, input) for name in ("zero", "scale", "offset"))
            if input % 4 == 0:
                codes = self.codes(I64(input // 4))
            on_top = shifted(builder, codes, 24 - input % 4 * 8)
            if (
                form.name == "float8"
            ):  # as a float32 with the same sign, exponent and mantissa, it is 2**-120 of itself
                bits = masked(builder, builder.ashr(on_top, constant(INTS, 4)), 0x87F00000)
                value = builder.fmul(builder.bitcast(bits, FLOATS), constant(FLOATS, 2.0**120))
            else:
                level = builder.sub(shifted(builder, on_top, -24), constant(INTS, form.zero))
                value = builder.sitofp(level, FLOATS)
            for apply, factor in (builder.fsub, zero), (builder.fmul, scale), (builder.fsub, offset):
                value = value if factor is None else apply(value, factor)
            yield value

    def factor(self, name: str, input: int) -> Any:
        """The scale, offset or zero of this input's group, in float32, or None if the format has none."""
        factors = [self.field(field, input) for field in self.form.fields if field.name == name]
        return reduce(self.builder.fmul, factors) if factors else None

    def field(self, field: Field, input: int) -> Any:
        builder, form = self.builder, self.form
        position = builder.add(builder.mul(self.number, I64(form.step)), I64(input))
        index = I64(0) if field.span == form.span else builder.udiv(position, I64(field.span))
        line = builder.lshr(index, I64(1)) if field.bits == 4 else index
        size = field.dtype.itemsize
        address = builder.gep(self.segment, [builder.mul(line, I64(PANEL * size))])
        kind = ir.VectorType({1: I8, 2: I16, 4: I32}[size], LANES)
        raw = read(builder, kind, address, form.start_of(field) + self.half * LANES * size)
        if field.dtype == torch.float32:
            return builder.bitcast(raw, FLOATS)
        if field.dtype.is_floating_point:
            return (widen_float16 if field.dtype == torch.float16 else widen_bfloat16)(builder, raw)
        integers = (builder.sext if field.dtype == torch.int8 else builder.zext)(raw, INTS)
        if field.bits == 4:
            shift = builder.trunc(builder.shl(builder.and_(index, I64(1)), I64(2)), I32)
            integers = masked(builder, builder.lshr(integers, broadcast(builder, shift)), 15)
        return builder.sitofp(integers, FLOATS)
