"""The register tile behind every matrix product: a few rows of activations times one panel.

One generator serves every row count, format and instruction set. Each output is a single running sum
in order of input, whatever the tile's size, which is what makes results independent of batching.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from math import ceil
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tailrace.kernels.cpu.decoding import PanelStep, read
from tailrace.kernels.cpu.formats import (
    BF16,
    BFLOAT16,
    BLOCK_SLOTS,
    CODE_BYTES,
    CODES,
    FLOAT32,
    FLOAT_FORMATS,
    INT8_DOT,
    PANEL,
    Format,
)
from tailrace.kernels.cpu.functions import times_two_to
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
    broadcast,
    fma,
    load,
    shuffle,
    store,
)

FORMATS: dict[str, Format] = {}  # by the name of their tile
WIDE = FLOAT_FORMATS[torch.float32]
TILE_ROWS = 12 if AVX512 else 6
WIDEN = 0  # as a number of rows, makes a tile write its weights to `out` in the widened format
WIDEN_ROWS = 16  # this many rows repay converting a panel once, rather than in every tile
LINE = 64  # bytes


# (address, stride, pages): segment i lies i strides from the address, or pages[i] if that is not null.
Segments: TypeAlias = Annotated[Any, types.Tuple([types.int64, types.int64, numba_type(Ints)])]

Cells: TypeAlias = list[list[Any]]  # a variable for each row and half of the panel


class Arguments(NamedTuple):
    """What `run_tile` takes after the tile's address."""

    rows: int
    segments: int
    x: Address
    x_stride: int  # bytes between a row's slots
    weights: Segments
    ahead: Segments  # weights to prefetch meanwhile
    ahead_step: int  # bytes to prefetch per line of weights: tiles that share a panel share the work
    out: Floats  # [rows, PANEL]
    out_stride: int
    resume: int  # whether to go on from the sums in `out`


FIELDS = [numba_type(annotation) for annotation in Arguments.__annotations__.values()]


def tile_rows(form: Format) -> int:
    """As many as leave registers for the operands."""
    if form.packed and widens(form):
        return 2  # more repay widening the panel
    if AVX512:
        return TILE_ROWS // 2 if form.operand == CODES else TILE_ROWS
    return TILE_ROWS if form == WIDE else TILE_ROWS - 1


def widened(form: Format) -> Format:
    """The format whose weights are this one's operands, and so give the same sums."""
    return {FLOAT32: WIDE, BFLOAT16: FLOAT_FORMATS[torch.bfloat16]}.get(form.operand, form)


def widens(form: Format) -> bool:
    return widened(form) != form


@primitive
def prefetch(builder: Any, address: Floats) -> None:
    """Into the first-level cache: on Zen 5 one row streams up to 13% faster than from the second."""
    byte = builder.bitcast(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(3), I32(1))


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


def advance(builder: Any, address: Any, count: Any, size: Any) -> Any:
    return builder.gep(address, [builder.mul(count, size)])


def locate(builder: Any, index: Any, segments: Any) -> Any:
    base, stride, pages = cgutils.unpack_tuple(builder, segments)
    place = cgutils.alloca_once_value(builder, index)
    with builder.if_then(cgutils.is_not_null(builder, pages)):
        builder.store(builder.sext(builder.load(builder.gep(pages, [index])), I64), place)
    return advance(builder, builder.inttoptr(base, I8.as_pointer()), builder.load(place), stride)


def add_dots(builder: Any, form: Format, sums: Cells, weights: Sequence[Any], words: Any) -> None:
    """Multiplies each half's weights by every row's word of activations."""
    for row, own in enumerate(sums):
        word = broadcast(builder, read(builder, I32, words, row * form.slot_bytes))
        for cell, operand in zip(own, weights, strict=True):
            builder.store(dot(builder, form, builder.load(cell), operand, word), cell)


def add_floats(builder: Any, form: Format, totals: Cells, steps: list[PanelStep], inputs: Any) -> None:
    for index, weights in enumerate(zip(*(step.floats() for step in steps), strict=True)):
        add_dots(builder, form, totals, weights, builder.gep(inputs, [I64(4 * index)]))


def words_between(builder: Any, first: int, end: int) -> Iterator[Any]:
    """Unrolled only for the dot of bytes: LLVM reorders a run of the longer form, and spills its operands."""
    if INT8_DOT:
        yield from map(I64, range(first, end))
    else:
        with cgutils.for_range(builder, I64(end), start=I64(first)) as loop:
            yield loop.index


def add_codes(builder: Any, form: Format, totals: Cells, steps: list[PanelStep], slot: Any) -> None:
    """A group's integer sums are exact. They join the totals with the scales of both sides."""

    def trailer(row: int, kind: Any, index: int) -> Any:
        offset = row * form.slot_bytes + form.depth * CODE_BYTES + 4 * index
        return broadcast(builder, read(builder, kind, slot, offset))

    for group, input in enumerate(range(0, form.depth, form.group)):
        starts = [trailer(row, I32, 1 + 2 * group) if form.zero else INTS(None) for row in range(len(totals))]
        sums = [[cgutils.alloca_once_value(builder, start) for _ in steps] for start in starts]
        for word in words_between(builder, input // 4, (input + form.group) // 4):
            words = advance(builder, slot, word, I64(4 * CODE_BYTES))
            for index, weights in enumerate(zip(*(step.integers(word) for step in steps), strict=True)):
                add_dots(builder, form, sums, weights, builder.gep(words, [I64(4 * index)]))
        for half, step in enumerate(steps):
            zero, scale, offset = (step.factor(name, input) for name in ("zero", "scale", "offset"))
            offsets = [] if offset is None else [offset]
            offsets += [] if zero is None else [builder.fmul(zero, scale)]
            for row, own in enumerate(totals):
                both = trailer(row, F32, 0)
                if scale is not None:
                    both = (
                        times_two_to(builder, scale, both)
                        if form.shares_mantissas
                        else builder.fmul(scale, both)
                    )
                part = builder.sitofp(builder.load(sums[row][half]), FLOATS)
                total = fma(builder, part, both, builder.load(own[half]))
                for offset in offsets:
                    total = fma(builder, offset, trailer(row, F32, 2 + 2 * group), total)
                builder.store(total, own[half])


def convert_totals(builder: Any, form: Format, totals: Cells, slot: Any, number: Any) -> None:
    last = builder.icmp_unsigned("==", builder.urem(number, I64(BLOCK_SLOTS)), I64(BLOCK_SLOTS - 1))
    with builder.if_then(last):
        for row, own in enumerate(totals):
            conversion = broadcast(builder, read(builder, F32, slot, (row + 1) * form.slot_bytes - 4))
            for total in own:
                builder.store(builder.fmul(builder.load(total), conversion), total)


def emit_tile(builder: Any, form: Format, rows: int, halves: list[int], given: Arguments) -> None:
    totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in halves] for _ in range(rows)]
    cells = [
        (
            totals[row][index],
            builder.gep(advance(builder, given.out, I64(row), given.out_stride), [I64(half * LANES)]),
        )
        for row, (index, half) in product(range(rows), enumerate(halves))
    ]
    with builder.if_then(cgutils.is_not_null(builder, given.resume)):
        for total, target in cells:
            builder.store(load(builder, target), total)

    steps, x = form.span // form.step, builder.inttoptr(given.x, I8.as_pointer())
    lines = ceil(form.segment_bytes / (steps * LINE))  # that each step prefetches
    with cgutils.for_range(builder, given.segments) as segment:
        slots = advance(builder, x, builder.mul(segment.index, I64(form.span // form.depth)), given.x_stride)
        weights, upcoming = (locate(builder, segment.index, place) for place in (given.weights, given.ahead))
        with cgutils.for_range(builder, I64(steps)) as step:
            for line in range(lines):
                index = builder.add(builder.mul(step.index, I64(lines)), I64(line))
                prefetch(builder, advance(builder, upcoming, index, given.ahead_step))
            stride = given.x_stride if form.packed else I64(form.slot_bytes // steps)
            current = [PanelStep(builder, form, weights, step.index, half) for half in halves]
            add = add_codes if form.operand == CODES else add_floats
            inputs = advance(builder, slots, step.index, stride)
            add(builder, form, totals, current, inputs)
            if form.shares_mantissas:
                number = builder.add(builder.mul(segment.index, I64(steps)), step.index)
                convert_totals(builder, form, totals, inputs, number)

    for total, target in cells:
        store(builder, target, builder.load(total))


def emit_widening(builder: Any, form: Format, given: Arguments) -> None:
    """The segments lie side by side, whatever their stride says."""
    panel = builder.inttoptr(builder.extract_value(given.weights, 0), I8.as_pointer())
    steps, words = form.span // form.step, form.step // widened(form).step
    with (
        cgutils.for_range(builder, given.segments) as segment,
        cgutils.for_range(builder, I64(steps)) as step,
    ):
        weights = advance(builder, panel, segment.index, I64(form.segment_bytes))
        done = builder.add(builder.mul(segment.index, I64(steps)), step.index)
        target = advance(builder, given.out, done, I64(words * PANEL))
        for half in range(2):
            for word, operand in enumerate(PanelStep(builder, form, weights, step.index, half).floats()):
                place = builder.gep(target, [I64(word * PANEL + half * LANES)])
                store(builder, place, builder.bitcast(operand, FLOATS))


@intrinsic(prefer_literal=True)
def dispatch(typing_context: Any, name: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        form = FORMATS[name.literal_value]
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

    return types.void(name, arguments), emit


@cache
def tile_for(form: Format) -> Native:
    name = f"{form.name}_{hashlib.sha256(repr(form).encode()).hexdigest()[:16]}"
    FORMATS[name] = form

    def tile(arguments: Any) -> None:
        dispatch(name, arguments)

    tile.__qualname__ += f"_{name}"  # its symbol, and its file in the cache
    return Native(tile, types.void(types.CPointer(types.Tuple(FIELDS))))


def run_tile(builder: Any, address: Any, *arguments: Any) -> None:
    """Calls a tile from compiled code, which leaves out the builder."""
    # Numba's C wrapper would copy stack arguments with one wide load, which waits for all earlier stores.
    record = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, arguments))
    call_address(builder, address, record)


define(run_tile, types.void(types.int64, *FIELDS), run_tile)
