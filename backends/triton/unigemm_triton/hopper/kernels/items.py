"""How a product is cut into items, and which of them a block takes. An item is a block of tokens by one of columns."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx
from unigemm_triton.hopper.kernels.groups import find_group
from unigemm_triton.hopper.kernels.ring import quotient

_BAND = gl.constexpr(16)  # blocks of tokens that go through all the columns together, so that they stay in L2


class Axis(NamedTuple):
    """An axis of the batch, or that of the groups: its size, and each array's stride along it."""

    size: Any
    a_rows: Any
    weights_bytes: Any
    d_bytes: Any
    token_scale_bytes: Any
    bias_bytes: Any


class Work(NamedTuple):
    """The product, and how it is cut into items."""

    m: Any
    n: Any
    k: Any
    token_blocks: Any  # of all the matrices; with groups, the most that there can be
    height: Any  # tokens in each of them; with groups, in each box that is fetched
    column_blocks: Any
    share: Any  # tiles in a block of columns
    extra: Any  # how many blocks of columns have one tile more
    axes: Any  # innermost first
    offsets: Any


class Item(NamedTuple):
    """One block's part of an item."""

    first_token: Any
    height: Any  # 0 beyond the last group's items
    first_tile: Any
    tiles: Any
    matrix: Any  # or group
    first_step: Any
    end_step: Any


@jit
def own_range(work: Work, V: gl.constexpr) -> gl.tuple:
    """The number of this cluster's first item, and of all items."""
    return ptx.special("ctaid.x") // V.split, work.token_blocks * work.column_blocks


@jit
def following(number: gl.tensor, end: gl.tensor, item: Item, V: gl.constexpr) -> gl.tensor:
    """The number of this cluster's next item. Where k is divided, it has only one."""
    if V.parts > 1:
        return end
    else:
        return gl.where(item.height > 0, number + ptx.special("nctaid.x"), end)


@jit
def _in_bands(number: gl.tensor, work: Work) -> gl.tuple:
    """An item's block of tokens and its block of columns."""
    token_block, across = 0, number
    if work.token_blocks > 1:
        band_items = _BAND * work.column_blocks
        band = quotient(number, band_items)
        height = gl.minimum(work.token_blocks - band * _BAND, _BAND)
        across = quotient(number - band * band_items, height)
        token_block = band * _BAND + number - band * band_items - across * height
    return token_block, across


@jit
def _tokens_of_group(token_block: gl.tensor, cursor: gl.tuple, work: Work, V: gl.constexpr) -> gl.tuple:
    """A block's first token, height and group; and the next cursor. A group's blocks are about equally high."""
    found, cursor = find_group(token_block, cursor, work.offsets, work.axes[0].size, work.m, V.tokens)
    group, first_row, rows, first_block = found
    boxes, blocks = (rows + V.grain - 1) // V.grain, (rows + V.tokens - 1) // V.tokens
    height = quotient(boxes + blocks - 1, gl.maximum(blocks, 1)) * V.grain
    before = (token_block - first_block) * height
    return (first_row + before, gl.minimum(height, rows - before), group), cursor


@jit
def _tokens_of_matrix(token_block: gl.tensor, work: Work) -> gl.tuple:
    """A block's first token, height and matrix."""
    matrix = 0
    if len(work.axes):
        blocks = quotient(work.m + work.height - 1, work.height)
        matrix = quotient(token_block, blocks)
        token_block -= matrix * blocks
    # The copy engine is slow to fill rows beyond m, so the last block overlaps its neighbour. Both write the same bits.
    return gl.minimum(token_block * work.height, work.m - work.height), work.height, matrix


@jit
def locate(number: gl.tensor, cursor: gl.tuple, work: Work, V: gl.constexpr) -> gl.tuple:
    """The Item, and the next cursor of `find_group`. With groups, the previous kernel must have ended."""
    steps, rank = (work.k + 127) >> 7, ptx.special("ctaid.x") % V.split
    if V.grouped:
        token_block = quotient(number, work.column_blocks)
        column_block = number - token_block * work.column_blocks
        tokens, cursor = _tokens_of_group(token_block, cursor, work, V)
        steps = gl.where(tokens[2] < work.axes[0].size, steps, 0)
    else:
        token_block, column_block = _in_bands(number, work)
        tokens = _tokens_of_matrix(token_block, work)
    first_tile = column_block * work.share + gl.minimum(column_block, work.extra)
    tiles = gl.minimum(work.share + (column_block < work.extra).to(gl.int32), ((work.n + 15) >> 4) - first_tile)
    first_step, end_step = steps * rank // V.split, steps * (rank + 1) // V.split
    return Item(tokens[0], tokens[1], first_tile, tiles, tokens[2], first_step, end_step), cursor


@jit
def shift(item: Item, work: Work) -> Axis:
    """How far the item's matrix lies from the first, in each array."""
    sums: gl.tuple = (0,) * 5
    rest = item.matrix
    for axis in gl.static_range(len(work.axes)):
        index = rest
        if axis + 1 < len(work.axes):
            rest = quotient(index, work.axes[axis].size)
            index -= rest * work.axes[axis].size
        added: gl.tuple = ()
        for i in gl.static_range(5):
            added += (sums[i] + index * work.axes[axis][i + 1],)
        sums = added
    return Axis(item.matrix, sums[0], sums[1], sums[2], sums[3], sums[4])
