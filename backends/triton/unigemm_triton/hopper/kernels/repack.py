"""Converts weights between the portable packing and Hopper's.

That is one array of records, [k / 128, n / 16], both rounded up, so any run of tiles at one step of k is a single
copy. A record's 256 words of codes are [half, pair, quarter, word] = [2, 8, 4, 4], and a word's byte b holds
k = 64 half + 16 word + 4 quarter + b, for column 2 pair in its low nibble and for the next in its high one. So
16 bytes are just what lane 4 pair + quarter gives two fp8 instructions. Codes are those of the portable packing, but
two's complement for an int4 without zero points. Scales follow as [group, column], then zero points likewise, as
bytes that are offset like the codes.

Several matrices lie one after another. The portable operand is [n, k] here. A block of threads converts
TILES records of one step.
"""

import triton.language as tl

from unigemm_triton.kernels import jit
from unigemm_triton.kernels.access import Operand, find_tile, first_element, load_by_block, load_scales, store


@jit
def _locate(
    records: tl.tensor, batch_shape: tl.tuple, size: tl.tuple, R: tl.constexpr, TILES: tl.constexpr
) -> tl.tuple:
    """This block's matrix and step, and as columns its tiles, their records and exponents. The last tile repeats."""
    tiles, steps = tl.cdiv(size[0], 16), tl.cdiv(size[1], 128)
    across = tl.cdiv(tiles, TILES)
    matrix, block = find_tile(batch_shape, steps, across, True)
    tile = tl.minimum(block % across * TILES + tl.arange(0, TILES)[:, None], tiles - 1)
    step, all_records = block // across, steps.to(tl.int64) * tiles * R.nbytes
    start = records + tl.program_id(0) // (steps * across) * (all_records + tiles * (16 * R.folds))
    return matrix, step, tile, start + (step * tiles + tile) * R.nbytes, start + all_records + 16 * tile


@jit
def _grid_places(step: tl.tensor, tile: tl.tensor, record: tl.tensor, R: tl.constexpr, SCALE: tl.constexpr) -> tl.tuple:
    """For each scale of the records: its column, the first k of its group, its place and that of its zero point."""
    index = tl.arange(0, 16 * R.groups)[None, :]
    column, first = tl.broadcast(16 * tile + index % 16, 128 * step + index // 16 * R.group)
    return column, first, (record + R.scales_at).to(tl.pointer_type(SCALE)) + index, record + R.zeros_at + index


@jit
def _spread(nibbles: tl.tensor) -> tl.tensor:
    """Four nibbles, one to a byte."""
    pairs = (nibbles | (nibbles << 8)) & 0x00FF00FF
    return (pairs | (pairs << 4)) & 0x0F0F0F0F


@jit
def _gather(word: tl.tensor) -> tl.tensor:
    """The low nibbles of four bytes, side by side."""
    word &= 0x0F0F0F0F
    pairs = (word | (word >> 4)) & 0x00FF00FF
    return (pairs | (pairs >> 8)) & 0xFFFF


@jit
def _largest_exponents(
    source: Operand, matrix: tl.tuple, columns: tl.tensor, size: tl.tuple, R: tl.constexpr
) -> tl.tensor:
    """The greatest float32 exponent among each column's scales. `folding` needs it to be at least 5."""
    largest = tl.full(columns.shape, 5, tl.int32)
    for first in range(0, size[1], R.group):
        scales = load_scales(source, matrix, columns, first + tl.zeros_like(columns), size, tl.float32)
        largest = tl.maximum(largest, (scales.to(tl.int32, bitcast=True) >> 23) & 0xFF)
    return largest.to(tl.uint8)


@jit
def pack(
    source: Operand,
    records: tl.tensor,
    batch_shape: tl.tuple,
    size: tl.tuple,
    grid_size: tl.tuple,
    R: tl.constexpr,
    SCALE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Scales and zero points that cover more than a record are repeated in each. An absent scale is 1."""
    matrix, step, tile, record, exponents = _locate(records, batch_shape, size, R, TILES)
    index = tl.arange(0, 256)[None, :]
    within = 64 * step + index // 128 * 32 + index % 4 * 8 + index // 4 % 4 * 2
    words = tl.full((TILES, 256), 0x88888888 if R.zero == 8 else 0, tl.uint32)
    for odd in tl.static_range(2):
        column = 16 * tile + index // 16 % 8 * 2 + odd
        place = first_element(source.elements, matrix) + column * source.elements.row_stride + within
        words ^= _spread(tl.load(place.to(tl.pointer_type(tl.uint16)), column < size[0], 0).to(tl.uint32)) << (4 * odd)
    tl.store(record.to(tl.pointer_type(tl.uint32)) + index, words)

    columns, first, scales, zeros = _grid_places(step, tile, record, R, SCALE)
    if source.scale.pointer is None:
        tl.store(scales, tl.full(scales.shape, 1, tl.float32).to(SCALE))
    else:
        tl.store(scales, load_scales(source, matrix, columns, first, size, SCALE))
    if source.zero.pointer is not None:
        zero = load_by_block(source.zero, matrix, columns, first, size, source.block_rows, source.block_cols)
        tl.store(zeros, (zero + (8 if source.elements.dtype == "int4" else 0)).to(tl.uint8))
    if R.folds:
        if step == 0:
            own = tl.arange(0, 16)[None, :]
            tl.store(exponents + own, _largest_exponents(source, matrix, 16 * tile + own, size, R))


@jit
def unpack(
    target: Operand,
    records: tl.tensor,
    batch_shape: tl.tuple,
    size: tl.tuple,
    grid_size: tl.tuple,
    R: tl.constexpr,
    SCALE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """A scale or zero point that was repeated is written from each of its copies."""
    matrix, step, tile, record, _ = _locate(records, batch_shape, size, R, TILES)
    index = tl.arange(0, 256)[None, :]  # [column, half, word, two quarters]
    column = 16 * tile + index // 16
    stored = record.to(tl.pointer_type(tl.uint32)) + index // 8 % 2 * 128 + index // 32 * 16 + index // 2 % 4
    words = tl.full((TILES, 256), 0x88888888 if R.zero == 8 else 0, tl.uint32)
    for second in tl.static_range(2):
        word = tl.load(stored + (index % 2 * 2 + second) * 4)
        words ^= _gather(word >> (index // 16 % 2 * 4).to(tl.uint32)) << (16 * second)
    place = first_element(target.elements, matrix) + column * target.elements.row_stride + 64 * step + index % 16 * 4
    tl.store(place.to(tl.pointer_type(tl.uint32)), words, column < size[0])

    columns, first, scales, zeros = _grid_places(step, tile, record, R, SCALE)
    rows = columns * 0 if target.block_rows < 0 else columns // target.block_rows
    cols = first * 0 if target.block_cols < 0 else first // target.block_cols
    if target.scale.pointer is not None:
        store(target.scale, matrix, rows, cols, grid_size, tl.load(scales).to(tl.float32))
    if target.zero.pointer is not None:
        zero = tl.load(zeros).to(tl.float32) - (8 if target.elements.dtype == "int4" else 0)
        store(target.zero, matrix, rows, cols, grid_size, zero)
