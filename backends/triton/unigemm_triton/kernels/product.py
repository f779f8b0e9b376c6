"""The portable product, with its epilogue. It computes the transpose, d.T = b.T @ a.T.

The weights are then the left operand, which matrix units take from registers, where 4-bit codes are decoded.
"""

from typing import Any, NamedTuple

import triton.language as tl

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import (
    Matrix,
    Operand,
    find_elements,
    find_tile,
    load,
    load_by_block,
    load_scales,
    load_values,
    overlap,
    store,
)
from unigemm_triton.kernels.groups import find_group
from unigemm_triton.kernels.numbers import widen

# Neighbouring blocks share this many tiles of the right operand, which then stay in the cache.
_BAND = tl.constexpr(8)


class Epilogue(NamedTuple):
    """`d = out_factor * out_scale * activation(alpha * sums + beta * c + bias)`. Parts may be absent."""

    d: Any
    alpha: Any
    c: Any
    beta: Any
    bias: Any
    bias_block: Any  # (1, -1) or (-1, 1), as the bias runs down or across
    activation: Any
    out_scale: Any
    out_factor: Any


@jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation of a float32 or float64 tile. NaN stays NaN."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu_tanh":
        # 0.5 * (1 + tanh(y)) is sigmoid(2 * y), which does not cancel for negative x.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return x


@jit
def finish(x: tl.tensor, end: Epilogue, place: tl.tuple, rows: tl.tensor, cols: tl.tensor, size: tl.tuple) -> None:
    """Applies the epilogue to a tile of scaled sums, in their own type, and stores it."""
    x *= end.alpha
    if end.c.pointer is not None:
        x += end.beta * widen(load(end.c, place, rows, cols, size), x.dtype)
    if end.bias.pointer is not None:
        x += widen(load_by_block(end.bias, place, rows, cols, size, end.bias_block[0], end.bias_block[1]), x.dtype)
    x = activate(x, end.activation)
    if end.out_scale.pointer is not None:
        x *= widen(load_by_block(end.out_scale, place, rows, cols, size, -1, -1), x.dtype)
    if end.out_factor is not None:
        x *= end.out_factor
    store(end.d, place, rows, cols, size, x)


@jit
def product(
    left: Operand,
    right: Operand,
    end: Epilogue,
    batch_shape: tl.tuple,
    offsets: Matrix,
    counts: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    admission: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    LEFT_TYPE: tl.constexpr,
    RIGHT_TYPE: tl.constexpr,
    SUM_TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    FAST: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`left` is [height, k] and `right` is [k, width]. No scale or zero point changes within DEPTH of k.

    With `offsets`, the columns come in groups, and `counts` has how many, and the most tiles that they can take.
    """
    GROUPED: tl.constexpr = offsets.pointer is not None
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLS)
    if GROUPED:
        across = counts[1]
    place, tile = find_tile(batch_shape, down, across, WIDE)
    band_start = tile // (_BAND * down) * _BAND
    band_width = tl.minimum(across - band_start, _BAND)
    tile -= band_start * down
    overlap(OVERLAP, admission)
    rows = (tile // band_width * ROWS + tl.arange(0, ROWS))[:, None]
    if GROUPED:
        group, first_col, width = find_group(offsets, counts[0], width, band_start + tile % band_width, COLS)
        place, cols = (group,), (first_col + tl.arange(0, COLS))[None, :]
        if (group == counts[0]) | (width == 0):
            store(end.d, place, rows, cols, (height, width), tl.zeros((ROWS, COLS), end.alpha.dtype))
            return
    else:
        cols = ((band_start + tile % band_width) * COLS + tl.arange(0, COLS))[None, :]

    LEFT_INSIDE: tl.constexpr = left.scale.pointer is not None and left.block_cols > 0
    RIGHT_INSIDE: tl.constexpr = right.scale.pointer is not None and right.block_rows > 0
    SCALED_INSIDE: tl.constexpr = LEFT_INSIDE or RIGHT_INSIDE
    TOTAL_TYPE: tl.constexpr = tl.float32 if SCALED_INSIDE and SUM_TYPE.is_int() else SUM_TYPE
    if SLICES == 1:
        slices = 0
        total = tl.zeros((ROWS, COLS), TOTAL_TYPE)
    else:
        slices = tl.arange(0, SLICES)[:, None, None] * DEPTH
        total = tl.zeros((SLICES, ROWS, COLS), TOTAL_TYPE)
    # Triton prefetches only what goes into the dot, so each step's scales are asked for in the step before.
    at = slices + tl.zeros((1, 1), k.dtype)
    if LEFT_INSIDE:
        left_scales = load_by_block(left.scale, place, rows, at, (height, k), left.block_rows, left.block_cols)
    if RIGHT_INSIDE:
        right_scales = load_by_block(right.scale, place, at, cols, (k, width), right.block_rows, right.block_cols)
    for start in tl.range(0, k, SLICES * DEPTH):
        first = start + slices
        w = load_values(left, place, rows, first, (height, k), DEPTH, LEFT_TYPE)
        x = widen(load(right.elements, place, first + tl.arange(0, DEPTH)[:, None], cols, (k, width)), RIGHT_TYPE)
        if SCALED_INSIDE:
            part = tl.dot(w, x, input_precision=PRECISION, out_dtype=SUM_TYPE).to(TOTAL_TYPE)
            at += SLICES * DEPTH
            if LEFT_INSIDE:
                part *= widen(left_scales, TOTAL_TYPE)
                left_scales = load_by_block(left.scale, place, rows, at, (height, k), left.block_rows, left.block_cols)
            if RIGHT_INSIDE:
                part *= widen(right_scales, TOTAL_TYPE)
                right_scales = load_by_block(
                    right.scale, place, at, cols, (k, width), right.block_rows, right.block_cols
                )
            total += part
        elif LEFT_TYPE.is_fp8() and not FAST:
            # Hopper keeps only about 14 bits of a running fp8 sum, unless it is promoted like this.
            total = tl.dot(w, x, total, max_num_imprecise_acc=DEPTH)
        else:
            total = tl.dot(w, x, total, input_precision=PRECISION, out_dtype=SUM_TYPE)
    if SLICES > 1:
        total = tl.sum(total, 0)

    sums = total.to(end.alpha.dtype)
    if left.scale.pointer is not None and not LEFT_INSIDE:
        sums *= load_scales(left, place, rows, cols, (height, k), sums.dtype)
    if right.scale.pointer is not None and not RIGHT_INSIDE:
        sums *= load_scales(right, place, rows, cols, (k, width), sums.dtype)
    finish(sums, end, place, rows, cols, (height, width))


@jit
def epilogue(
    sums: Matrix,
    left: Operand,
    right: Operand,
    end: Epilogue,
    batch_shape: tl.tuple,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finishes the sums of another kernel. Of `left` and `right` it reads only the scales."""
    place, rows, first = find_elements(batch_shape, size, ROWS, COLS, WIDE)
    overlap(OVERLAP)
    cols = first + tl.arange(0, COLS)[None, :]
    x = load(sums, place, rows, cols, size).to(end.alpha.dtype)
    if left.scale.pointer is not None:
        x *= load_scales(left, place, rows, cols, size, x.dtype)
    if right.scale.pointer is not None:
        x *= load_scales(right, place, rows, cols, size, x.dtype)
    finish(x, end, place, rows, cols, size)
