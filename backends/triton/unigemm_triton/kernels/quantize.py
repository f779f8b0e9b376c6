"""Kernels that find scales and quantize."""

from typing import Any, NamedTuple

import triton.language as tl

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import (
    Matrix,
    Operand,
    block_cols,
    find_elements,
    find_tile,
    load,
    load_by_block,
    load_scales,
    overlap,
    store,
)
from unigemm_triton.kernels.numbers import round_to_integer


class Levels(NamedTuple):
    """What a quantized dtype offers. All are constants."""

    integer: Any
    lowest: Any
    highest: Any
    symmetric_top: Any  # the code, less the zero point, that the largest magnitude maps to
    symmetric: Any
    least_scale: Any


@jit
def _greater(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@jit
def _greatest(x: tl.tensor, BY_ROW: tl.constexpr) -> tl.tensor:
    """The maximum of each row or of all, which a NaN makes NaN."""
    x = tl.reduce(x, 1, _greater, keep_dims=True)
    if not BY_ROW:
        x = tl.reduce(x, 0, _greater, keep_dims=True)
    return x


@jit
def _scale_for(reach: tl.tensor, target: Operand, levels: Levels) -> tl.tensor:
    """The scale, as it is stored, for a block's largest magnitude or, unless symmetric, for the width of its range."""
    STEPS: tl.constexpr = levels.symmetric_top if levels.symmetric else levels.highest - levels.lowest
    scale = tl.div_rn(reach, tl.full(reach.shape, STEPS, tl.float32))
    scale = tl.where(reach == 0, 1, _greater(scale, tl.full(reach.shape, levels.least_scale, tl.float32)))
    return scale.to(target.scale.pointer.dtype.element_ty).to(tl.float32)


@jit
def _store_codes(
    x: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    values: Matrix,
    levels: Levels,
    place: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    size: tl.tuple,
) -> None:
    x, scale = tl.broadcast(x, scale)
    codes = tl.div_rn(x, scale)
    if levels.integer:
        codes = round_to_integer(round_to_integer(codes, -512.0, 512.0) + zero, levels.lowest, levels.highest)
    store(values, place, rows, cols, size, codes)


@jit
def quantize_blocks(
    source: Matrix,
    target: Operand,
    levels: Levels,
    batch_shape: tl.tuple,
    size: tl.tuple,
    block: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BY_ROW: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finds the range of one block, or with BY_ROW of each row in it, and writes its scale, zero point and values.

    The values may be absent. If `levels` is None, the least value goes to the scale and the greatest to the zero.
    """
    overlap(OVERLAP)
    down, across = tl.maximum(tl.cdiv(size[0], block[0]), 1), tl.maximum(tl.cdiv(size[1], block[1]), 1)
    place, tile = find_tile(batch_shape, down, across, WIDE)
    top, left = tile // across * block[0], tile % across * block[1]
    end = tl.minimum(top + block[0], size[0]), tl.minimum(left + block[1], size[1])
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]

    above, below = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for row in range(top, end[0], ROWS):
        for col in range(left, end[1], COLS):
            x = load(source, place, row + rows, col + cols, end).to(tl.float32)
            above, below = _greater(above, x), _greater(below, -x)
    high, low = _greatest(above, BY_ROW), -_greatest(below, BY_ROW)

    if levels is None:
        scale, zero = low, high
    else:
        scale = _scale_for(_greater(high, -low) if levels.symmetric else high - low, target, levels)
        if levels.symmetric:
            zero = tl.full(high.shape, 0 if target.zero.pointer is None else 8, tl.float32)
        else:
            steps = round_to_integer(tl.div_rn(low, scale), -512.0, 512.0)
            zero = round_to_integer(tl.where(scale == scale, levels.lowest - steps, 0), levels.lowest, levels.highest)
    origin = tl.zeros((1, 1), tl.int32)
    if BY_ROW:
        grid_rows, grid_size = top + rows, (size[0], across)
    else:
        grid_rows, grid_size = tile // across + origin, (down, across)
    store(target.scale, place, grid_rows, tile % across + origin, grid_size, scale)
    if target.zero.pointer is not None:
        store(target.zero, place, grid_rows, tile % across + origin, grid_size, zero)

    if target.elements.pointer is not None:
        for row in range(top, end[0], ROWS):
            for col in range(left, end[1], COLS):
                x = load(source, place, row + rows, col + cols, end).to(tl.float32)
                _store_codes(x, scale, zero, target.elements, levels, place, row + rows, col + cols, end)


@jit
def quantize_few_rows(
    source: Matrix,
    target: Operand,
    levels: Levels,
    size: tl.tuple,
    ROW: tl.constexpr,
    PART: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Gives each row of at most ROW a symmetric scale, with the least delay, since a product is waiting.

    Each block of threads reads a whole row at once to find the scale, and divides only one PART of it.
    """
    parts, origin = tl.cdiv(size[1], PART), tl.zeros((1, 1), tl.int32)
    row, part = tl.program_id(0) // parts + origin, tl.program_id(0) % parts
    cols = part * PART + tl.arange(0, PART)[None, :]
    overlap(OVERLAP)
    whole = load(source, (0,), row, tl.arange(0, ROW)[None, :], size)
    x = whole if PART == ROW else load(source, (0,), row, cols, size)
    scale = _scale_for(_greatest(tl.abs(whole.to(tl.float32)), True), target, levels)
    _store_codes(x.to(tl.float32), scale, 0.0, target.elements, levels, (0,), row, cols, size)
    store(target.scale, (0,), row, part + origin, (size[0], 1), scale)


@jit
def quantize_by_scales(
    source: Matrix,
    target: Operand,
    levels: Levels,
    factor: tl.tensor,
    batch_shape: tl.tuple,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Quantizes with the scales and zero points that are in `target` already, or with `factor` as the one scale."""
    overlap(OVERLAP)
    place, rows, first = find_elements(batch_shape, size, ROWS, COLS, WIDE)
    cols, scale, zero = first + tl.arange(0, COLS)[None, :], factor, 0.0
    if target.scale.pointer is not None:
        scale = load_scales(target, place, rows, block_cols(target, first, COLS), size, tl.float32)
    if target.zero.pointer is not None:
        at = block_cols(target, first, COLS)
        zero = load_by_block(target.zero, place, rows, at, size, target.block_rows, target.block_cols).to(tl.float32)
    x = load(source, place, rows, cols, size).to(tl.float32)
    _store_codes(x, scale, zero, target.elements, levels, place, rows, cols, size)
