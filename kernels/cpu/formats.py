"""How weights, and the activations that meet them, lie in memory.

A matrix is cut into panels of PANEL outputs, and a panel into segments of `depth` inputs. A segment
is a series of steps; a step holds, for each output, the few inputs that one load brings in. Cached
keys and values are panels too. Activations are [segments, rows, slot bytes], so that a tile finds
all its rows at fixed offsets.
"""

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
from tailrace.kernels.interface.packed import ROTATION
from tailrace.kernels.interface.quantize import INT4_GROUP, MXFP4_GROUP

PANEL = 2 * LANES
DEPTH = 32  # of the float formats; a page of the cache is one segment
BF16_DOT = "avx512bf16" in FEATURES
INT8_DOT = "avx512vnni" in FEATURES
# What a number is stored as. CODES are integers of CODE_BYTES, followed by a scale and an offset.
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
    depth: int = DEPTH
    operand: int = FLOAT32  # how activations are stored
    zero: int = 0  # integer weights are stored with this added, since the dot takes them unsigned

    @property
    def has_scales(self) -> bool:
        """Whether a segment ends with a bfloat16 scale for each output."""
        return self.bits == 4

    @property
    def scaled(self) -> bool:
        return self.has_scales or self.operand == CODES

    @property
    def segment_bytes(self) -> int:
        return PANEL * (self.depth * self.bits // 8 + 2 * self.has_scales)

    @property
    def slot_bytes(self) -> int:
        if self.operand == CODES:
            return self.depth * CODE_BYTES + 8
        return self.depth * (2 if self.operand == BFLOAT16 else 4)


FLOAT_FORMATS = {
    torch.float32: Format("float32", 32, step=1),
    torch.bfloat16: Format("bfloat16", 16, step=2, operand=BFLOAT16 if BF16_DOT else FLOAT32),
    torch.float16: Format("float16", 16, step=1),
}
STORAGE = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
QUANTIZED_FORMATS = {
    "int8": Format("int8", 8, step=4, depth=ROTATION, operand=CODES, zero=128),
    "int4": Format("int4", 4, step=8, depth=INT4_GROUP, operand=CODES, zero=8),
}
MXFP4 = Format("mxfp4", 4, step=4, depth=MXFP4_GROUP)


def widen_bfloat16(builder: Any, shorts: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(shorts, INTS), constant(INTS, 16)), FLOATS)


def widen_float16(builder: Any, shorts: Any) -> Any:
    return builder.fpext(builder.bitcast(shorts, HALVES), FLOATS)


@primitive
def store_bfloat16(builder: Any, target: Shorts, value: Vector) -> None:
    if BF16_DOT:
        narrow = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BF16, LANES), value)
    else:  # round to nearest, ties to even
        bits = builder.bitcast(value, INTS)
        odd = builder.and_(builder.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
        bits = builder.add(bits, builder.add(odd, constant(INTS, 0x7FFF)))
        narrow = builder.trunc(builder.lshr(bits, constant(INTS, 16)), SHORTS)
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
