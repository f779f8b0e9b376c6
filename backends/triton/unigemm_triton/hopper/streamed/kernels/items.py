"""The work of a launch. An item is a block of one group's tokens by a block of columns. A plain product has 1 group."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx
from unigemm_triton.hopper.kernels.groups import find_group
from unigemm_triton.hopper.kernels.ring import quotient

_BAND = gl.constexpr(8)  # blocks of tokens that go through all the columns together, so that they stay in L2


class Work(NamedTuple):
    """The product, and how it is cut into items."""

    m: Any
    n: Any
    steps: Any  # stages that cover k
    items: Any  # of a grouped product: the most that any offsets make
    column_blocks: Any
    share: Any  # columns in a block
    narrow_blocks: Any  # the blocks of columns after these have one column more
    groups: Any
    offsets: Any


class Item(NamedTuple):
    """One of them. It has no tokens if it lies beyond the last."""

    group: Any
    first_token: Any
    tokens: Any
    first_column: Any
    columns: Any
    first_step: Any
    end_step: Any
    read_once: Any  # whether no other item reads its weights


@jit
def rank(V: gl.constexpr) -> gl.tensor:
    """Which part of k this block takes."""
    return ptx.special("ctaid.x") & (V.split - 1)


@jit
def first_index(V: gl.constexpr) -> gl.tensor:
    return ptx.special("ctaid.x") // V.split


@jit
def next_index(index: gl.tensor, item: Item, work: Work, V: gl.constexpr) -> gl.tensor:
    """The index of this block's next item, or at least `work.items` if it has none."""
    if V.split > 1:
        return work.items
    else:
        return gl.where(item.tokens > 0, index + ptx.special("nctaid.x"), work.items)


@jit
def _within_group(index: gl.tensor, rows: gl.tensor, work: Work, V: gl.constexpr) -> gl.tuple:
    """The first token, the tokens and the block of columns of a group's item."""
    first_token, tokens, column_block = 0, rows, index
    if rows > V.tokens:
        blocks = (rows + (V.tokens - 1)) // V.tokens
        band = quotient(index, _BAND * work.column_blocks)
        within, band_blocks = index - band * _BAND * work.column_blocks, gl.minimum(blocks - band * _BAND, _BAND)
        column_block = quotient(within, band_blocks)
        # Blocks of equal height keep in step, and so find each other's weights in L2.
        height = quotient(rows + blocks - 1, blocks)
        first_token = (band * _BAND + within - column_block * band_blocks) * height
        tokens = gl.minimum(height, rows - first_token)
    return first_token, tokens, column_block


@jit
def _within_halves(index: gl.tensor, rows: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The same for a plain product, which has one or two blocks of tokens. A division would delay its start."""
    halved = (rows > V.tokens).to(gl.int32)
    height = (rows + halved) >> halved
    first_token = (index & halved) * height
    return first_token, gl.minimum(height, rows - first_token), index >> halved


@jit
def locate(index: gl.tensor, cursor: gl.tuple, work: Work, V: gl.constexpr) -> gl.tuple:
    """The item of an index, and the cursor of `find_group` for later ones."""
    first_step, end_step = work.steps * rank(V) // V.split, work.steps * (rank(V) + 1) // V.split
    if V.grouped:
        ptx.await_previous_kernel()
        block = quotient(index, work.column_blocks)
        found, cursor = find_group(block, cursor, work.offsets, work.groups, work.m, V.tokens)
        group, first_row, rows, first_block = found
        first_token, tokens, column_block = _within_group(index - first_block * work.column_blocks, rows, work, V)
        first_token += first_row
        end_step = gl.where(group < work.groups, end_step, first_step)
    else:
        group, rows = 0, work.m
        first_token, tokens, column_block = _within_halves(index, rows, V)
    first_column = column_block * work.share + gl.maximum(column_block - work.narrow_blocks, 0)
    columns = gl.minimum(work.share + (column_block >= work.narrow_blocks).to(gl.int32), work.n - first_column)
    return Item(group, first_token, tokens, first_column, columns, first_step, end_step, rows <= V.tokens), cursor
