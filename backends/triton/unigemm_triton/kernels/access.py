"""How kernels are told of arrays, and how they load and store tiles of them.

`place` holds the batch indices of a matrix, `size` is its (rows, cols), and `rows` and `cols` are index tensors that
broadcast against each other.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.numbers import decode, encode, widen


class Matrix(NamedTuple):
    """A batch of matrices. Strides count elements, or for 4-bit values bytes, with two columns to a byte."""

    pointer: Any
    batch_strides: Any
    row_stride: Any
    col_stride: Any
    dtype: Any


# Triton 3.6 cannot compare a tuple that holds text with None, so an absent array is one without a pointer.
ABSENT = Matrix(None, None, None, None, None)


class Operand(NamedTuple):
    """`(values - zero) * scale`. Each part is a Matrix. A block extent of -1 is a whole axis."""

    elements: Any  # Triton's tuples keep the name `values` for themselves
    scale: Any
    zero: Any
    block_rows: Any
    block_cols: Any


# When a kernel lets the next one start: as it starts itself, once the one before it has ended, or as it ends.
AT_START, AFTER_PREVIOUS, AT_END = map(tl.constexpr, range(3))


@jit
def overlap(OVERLAP: tl.constexpr, admission: tl.tensor = AT_START) -> None:
    """Lets the next kernel start, and waits for the previous one. Nothing may be read or written before it."""
    if OVERLAP:
        if admission == AT_START:
            gdc_launch_dependents()
        gdc_wait()
        if admission == AFTER_PREVIOUS:
            gdc_launch_dependents()


@jit
def find_tile(batch_shape: tl.tuple, down: tl.tensor, across: tl.tensor, WIDE: tl.constexpr) -> Any:
    """The place of this block's matrix, and its number among that matrix's `down * across` tiles."""
    block = tl.program_id(0)
    if WIDE:
        block = block.to(tl.int64)
    place = (block // (down * across),)
    for axis in tl.static_range(len(batch_shape) - 1, 0, -1):
        place = (place[0] // batch_shape[axis], place[0] % batch_shape[axis]) + place[1:]  # type: ignore[assignment]
    return place, block % (down * across)


@jit
def find_elements(
    batch_shape: tl.tuple, size: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, WIDE: tl.constexpr
) -> Any:
    """The place, the rows and the first column of this block's tile, in an elementwise kernel."""
    across = tl.cdiv(size[1], COLS)
    place, tile = find_tile(batch_shape, tl.cdiv(size[0], ROWS), across, WIDE)
    return place, (tile // across * ROWS + tl.arange(0, ROWS))[:, None], tile % across * COLS


@jit
def first_element(matrix: Matrix, place: tl.tuple) -> tl.tensor:
    pointer = matrix.pointer
    for axis in tl.static_range(len(place)):
        pointer += place[axis] * matrix.batch_strides[axis]
    return pointer


@jit
def load(matrix: Matrix, place: tl.tuple, rows: tl.tensor, cols: tl.tensor, size: tl.tuple) -> tl.tensor:
    """A tile's values, with 0 beyond the matrix."""
    pointers = first_element(matrix, place) + rows * matrix.row_stride + cols * matrix.col_stride
    return decode(tl.load(pointers, (rows < size[0]) & (cols < size[1]), 0.0), matrix.dtype)


@jit
def store(matrix: Matrix, place: tl.tuple, rows: tl.tensor, cols: tl.tensor, size: tl.tuple, x: tl.tensor) -> None:
    """Rounds a float32 or float64 tile to the matrix's dtype, and stores what is within it."""
    pointers = first_element(matrix, place) + rows * matrix.row_stride + cols * matrix.col_stride
    tl.store(pointers, encode(x, matrix.dtype, pointers.dtype.element_ty), (rows < size[0]) & (cols < size[1]))


@jit
def _block_number(index: tl.tensor, count: tl.tensor, EXTENT: tl.constexpr) -> Any:
    """The block of each index, and the number of blocks."""
    if EXTENT < 0:
        return tl.zeros((1, 1), tl.int32), tl.full((), 1, tl.int32)
    else:
        return index // EXTENT, (count + EXTENT - 1) // EXTENT


@jit
def load_by_block(
    grid: Matrix,
    place: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """For each element of a tile, the element of `grid` whose block of ROWS by COLS it is in."""
    grid_rows, down = _block_number(rows, size[0], ROWS)
    grid_cols, across = _block_number(cols, size[1], COLS)
    return load(grid, place, grid_rows, grid_cols, (down, across))


@jit
def load_scales(
    operand: Operand, place: tl.tuple, rows: tl.tensor, cols: tl.tensor, size: tl.tuple, TYPE: tl.constexpr
) -> tl.tensor:
    """The scale of each element of a tile."""
    return widen(load_by_block(operand.scale, place, rows, cols, size, operand.block_rows, operand.block_cols), TYPE)


@jit
def block_cols(operand: Operand, first: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """Columns that stand for `first` and the COLS - 1 after it, as far as scales go: one, if they share a block."""
    if operand.block_cols % COLS == 0:
        return first + tl.zeros((1, 1), tl.int32)
    else:
        return first + tl.arange(0, COLS)[None, :]


@jit
def load_values(
    operand: Operand,
    place: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    size: tl.tuple,
    COLS: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """`values - zero` in TYPE, for the COLS columns from `first`, a multiple of COLS.

    Beyond the last column, 4-bit values are finite and others are 0 less their zero point.
    """
    DTYPE: tl.constexpr = operand.elements.dtype
    if DTYPE == "int4" or (DTYPE == "uint4" or DTYPE == "float4_e2m1fn"):
        # Rows are padded to a multiple of any COLS, so a tile that starts within one is all there.
        pointers = first_element(operand.elements, place) + rows * operand.elements.row_stride + first // 2
        pairs = tl.load(pointers + tl.arange(0, COLS // 2)[None, :], (rows < size[0]) & (first < size[1]), 0)
        OFFSET: tl.constexpr = 8 if DTYPE == "int4" else 0
        if DTYPE == "float4_e2m1fn":
            x = decode(tl.interleave(pairs & 15, pairs >> 4), DTYPE)
        elif TYPE.is_int():
            x = tl.interleave(pairs & 15, pairs >> 4).to(tl.int8) - OFFSET
        else:
            # Within 2**23 the low nibble counts in ones, and within 2**19 the high one does, so nothing is converted.
            even = (pairs.to(tl.int32) & 0x0F | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + OFFSET)
            odd = (pairs.to(tl.int32) & 0xF0 | 0x49000000).to(tl.float32, bitcast=True) - (2.0**19 + OFFSET)
            x = tl.interleave(even, odd)
    else:
        x = load(operand.elements, place, rows, first + tl.arange(0, COLS)[None, :], size)
    if operand.zero.pointer is not None:
        cols = block_cols(operand, first, COLS)
        zero = load_by_block(operand.zero, place, rows, cols, size, operand.block_rows, operand.block_cols)
        EXACT: tl.constexpr = TYPE if TYPE.is_int() or TYPE == tl.float64 else tl.float32
        x = widen(x, EXACT) - zero.to(EXACT)
    return widen(x, TYPE)
