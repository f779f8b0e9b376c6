"""How the product is cut into items. An item is one cluster's part of one result."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.variants import WIDTH
from unigemm_triton.hopper.kernels import jit, ptx

_WIDTH = gl.constexpr(WIDTH)


class Divisor(NamedTuple):
    """A number with its reciprocal. The tensor cores would stand idle during a true division."""

    number: Any
    reciprocal: Any  # 2**62 // number + 1, which is exact enough for any 31-bit dividend


class Work(NamedTuple):
    """The product's sizes. A band of blocks' rows goes through all the columns together, so that it stays in L2."""

    m: Any
    n: Any
    steps: Any  # of k
    items: Any
    matrix_items: Any  # a Divisor, as are the next three
    band_items: Any
    band_height: Any  # in blocks
    last_band_height: Any
    last_band: Any
    a_rows: Any  # from one matrix of a to the next, in its tensor map
    b_rows: Any


@jit
def _divide(x: gl.tensor, count: gl.tensor, reciprocal: gl.tensor) -> gl.tuple:
    """The quotient and the remainder."""
    wide = x.to(gl.uint32).to(gl.int64) << 2
    quotient = gl.inline_asm_elementwise("mul.hi.u64 $0, $1, $2;", "=l,l,l", [wide, reciprocal], gl.int64, True, 1)
    return quotient.to(gl.int32), x - quotient.to(gl.int32) * count


@jit
def locate(item: gl.tensor, work: Work, V: gl.constexpr) -> gl.tuple:
    """This block's matrix, first row and first column in an item."""
    matrix, item = _divide(item, work.matrix_items.number, work.matrix_items.reciprocal)
    band, item = _divide(item, work.band_items.number, work.band_items.reciprocal)
    last = band == work.last_band
    height = gl.where(last, work.last_band_height.number, work.band_height.number)
    across, down = _divide(item, height, gl.where(last, work.last_band_height.reciprocal, work.band_height.reciprocal))
    column_block = across * V.sharers + ptx.special("ctaid.x") % V.sharers
    return matrix, (band * work.band_height.number + down) * V.height, column_block * _WIDTH


@jit
def own_items(V: gl.constexpr) -> gl.tuple:
    """This cluster's first item, and the stride to its next."""
    return ptx.special("ctaid.x") // V.sharers, ptx.special("nctaid.x") // V.sharers
