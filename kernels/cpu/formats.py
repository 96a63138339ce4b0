"""How weights, and the activations that meet them, lie in memory.

A matrix is cut into panels of PANEL outputs, and a panel into segments of `span` inputs. A segment is a
header with each field's numbers for those inputs, then a series of steps. A step of floats holds, for each
output, the few inputs that one load brings in. Cached keys and values are panels too.

A step of codes holds runs of 32 inputs. A run of b-bit codes is b 32-bit words for each output: those of
its widest plane first. A plane's word holds several sets of four codes, the first in each byte's low bits.

Activations are [slots, rows, slot bytes], so that a tile finds all its rows at fixed offsets.
"""

from math import lcm
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from tailrace.kernels.cpu.native import (
    FEATURES,
    I8,
    I16,
    I32,
    I64,
    Address,
    Shorts,
    call,
    floats_at,
    inlined,
    primitive,
    shorts_at,
)
from tailrace.kernels.cpu.vector import FLOATS, INTS, LANES, SHORTS, Vector, broadcast, constant, store
from tailrace.kernels.interface.packed import ROTATION, Field, Scheme

PANEL = 2 * LANES
DEPTH = 32  # inputs per slot; a page of the cache is one segment
BLOCK_SLOTS = 4  # see `Format.shares_mantissas`
BF16_DOT = "avx512bf16" in FEATURES
INT8_DOT = "avx512vnni" in FEATURES
# What a number is stored as. CODES are 8-bit integers, in CODE_BYTES each.
FLOAT32, BFLOAT16, FLOAT16, CODES = range(4)
CODE_BYTES = 1 if INT8_DOT else 2
HALVES = ir.VectorType(ir.HalfType(), LANES)


class BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BF16 = BFloatType()


class Format(NamedTuple):
    name: str
    bits: int  # per weight
    step: int  # inputs per step
    depth: int = DEPTH  # inputs per slot
    span: int = DEPTH  # inputs per segment
    operand: int = FLOAT32  # how activations are stored
    zero: int = 0  # levels are stored with this added, since the dot takes them unsigned
    table: tuple[int, ...] | None = None
    fields: tuple[Field, ...] = ()

    @property
    def packed(self) -> bool:
        return self.bits <= 8

    @property
    def group(self) -> int:
        """The inputs of a slot that share all their factors."""
        return min([self.depth, *(field.span for field in self.fields)])

    @property
    def shares_mantissas(self) -> bool:
        """Whether the activations' scales in a block of slots differ only by powers of two.

        Those are applied without the multipliers, which the dots keep busy. Totals are then in units of the
        block's mantissa, and are converted to the next block's at its end. A short last block has 1.
        """
        return (
            INT8_DOT and self.operand == CODES and self.bits < 8 and bool(self.fields) and self.group == DEPTH
        )

    def bytes_of(self, field: Field) -> int:
        return PANEL * self.span // field.span * field.bits // 8

    def start_of(self, field: Field) -> int:
        return sum(map(self.bytes_of, self.fields[: self.fields.index(field)]))

    @property
    def header_bytes(self) -> int:
        return sum(map(self.bytes_of, self.fields))

    @property
    def step_bytes(self) -> int:
        return PANEL * self.step * self.bits // 8

    @property
    def segment_bytes(self) -> int:
        return self.header_bytes + self.span // self.step * self.step_bytes

    @property
    def slot_bytes(self) -> int:
        """After CODES come their scale and, for each group, -sum * zero and -sum * scale.

        Under a shared mantissa the scale is given as its exponent, and the slot ends with the conversion.
        """
        if self.operand == CODES:
            return self.depth * CODE_BYTES + 4 + 8 * self.depth // self.group + 4 * self.shares_mantissas
        return self.depth * (2 if self.operand == BFLOAT16 else 4)


FLOAT_FORMATS = {
    torch.float32: Format("float32", 32, step=1),
    torch.bfloat16: Format("bfloat16", 16, step=2, operand=BFLOAT16 if BF16_DOT else FLOAT32),
    torch.float16: Format("float16", 16, step=1),
}
STORAGE = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}


def packed_format(scheme: Scheme, rotated: bool, dtype: torch.dtype) -> Format:
    """Integer codes meet 8-bit activations, except that float32 leaves a checkpoint's product unrounded."""
    floating = scheme.dtype.is_floating_point
    exact = floating or (dtype == torch.float32 and not rotated)
    # The rotation evens out the inputs that it mixes, so one scale serves them all.
    depth = ROTATION if rotated and scheme.dtype == torch.int8 and not scheme.fields else DEPTH
    return Format(
        "float8" if floating else f"int{scheme.bits}",
        scheme.bits,
        step=depth,
        depth=depth,
        span=lcm(depth, *(field.span * (2 if field.bits == 4 else 1) for field in scheme.fields)),
        operand=FLOAT_FORMATS[dtype].operand if exact else CODES,
        zero=128 if scheme.table else scheme.zero + 128 * (scheme.dtype == torch.int8),
        table=scheme.table and tuple(level + 128 for level in scheme.table),
        fields=scheme.fields,
    )


def widen_bfloat16(builder: Any, shorts: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(shorts, INTS), constant(INTS, 16)), FLOATS)


def widen_float16(builder: Any, shorts: Any) -> Any:
    return builder.fpext(builder.bitcast(shorts, HALVES), FLOATS)


def narrow_bfloat16(builder: Any, value: Any) -> Any:
    """Rounds to nearest, ties to even."""
    if BF16_DOT:
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BF16, LANES), value)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
    bits = builder.add(bits, builder.add(odd, constant(INTS, 0x7FFF)))
    return builder.trunc(builder.lshr(bits, constant(INTS, 16)), SHORTS)


@primitive
def store_bfloat16(builder: Any, target: Shorts, value: Vector) -> None:
    narrow = narrow_bfloat16(builder, value)
    builder.store(narrow, builder.bitcast(target, narrow.type.as_pointer()), align=2)


@primitive
def store_float16(builder: Any, target: Shorts, value: Vector) -> None:
    builder.store(builder.fptrunc(value, HALVES), builder.bitcast(target, HALVES.as_pointer()), align=2)


@primitive
def read_short(builder: Any, source: Shorts, storage: int) -> Vector:
    shorts = broadcast(builder, builder.load(source))
    brain = builder.icmp_signed("==", storage, I64(BFLOAT16))
    return builder.select(brain, widen_bfloat16(builder, shorts), widen_float16(builder, shorts))


@primitive
def store_codes(builder: Any, target: Address, rounded: Vector) -> None:
    codes = builder.fptosi(rounded, INTS)
    if not INT8_DOT:  # the 16-bit dot takes the even inputs of a step, then the odd ones
        order = [lane & ~3 | (0, 2, 1, 3)[lane & 3] for lane in range(LANES)]
        codes = builder.shuffle_vector(codes, codes, ir.VectorType(I32, LANES)(order))
    narrow = builder.trunc(codes, ir.VectorType(I8 if INT8_DOT else I16, LANES))
    builder.store(narrow, builder.inttoptr(target, narrow.type.as_pointer()), align=1)


@inlined
def store_as(storage: int, target: Address, index: int, value: Vector) -> None:
    if storage == BFLOAT16:
        store_bfloat16(shorts_at(target) + index, value)
    elif storage == FLOAT16:
        store_float16(shorts_at(target) + index, value)
    else:
        store(floats_at(target) + index, value)


@inlined
def store_slot(operand: int, slot: Address, left: Vector, right: Vector) -> None:
    if operand == BFLOAT16:
        store_bfloat16(shorts_at(slot), left)
        store_bfloat16(shorts_at(slot) + LANES, right)
    else:
        store(floats_at(slot), left)
        store(floats_at(slot) + LANES, right)


@inlined
def panel_index(storage: int, input: int, output: int) -> int:
    """Where a float format keeps one weight of a panel."""
    if storage == BFLOAT16:
        return (input & ~1) * PANEL + 2 * output + (input & 1)
    return input * PANEL + output
