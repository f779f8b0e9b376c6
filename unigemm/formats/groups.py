"""Scales and zero points that each cover a group of one column's rows."""

import numpy as np

from unigemm.errors import InvalidProblem
from unigemm.formats.records import Packed, Weights
from unigemm.formats.words import read_small
from unigemm.host_numbers import Array
from unigemm.layout import Block, Shape, ceil_div, grid_shape


def _group_block(packed: Packed, stored: Shape, groups: int) -> Block:
    if packed.block is not None:
        if packed.block[1] != 1:
            raise InvalidProblem(f"block is {packed.block}, but each column has its own scales; give (group size, 1)")
        return packed.block
    if groups == 1:
        return -1, 1
    # Only a power of two is evident: two scales for 192 rows are more likely for 128 and 64 than for 96 each.
    size, rest = divmod(stored[0], max(groups, 1))
    if rest or size.bit_count() != 1 or packed.trimmed(stored)[0] != stored[0]:
        raise InvalidProblem(
            f"scale has {groups} groups for k={packed.trimmed(stored)[0]}, which does not say how long they are; "
            f"pass block=(group size, 1)"
        )
    return size, 1


def _row_groups(g_idx: object, k: int, groups: int) -> Array:
    rows = read_small(g_idx, "g_idx", ("int32", "int64"), "give int32 or int64 group numbers")
    if rows.shape != (k,):
        raise InvalidProblem(f"g_idx has shape {rows.shape}; give the group of each row, in the shape ({k},)")
    named = np.unique(rows)
    if not np.array_equal(named, np.arange(groups)):
        found = f"{named.size} groups from {named[0]} to {named[-1]}" if named.size else "no groups"
        raise InvalidProblem(f"g_idx names {found}, but scale has {groups}; give the g_idx that belongs to the scales")
    return rows


def fit_groups(packed: Packed, stored: Shape, grids: list[Array], *, transposed: bool) -> tuple[list[Array], Block]:
    """[groups, n] scales and zero points as the trimmed operand needs them, and the block that each then covers.

    `transposed` says that the format keeps them as [n, groups].
    """
    (k, n), (groups, columns) = packed.trimmed(stored), grids[0].shape
    rows = None if packed.g_idx is None else _row_groups(packed.g_idx, k, groups)
    if rows is None or packed.block:
        block = _group_block(packed, stored, groups)
    else:
        block = max(int(np.count_nonzero(rows == 0)), 1), 1
    wanted = grid_shape((k, n), block)
    counted = (rows is not None and not packed.block) or groups in (wanted[0], grid_shape(stored, block)[0])
    if not counted or columns not in (n, stored[1]):
        flip = slice(None, None, -1 if transposed else 1)
        raise InvalidProblem(
            f"scale has shape {grids[0].shape[flip]}, but (k, n) = {(k, n)} in blocks of {block} needs "
            f"{wanted[flip]}; check format, block and shape"
        )
    if rows is None or np.array_equal(rows, np.arange(k) // (block[0] if block[0] > 0 else max(k, 1))):
        return [grid[: wanted[0], :n] for grid in grids], block
    # The rows of a group are scattered (act-order), so each gets its own copy, and `a` can stay as it is.
    return [grid[:, :n].T.take(rows, 1).T for grid in grids], (1, 1)


def regrouped(weights: Weights, grid: Array | None, rows: int, absent: np.generic) -> Array:
    """Scales or zero points of `weights`, repeated to [groups, n] for groups of `rows`, which divides their own."""
    (k, n), (down, across) = weights.codes.shape, weights.block
    starts = np.arange(ceil_div(k, rows)) * rows if rows > 0 else np.zeros(1, int)
    if grid is None:
        return np.full((starts.size, n), absent)
    return grid.take(starts // down * (down > 0), 0).take(np.arange(n) // across * (across > 0), 1)
