"""Elementary functions and activations on vectors, to float32 accuracy."""

import math
from typing import Any, get_args, get_type_hints

from tailrace.kernels.cpu.native import AVX512, I16, I32, call, inlined, primitive
from tailrace.kernels.cpu.vector import (
    FLOATS,
    INTS,
    Vector,
    absolute,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from tailrace.kernels.interface import Activation

ACTIVATIONS = get_args(get_type_hints(Activation)["kind"])
IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH, SOFT_CAP, CLAMPED_SWIGLU = range(len(ACTIVATIONS))

LOG2_E = math.log2(math.e)


def clamp_and_floor(builder: Any, x: Any) -> tuple[Any, Any]:
    x = maximum(builder, constant(FLOATS, -127.0), x)
    return x, call(builder, "llvm.floor.v16f32", FLOATS, x)


@primitive
def fraction(builder: Any, x: Vector) -> Vector:
    """x - floor(x), and 0 for minus infinity."""
    if AVX512:
        return call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, I32(9), x, I16(-1), I32(4))
    return builder.fsub(*clamp_and_floor(builder, x))


@primitive
def times_two_to(builder: Any, value: Vector, x: Vector) -> Vector:
    """value * 2 ** floor(x)."""
    if AVX512:
        return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, value, x, x, I16(-1), I32(4))
    exponent = builder.add(builder.fptosi(clamp_and_floor(builder, x)[1], INTS), constant(INTS, 127))
    return builder.fmul(value, builder.bitcast(builder.shl(exponent, constant(INTS, 23)), FLOATS))


@primitive
def nearest_exponent(builder: Any, value: Vector) -> Vector:
    """The n that puts value / 2**n between sqrt(1/2) and sqrt(2)."""
    from_root_half = builder.sub(builder.bitcast(value, INTS), constant(INTS, 0x3F3504F3))
    return builder.sitofp(builder.ashr(from_root_half, constant(INTS, 23)), FLOATS)


@inlined
def exp2(x: Vector) -> Vector:
    """For x up to 127. Exactly 1 at 0, and exactly 0 far below it."""
    rest = fraction(x)
    series = fma(fma(fma(0.0018671307, rest, 0.00901702896), rest, 0.0557999141), rest, 0.24016445)
    return times_two_to(fma(fma(series, rest, 0.693151312), rest, 1.0), x)


@inlined
def exp(x: Vector) -> Vector:
    return exp2(minimum(126.0, x * LOG2_E))


@inlined
def log(x: Vector) -> Vector:
    exponent = nearest_exponent(x)
    mantissa = times_two_to(x, 0.0 - exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)  # log(m) = 2 atanh(ratio)
    square = ratio * ratio
    series = fma(fma(fma(fma(2 / 9, square, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(exponent, math.log(2), series * ratio)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def tanh(x: Vector) -> Vector:
    square = x * x  # near zero the general form cancels
    series = x * fma(fma(fma(-17 / 315, square, 2 / 15), square, -1 / 3), square, 1.0)
    return where(square < 0.04, series, fma(2.0, sigmoid(x + x), -1.0))


@inlined
def normal_cdf(x: Vector) -> Vector:
    """From Abramowitz and Stegun's formula 7.1.26 for erf."""
    t = 1.0 / fma(absolute(x), 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(fma(fma(1.061405429, t, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * t * series * exp(-0.5 * x * x)
    return where(x < 0.0, tail, 1.0 - tail)


@inlined
def activate(x: Vector, up: Vector, kind: int, limit: float) -> Vector:
    """The activation of x, times `up`."""
    if kind == SILU:
        x = x * sigmoid(x)
    elif kind == GELU:
        x = x * normal_cdf(x)
    elif kind == GELU_TANH:
        x = x * sigmoid(x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
    elif kind == RELU:
        x = maximum(0.0, x)
    elif kind == SIGMOID:
        x = sigmoid(x)
    elif kind == TANH:
        x = tanh(x)
    elif kind == SOFT_CAP:
        x = limit * tanh(x / limit)
    elif kind == CLAMPED_SWIGLU:
        x, up = minimum(limit, x), maximum(-limit, minimum(limit, up)) + 1.0
        x = x * sigmoid(1.702 * x)
    return x * up
