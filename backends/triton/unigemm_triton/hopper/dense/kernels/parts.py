"""Splits float32 into narrow parts, and multiplies natively where the parts would not do. See docs/dense.md.

A line is a row of a or a column of b. For each step of k, a line of the target holds each part's values in turn.
"""

import triton.language as tl

from unigemm_triton.hopper.dense import variants
from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import Matrix, find_elements, find_tile, first_element, load, overlap

_STEP = tl.constexpr(variants.BOX_ROW_BYTES // 2)
_LOW_PART_FACTOR = tl.constexpr(variants.LOW_PART_FACTOR)
_LARGEST = tl.constexpr(2.0**48)  # no sum of products of smaller elements overflows
_LEAST_ELEMENT = tl.constexpr(2.0**-60)  # what tensor cores cut off below 2**-149 is then nothing beside a product
_LEAST_PEAK = tl.constexpr(2.0**-48)  # the product of two scales is then normal


@jit
def _store_parts(
    target: Matrix, place: tl.tuple, lines: tl.tensor, ks: tl.tensor, size: tl.tuple, parts: tl.tuple
) -> None:
    """The last step is filled with zeros."""
    along = ks // _STEP * (len(parts) * _STEP) + ks % _STEP
    pointers = first_element(target, place) + lines * target.row_stride + along
    inside = (lines < size[0]) & (ks < tl.cdiv(size[1], _STEP) * _STEP)
    for part in tl.static_range(len(parts)):
        tl.store(pointers + part * _STEP, parts[part], inside)


@jit
def _raise_if_any(unfit: tl.tensor, found: tl.tensor) -> None:
    tl.store(unfit, 1, tl.max(found.to(tl.int32)) > 0)


@jit
def split_in_three(
    source: Matrix,
    target: Matrix,
    unfit: tl.tensor,
    batch_shape: tl.tuple,
    size: tl.tuple,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Three bfloat16 whose sum is exactly the element. An element out of range raises `unfit`."""
    overlap(True)
    place, lines, first = find_elements(batch_shape, size, LINES, DEPTH, WIDE)
    ks = first + tl.arange(0, DEPTH)[None, :]
    x = load(source, place, lines, ks, size)
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    _store_parts(target, place, lines, ks, size, (high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)))
    _raise_if_any(unfit, ~((x == 0) | ((tl.abs(x) >= _LEAST_ELEMENT) & (tl.abs(x) < _LARGEST))))


@jit
def split_in_two(
    source: Matrix,
    target: Matrix,
    scales: Matrix,
    unfit: tl.tensor,
    batch_shape: tl.tuple,
    size: tl.tuple,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Two float16, and for each line the power of two that brings its peak just under 2**15.

    They lose 2**-23 of an element at most, unless it is far below that peak. It may then lose as much as the largest
    element of the block at the same k may, which keeps the error in norm, but never 2**-16 of itself, which keeps
    the verifier's worst case. Any greater loss raises `unfit`.
    """
    overlap(True)
    place, block = find_tile(batch_shape, tl.cdiv(size[0], LINES), 1, WIDE)
    lines, along = (block * LINES + tl.arange(0, LINES))[:, None], tl.arange(0, DEPTH)[None, :]
    peaks = tl.zeros((LINES, DEPTH), tl.float32)
    for first in range(0, size[1], DEPTH):
        peaks = tl.maximum(peaks, tl.abs(load(source, place, lines, first + along, size)))
    peak = tl.max(peaks, 1, keep_dims=True)
    peak = tl.where(peak == 0, 1.0, peak)
    exponent = (peak.to(tl.int32, bitcast=True) >> 23) - 14
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(first_element(scales, place) + lines, scale, lines < size[0])

    fit = tl.broadcast_to((peak >= _LEAST_PEAK) & (peak < _LARGEST), (LINES, DEPTH))
    for done in range(0, size[1], DEPTH):
        ks = (size[1] - 1 - done) // DEPTH * DEPTH + along  # backwards: what was read last is still in the cache
        x = load(source, place, lines, ks, size)
        high = (x * inverse).to(tl.float16)
        rest = x - high.to(tl.float32) * scale
        low = (rest * (inverse * _LOW_PART_FACTOR)).to(tl.float16)
        _store_parts(target, place, lines, ks, size, (high, low))
        lost = tl.abs(rest - low.to(tl.float32) * (scale / _LOW_PART_FACTOR))
        fit &= lost * 2.0**23 <= tl.minimum(tl.abs(x) * 2.0**7, tl.max(tl.abs(x), 0, keep_dims=True))
    _raise_if_any(unfit, ~fit)


@jit
def if_unfit(unfit: tl.tensor, KERNEL: tl.constexpr, blocks: tl.tuple, arguments: tl.tuple) -> None:
    """If `unfit` was raised, runs another kernel on each set of `arguments`, in as many `blocks` as that one needs."""
    overlap(True)
    if tl.load(unfit) != 0:
        for i in tl.static_range(len(blocks)):
            if tl.program_id(0) < blocks[i]:
                KERNEL(*arguments[i])
