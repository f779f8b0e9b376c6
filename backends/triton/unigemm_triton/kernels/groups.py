"""Finds the rows of a grouped product's groups from its offsets, which may hold anything.

A group ends at the greatest offset so far, limited to the rows that exist. The rows beyond the last offset count as
one more group, so every row is in exactly one.
"""

from typing import Any

import triton.language as tl

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import Matrix, find_elements

_AT_ONCE = tl.constexpr(128)


@jit
def _greater(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@jit
def _ends(offsets: Matrix, groups: tl.tensor, m: tl.tensor, index: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Where some consecutive groups end, given that none ends before `least`."""
    given = tl.load(offsets.pointer + index * offsets.col_stride, (index >= 0) & (index < groups), 0)
    given = tl.where(index < groups, tl.minimum(tl.maximum(given, least), m).to(m.dtype), m)
    return tl.associative_scan(given, 0, _greater)


@jit
def find_group(offsets: Matrix, groups: tl.tensor, m: tl.tensor, number: tl.tensor, ROWS: tl.constexpr) -> Any:
    """The group, the first row and the group's end for a tile, where each group starts a new tile of ROWS.

    A tile beyond the last gets 0 for all three.
    """
    group, first, end = tl.zeros((), m.dtype), tl.zeros((), m.dtype), tl.zeros((), m.dtype)
    least = tl.zeros((), m.dtype)
    for start in range(0, groups + 1, _AT_ONCE):
        index = start + tl.arange(0, _AT_ONCE)
        starts, ends = _ends(offsets, groups, m, index - 1, least), _ends(offsets, groups, m, index, least)
        tiles = tl.cdiv(ends - starts, ROWS)
        within = number - (tl.cumsum(tiles, 0) - tiles)
        found = (within >= 0) & (within < tiles)
        group += tl.sum(tl.where(found, index, 0))
        first += tl.sum(tl.where(found, starts + within * ROWS, 0))
        end += tl.sum(tl.where(found, ends, 0))
        number -= tl.sum(tiles)
        least = tl.max(ends)
    return group, first, end


@jit
def keep_group(
    source: Matrix,
    offsets: Matrix,
    target: Matrix,
    groups: tl.tensor,
    group: tl.tensor,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Copies the rows of one group, as integers, or for the group beyond the last writes 0."""
    _, rows, first = find_elements((1,), size, ROWS, COLS, WIDE)
    cols = first + tl.arange(0, COLS)[None, :]
    start, end = tl.zeros((), group.dtype), tl.zeros((), group.dtype)
    for chunk in range(0, group + 1, _AT_ONCE):
        index = chunk + tl.arange(0, _AT_ONCE)
        ends = _ends(offsets, groups, size[0], index, end)
        start = tl.maximum(start, tl.max(tl.where(index < group, ends, 0)))
        end = tl.max(tl.where(index <= group, ends, 0))
    kept = (rows >= start) & (rows < end) & (cols < size[1])
    x = tl.load(source.pointer + rows * source.row_stride + cols * source.col_stride, kept & (group < groups), 0)
    tl.store(target.pointer + rows * target.row_stride + cols * target.col_stride, x, kept)
