"""Sixteen float32 lanes as a Numba type. LLVM splits them into the registers that the CPU has."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_cast, models, register_model

from tailrace.kernels.cpu.native import F32, I16, I32, I64, Floats, call, define, inlined, primitive

LANES = 16
FLOATS, INTS, SHORTS, FLAGS = (ir.VectorType(lane, LANES) for lane in (F32, I32, I16, ir.IntType(1)))


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any):
        super().__init__(manager, kind, FLOATS)


VECTOR = VectorType()
Vector: TypeAlias = Annotated[Any, VECTOR]
Mask: TypeAlias = Annotated[Any, types.uint16]  # a bit per lane


@inlined
def ceiling_division(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return shuffle(builder, first, [0] * LANES)


@lower_cast(types.Number, VectorType)
def number_to_vector(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return broadcast(builder, context.cast(builder, value, source, types.float32))


def define_operator(name: str, emit: Callable[..., Any], result: Any = VECTOR) -> None:
    define(getattr(operator, name), result(VECTOR, VECTOR), emit, lambda *sides: VECTOR in sides)


def comparison(relation: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.bitcast(builder.fcmp_ordered(relation, left, right), I16)


for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    define_operator(name, getattr(ir.IRBuilder, instruction))
    define_operator(f"i{name}", getattr(ir.IRBuilder, instruction))
for name, relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    define_operator(name, comparison(relation), types.uint16)


@primitive
def splat(builder: Any, value: Vector) -> Vector:
    return value


@primitive
def fma(builder: Any, left: Vector, right: Vector, addend: Vector) -> Vector:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, addend)


@primitive
def maximum(builder: Any, left: Vector, right: Vector) -> Vector:
    """The right side where either is NaN, which is one instruction on x86."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@primitive
def minimum(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@primitive
def absolute(builder: Any, value: Vector) -> Vector:
    return call(builder, "llvm.fabs.v16f32", FLOATS, value)


@primitive
def where(builder: Any, mask: Mask, chosen: Vector, other: Vector) -> Vector:
    return builder.select(builder.bitcast(mask, FLAGS), chosen, other)


@primitive
def first_lanes(builder: Any, count: int) -> Mask:
    """The count may be negative or past LANES."""
    lanes = INTS(list(range(LANES)))
    return builder.bitcast(
        builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32))), I16
    )


@primitive
def lowest_lane(builder: Any, mask: Mask) -> int:
    return builder.zext(builder.cttz(mask, ir.IntType(1)(0)), I64)


@primitive
def first(builder: Any, value: Vector) -> float:
    return builder.extract_element(value, I32(0))


def swap_lanes(builder: Any, value: Any, distance: int) -> Any:
    return shuffle(builder, value, [lane ^ distance for lane in range(LANES)])


def fold(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    for distance in (8, 4, 2, 1):
        value = combine(builder, value, swap_lanes(builder, value, distance))
    return first(builder, value)


@primitive
def total(builder: Any, value: Vector) -> float:
    return fold(builder, value, ir.IRBuilder.fadd)


@primitive
def largest(builder: Any, value: Vector) -> float:
    return fold(builder, value, maximum)


@primitive
def load(builder: Any, source: Floats) -> Vector:
    return builder.load(builder.bitcast(source, FLOATS.as_pointer()), align=4)


@primitive
def store(builder: Any, target: Floats, value: Vector) -> None:
    builder.store(value, builder.bitcast(target, FLOATS.as_pointer()), align=4)


@primitive
def load_some(builder: Any, source: Floats, count: int) -> Vector:
    """Reads no more than `count` values, and gives zeros for the rest."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            all_lanes, whole_block = load(builder, source), builder.block
        with part:
            mask = builder.bitcast(first_lanes(builder, count), FLAGS)
            some = call(builder, "llvm.masked.load.v16f32.p0", FLOATS, source, I32(4), mask, FLOATS(None))
            part_block = builder.block
    result = builder.phi(FLOATS)
    result.add_incoming(all_lanes, whole_block)
    result.add_incoming(some, part_block)
    return result


@primitive
def store_some(builder: Any, target: Floats, value: Vector, count: int) -> None:
    # Masked stores are slow without AVX-512, so whole vectors avoid them.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            store(builder, target, value)
        with part:
            mask = builder.bitcast(first_lanes(builder, count), FLAGS)
            call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, target, I32(4), mask)
