"""The register tile behind every matrix product: a few rows of activations times one panel.

One generator serves every row count, format and instruction set. Each output is a single running sum
in order of input, whatever the tile's size, which is what makes results independent of batching.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tailrace.kernels.cpu.formats import (
    BF16,
    BFLOAT16,
    CODE_BYTES,
    CODES,
    FLOAT32,
    FLOAT_FORMATS,
    INT8_DOT,
    MXFP4,
    PANEL,
    QUANTIZED_FORMATS,
    Format,
    widen_bfloat16,
    widen_float16,
)
from tailrace.kernels.cpu.native import (
    F32,
    FEATURES,
    I8,
    I16,
    I32,
    I64,
    Address,
    Floats,
    Ints,
    Native,
    call,
    call_address,
    primitive,
    signature_of,
)
from tailrace.kernels.cpu.vector import (
    FLOATS,
    INTS,
    LANES,
    SHORTS,
    broadcast,
    constant,
    fma,
    load,
    shuffle,
    store,
)

FORMATS = [*FLOAT_FORMATS.values(), *QUANTIZED_FORMATS.values(), MXFP4]
# Vectors of running sums that fit in registers, beside the operands. Without AVX-512 a tile takes
# the two halves of its panel one after the other.
SUMS, TILE_ROWS = (24, 12) if "avx512f" in FEATURES else (5, 5)
LINE = 64  # bytes


def read(builder: Any, kind: Any, address: Any, offset: int = 0) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [I64(offset)]), kind.as_pointer()), align=1)


def decode(builder: Any, form: Format, step: Any, half: int) -> list[Any]:
    """One step's weights for 16 outputs, as operands of `dot`: one for each word of activations."""

    def masked(value: Any, mask: int) -> Any:
        return builder.and_(value, constant(value.type, mask))

    def shifted(value: Any, shift: Callable[..., Any], bits: int) -> Any:
        return shift(value, constant(value.type, bits))

    lane_bytes = form.step * form.bits // 8
    raw = read(builder, INTS if lane_bytes == 4 else SHORTS, step, half * LANES * lane_bytes)
    if form.name == "float16":
        return [widen_float16(builder, raw)]
    if (
        form.name == "mxfp4"
    ):  # as a float16 with the same sign, exponent and mantissa, a code is 2**-14 of itself
        on_top = [shifted(raw, builder.shl, 12 - 4 * nibble) for nibble in range(4)]
        return [widen_float16(builder, masked(shifted(code, builder.ashr, 3), 0x8E00)) for code in on_top]
    if form.name == "bfloat16" and form.operand == FLOAT32:
        return [shifted(raw, builder.shl, 16), masked(raw, 0xFFFF0000)]
    words = [raw]
    if form.name == "int4":
        words = [masked(shifted(raw, builder.lshr, bits), 0x0F0F0F0F) for bits in (0, 4)]
    if form.operand == CODES and not INT8_DOT:
        words = [masked(shifted(word, builder.lshr, bits), 0x00FF00FF) for word in words for bits in (0, 8)]
    return words


def dot(builder: Any, form: Format, sums: Any, weights: Any, word: Any) -> Any:
    """Adds the products of each lane's weights with one 32-bit word of activations."""

    def both_as(lane: Any, per_word: int) -> list[Any]:
        return [builder.bitcast(side, ir.VectorType(lane, LANES * per_word)) for side in (weights, word)]

    if form.operand == FLOAT32:
        return fma(builder, *both_as(F32, 1), sums)
    if form.operand == BFLOAT16:
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *both_as(BF16, 2))
    if INT8_DOT:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, *both_as(I8, 4))
    products = builder.mul(*(builder.sext(side, ir.VectorType(I32, 2 * LANES)) for side in both_as(I16, 2)))
    even, odd = (shuffle(builder, products, list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def emit_tile(builder: Any, form: Format, rows: int, halves: list[int], given: Any) -> None:
    steps, step_bytes = form.depth // form.step, PANEL * form.step * form.bits // 8
    lines = step_bytes // LINE
    scaled = form.operand == CODES or form.has_scales  # registers then hold one segment's sums at a time
    cells = [(row, half) for row in range(rows) for half in halves]
    sums = {cell: cgutils.alloca_once(builder, INTS if form.operand == CODES else FLOATS) for cell in cells}

    def advance(address: Any, count: Any, size: Any) -> Any:
        return builder.gep(address, [builder.mul(count, size)])

    def locate(base: Any, index: Any, stride: Any, table: Any = None) -> Any:
        place = cgutils.alloca_once_value(builder, index)
        if table is not None:
            with builder.if_then(cgutils.is_not_null(builder, table)):
                builder.store(builder.sext(builder.load(builder.gep(table, [index])), I64), place)
        return advance(builder.inttoptr(base, I8.as_pointer()), builder.load(place), stride)

    def target(row: int, half: int) -> Any:
        return builder.gep(advance(given.out, I64(row), given.out_stride), [I64(half * LANES)])

    def prefetch(start: Any, line: Any) -> None:
        address = advance(start, line, given.ahead_step)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    def trailer(slots: Any, row: int, kind: Any, offset: int) -> Any:
        offset += row * form.slot_bytes + form.depth * CODE_BYTES
        return broadcast(builder, read(builder, kind, slots, offset))

    if scaled:
        for cell in cells:
            store(builder, target(*cell), FLOATS(None))
    else:  # the sums start at zero
        with builder.if_then(cgutils.is_not_null(builder, given.resume)):
            for cell in cells:
                builder.store(load(builder, target(*cell)), sums[cell])

    with cgutils.for_range(builder, given.segments) as segment:
        slots = locate(given.x, segment.index, given.x_stride)
        weights = locate(given.panel, segment.index, given.stride, given.pages)
        upcoming = locate(given.ahead, segment.index, given.ahead_stride, given.ahead_pages)
        for row, half in cells if scaled else []:
            start = trailer(slots, row, I32, 4) if form.operand == CODES else FLOATS(None)
            builder.store(start, sums[row, half])

        with cgutils.for_range(builder, I64(steps)) as step:
            here = advance(weights, step.index, I64(step_bytes))
            decoded = {half: decode(builder, form, here, half) for half in halves}
            words = len(decoded[halves[0]])
            inputs = advance(slots, step.index, I64(4 * words))
            for line in range(lines):
                prefetch(upcoming, builder.add(builder.mul(step.index, I64(lines)), I64(line)))
            for word, (row, half) in product(range(words), cells):
                value = broadcast(builder, read(builder, I32, inputs, row * form.slot_bytes + 4 * word))
                before = builder.load(sums[row, half])
                builder.store(dot(builder, form, before, decoded[half][word], value), sums[row, half])

        if form.has_scales:
            prefetch(upcoming, I64(steps * lines))
        for row, half in cells if scaled else []:
            part, scale = builder.load(sums[row, half]), constant(FLOATS, 2.0**14)
            if form.operand == CODES:
                part, scale = builder.sitofp(part, FLOATS), trailer(slots, row, F32, 0)
            if form.has_scales:
                stored = read(builder, SHORTS, weights, steps * step_bytes + 2 * LANES * half)
                scale = builder.fmul(scale, widen_bfloat16(builder, stored))
            store(builder, target(row, half), fma(builder, part, scale, load(builder, target(row, half))))

    for cell in [] if scaled else cells:
        store(builder, target(*cell), builder.load(sums[cell]))


@primitive
def run_tile(
    builder: Any,
    tile: Address,
    rows: int,
    segments: int,
    x: Address,
    x_stride: int,  # bytes between segments, as are the next two strides
    panel: Address,
    stride: int,
    pages: Ints,  # if not null, segment i lies pages[i] strides into the panel
    ahead: Address,  # weights to prefetch meanwhile, found in the same way
    ahead_stride: int,
    ahead_pages: Ints,
    ahead_step: int,  # bytes to prefetch per line of weights: tiles that share a panel share the work
    out: Floats,  # [rows, PANEL]
    out_stride: int,
    resume: int,  # whether to go on from the sums in `out`; for float formats only
) -> None:
    source = (panel, stride, pages, ahead, ahead_stride, ahead_pages, ahead_step)
    call_address(builder, tile, rows, segments, x, x_stride, *source, out, out_stride, resume)


Arguments = namedtuple("Arguments", list(inspect.signature(run_tile).parameters)[2:])  # type: ignore[misc]
SIGNATURE = signature_of(run_tile, skip=2)


@intrinsic(prefer_literal=True)
def dispatch(typing_context: Any, index: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = Arguments(*cgutils.unpack_tuple(builder, values[1]))
        end = builder.append_basic_block()
        switch = builder.switch(given[0], end)
        for rows in range(1, TILE_ROWS + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(I64(rows), builder.block)
            for halves in [[0, 1]] if 2 * rows <= SUMS else [[0], [1]]:
                emit_tile(builder, FORMATS[index.literal_value], rows, halves, given)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(index, arguments), emit


@cache
def tile_for(form: Format) -> Native:
    index = FORMATS.index(form)

    def tile(*arguments: Any) -> None:
        dispatch(index, arguments)

    return Native(tile, types.void(types.StarArgTuple(SIGNATURE.args)))
