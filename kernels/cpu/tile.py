"""The register tile behind every matrix product: a few rows of activations times one panel.

One generator serves every row count, format and instruction set. Each output is a single running sum
in order of input, whatever the tile's size, which is what makes results independent of batching.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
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
    AVX512,
    F32,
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
    define,
    numba_type,
    primitive,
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
WIDE = FLOAT_FORMATS[torch.float32]
TILE_ROWS = 12 if AVX512 else 6
WIDEN = 0  # as a number of rows, makes a tile write its weights to `out` in the WIDE format
WIDEN_ROWS = 16  # this many rows repay converting a panel once, rather than in every tile
LINE = 64  # bytes


# (address, stride, pages): segment i lies i strides from the address, or pages[i] if that is not null.
Segments: TypeAlias = Annotated[Any, types.Tuple([types.int64, types.int64, numba_type(Ints)])]


class Arguments(NamedTuple):
    """What `run_tile` takes after the tile's address."""

    rows: int
    segments: int
    x: Address
    x_stride: int  # bytes between segments
    weights: Segments
    ahead: Segments  # weights to prefetch meanwhile
    ahead_step: int  # bytes to prefetch per line of weights: tiles that share a panel share the work
    out: Floats  # [rows, PANEL]
    out_stride: int
    resume: int  # whether to go on from the sums in `out`


FIELDS = [numba_type(annotation) for annotation in Arguments.__annotations__.values()]


def tile_rows(form: Format) -> int:
    """As many as leave registers for the operands."""
    if AVX512:
        return TILE_ROWS // 2 if form.scaled else TILE_ROWS
    return TILE_ROWS if form == WIDE else TILE_ROWS - 1


def widens(form: Format) -> bool:
    """Whether a tile converts each weight to float32, and so gives the same sums as on a WIDE copy."""
    return form.bits == 16 and form.operand == FLOAT32


@primitive
def prefetch(builder: Any, address: Floats) -> None:
    """Into the first-level cache: on Zen 5 one row streams up to 13% faster than from the second."""
    byte = builder.bitcast(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(3), I32(1))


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


def emit_tile(builder: Any, form: Format, rows: int, halves: list[int], given: Arguments) -> None:
    steps, step_bytes = form.depth // form.step, PANEL * form.step * form.bits // 8
    lines = step_bytes // LINE
    cells = list(product(range(rows), halves))
    totals = sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
    if form.scaled:  # each segment has sums of its own, which join the totals with its scale
        sums = {
            cell: cgutils.alloca_once(builder, INTS if form.operand == CODES else FLOATS) for cell in cells
        }

    def advance(address: Any, count: Any, size: Any) -> Any:
        return builder.gep(address, [builder.mul(count, size)])

    def locate(index: Any, base: Any, stride: Any, pages: Any = None) -> Any:
        place = cgutils.alloca_once_value(builder, index)
        if pages is not None:
            with builder.if_then(cgutils.is_not_null(builder, pages)):
                builder.store(builder.sext(builder.load(builder.gep(pages, [index])), I64), place)
        return advance(builder.inttoptr(base, I8.as_pointer()), builder.load(place), stride)

    def target(row: int, half: int) -> Any:
        return builder.gep(advance(given.out, I64(row), given.out_stride), [I64(half * LANES)])

    def trailer(slots: Any, row: int, kind: Any, offset: int) -> Any:
        offset += row * form.slot_bytes + form.depth * CODE_BYTES
        return broadcast(builder, read(builder, kind, slots, offset))

    with builder.if_then(cgutils.is_not_null(builder, given.resume)):
        for cell in cells:
            builder.store(load(builder, target(*cell)), totals[cell])

    with cgutils.for_range(builder, given.segments) as segment:
        slots = locate(segment.index, given.x, given.x_stride)
        weights = locate(segment.index, *cgutils.unpack_tuple(builder, given.weights))
        upcoming = locate(segment.index, *cgutils.unpack_tuple(builder, given.ahead))
        for row, half in cells if form.scaled else []:
            start = trailer(slots, row, I32, 4) if form.operand == CODES else FLOATS(None)
            builder.store(start, sums[row, half])

        with cgutils.for_range(builder, I64(steps)) as step:
            here = advance(weights, step.index, I64(step_bytes))
            decoded = {half: decode(builder, form, here, half) for half in halves}
            words = len(decoded[halves[0]])
            inputs = advance(slots, step.index, I64(4 * words))
            for line in range(lines):
                index = builder.add(builder.mul(step.index, I64(lines)), I64(line))
                prefetch(builder, advance(upcoming, index, given.ahead_step))
            for word, (row, half) in product(range(words), cells):
                value = broadcast(builder, read(builder, I32, inputs, row * form.slot_bytes + 4 * word))
                before = builder.load(sums[row, half])
                builder.store(dot(builder, form, before, decoded[half][word], value), sums[row, half])

        if form.has_scales:
            prefetch(builder, advance(upcoming, I64(steps * lines), given.ahead_step))
        for row, half in cells if form.scaled else []:
            part, scale = builder.load(sums[row, half]), constant(FLOATS, 2.0**14)
            if form.operand == CODES:
                part, scale = builder.sitofp(part, FLOATS), trailer(slots, row, F32, 0)
            if form.has_scales:
                stored = read(builder, SHORTS, weights, steps * step_bytes + 2 * LANES * half)
                scale = builder.fmul(scale, widen_bfloat16(builder, stored))
            builder.store(fma(builder, part, scale, builder.load(totals[row, half])), totals[row, half])

    for cell in cells:
        store(builder, target(*cell), builder.load(totals[cell]))


def emit_widening(builder: Any, form: Format, given: Arguments) -> None:
    source = builder.inttoptr(builder.extract_value(given.weights, 0), I8.as_pointer())
    with cgutils.for_range(builder, builder.mul(given.segments, I64(form.depth // form.step))) as step:
        inputs = builder.mul(step.index, I64(form.step * PANEL))
        here, target = builder.gep(source, [builder.add(inputs, inputs)]), builder.gep(given.out, [inputs])
        for half in range(2):
            for word, weights in enumerate(decode(builder, form, here, half)):
                place = builder.gep(target, [I64(word * PANEL + half * LANES)])
                store(builder, place, builder.bitcast(weights, FLOATS))


@intrinsic(prefer_literal=True)
def dispatch(typing_context: Any, index: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        form = FORMATS[index.literal_value]
        given = Arguments(*cgutils.unpack_tuple(builder, builder.load(values[1]), len(FIELDS)))
        end = builder.append_basic_block()
        switch = builder.switch(given.rows, end)
        for rows in range(WIDEN if widens(form) else 1, tile_rows(form) + 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(I64(rows), builder.block)
            if rows == WIDEN:
                emit_widening(builder, form, given)
            elif AVX512 or rows <= 2:
                emit_tile(builder, form, rows, [0, 1], given)
            else:  # the registers hold sums for only half a panel
                emit_tile(builder, form, rows, [0], given)
                emit_tile(builder, form, rows, [1], given)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(index, arguments), emit


@cache
def tile_for(form: Format) -> Native:
    index = FORMATS.index(form)

    def tile(arguments: Any) -> None:
        dispatch(index, arguments)

    return Native(tile, types.void(types.CPointer(types.Tuple(FIELDS))))


def run_tile(builder: Any, address: Any, *arguments: Any) -> None:
    """Calls a tile from compiled code, which leaves out the builder."""
    # Numba's C wrapper would copy stack arguments with one wide load, which waits for all earlier stores.
    record = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, arguments))
    call_address(builder, address, record)


define(run_tile, types.void(types.int64, *FIELDS), run_tile)
