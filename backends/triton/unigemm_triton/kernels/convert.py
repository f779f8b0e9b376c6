"""Kernels that copy, cast, pad, dequantize and pack."""

import triton.language as tl

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import (
    Matrix,
    Operand,
    block_cols,
    find_elements,
    first_element,
    load,
    load_scales,
    load_values,
    overlap,
    store,
)


@jit
def convert(
    source: Operand,
    target: Matrix,
    factor: tl.tensor,
    batch_shape: tl.tuple,
    source_size: tl.tuple,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`target = source * factor` in the type of `factor`, and 0 beyond the source. Absent values count as 1."""
    place, rows, first = find_elements(batch_shape, size, ROWS, COLS, WIDE)
    overlap(OVERLAP)
    cols = first + tl.arange(0, COLS)[None, :]
    if source.elements.pointer is None:
        x = tl.full((ROWS, COLS), 1, factor.dtype)
    else:
        x = load_values(source, place, rows, first, source_size, COLS, factor.dtype)
    if source.scale.pointer is not None:
        x *= load_scales(source, place, rows, block_cols(source, first, COLS), source_size, factor.dtype)
    x = tl.where((rows < source_size[0]) & (cols < source_size[1]), x * factor, 0)
    store(target, place, rows, cols, size, x)


@jit
def pack(
    codes: Matrix,
    target: Matrix,
    batch_shape: tl.tuple,
    size: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Writes [n, k] integer codes in the portable packing. COLS is what its rows are padded to."""
    place, rows, first = find_elements(batch_shape, size, ROWS, COLS, WIDE)
    nibbles = load(codes, place, rows, first + tl.arange(0, COLS)[None, :], size).to(tl.int32)
    if target.dtype == "int4":
        nibbles += 8
    even, odd = tl.split(tl.reshape(nibbles, (ROWS, COLS // 2, 2)))
    pointers = first_element(target, place) + rows * target.row_stride + first // 2 + tl.arange(0, COLS // 2)[None, :]
    tl.store(pointers, (even | odd << 4).to(tl.uint8), rows < size[0])


@jit
def unpack(
    data: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    flip: tl.tensor,
    offset: tl.tensor,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Writes `count` codes. `places` holds, in three bits each, the nibbles of a word's eight elements."""
    block = tl.program_id(0)
    if WIDE:
        block = block.to(tl.int64)
    index = block * COLS + tl.arange(0, COLS)
    element = index & 7
    nibble = index - element + (places >> 3 * element & 7)
    pairs = tl.load(data + (nibble >> 1), nibble < count, 0).to(tl.int32)
    tl.store(codes + index, (((pairs >> (nibble & 1) * 4 & 15) ^ flip) - offset).to(tl.int8), index < count)
