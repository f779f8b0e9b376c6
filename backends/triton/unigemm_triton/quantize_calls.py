"""The calls that quantize an array or find its range."""

import math
from typing import NamedTuple

from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FP8, least_scale, symmetric_top
from unigemm.layout import WHOLE, ArraySpec, Block, OperandSpec, ceil_div
from unigemm_triton.arguments import Arguments, real
from unigemm_triton.calls import elementwise_tile, overlapping, sizes, spread_call, tile_count
from unigemm_triton.kernels import quantize
from unigemm_triton.kernels.access import Operand
from unigemm_triton.launching import KernelCall

_CHUNK = 1 << 14  # the elements that one block of threads reduces, where many share a scale
_FLOAT32_BYTES = 4
_MOST_OVERLAPPING_BLOCKS = 32  # more would take the places in which the product's blocks wait, and slow it
_PART, _LONGEST_ROW = 4096, 1 << 15  # of a few rows: what one block of threads divides, and what it can hold
SOURCE, VALUES, SCALE, ZERO = range(4)


class Pass(NamedTuple):
    """One launch among several, with each of its four pointers as a slot of the whole step's and a byte offset."""

    call: KernelCall
    places: tuple[tuple[int, int], ...]


_AS_GIVEN = tuple((slot, 0) for slot in range(4))


def _call(
    kernel: object, passed: tuple[object, ...], blocks: int, warps: int, dtype: str | None, hardware: Hardware
) -> KernelCall:
    """A kernel that writes a few rows of fp8 overlaps with its neighbours, as Hopper's int4 product does."""
    wanted = dtype in FP8 and blocks <= _MOST_OVERLAPPING_BLOCKS
    return overlapping(kernel, passed, blocks, hardware, wanted=wanted, num_warps=warps)


def _levels(dtype: str, scale: ArraySpec | None, method: str) -> quantize.Levels:
    kind = DTYPES[dtype]
    limits = float(kind.lowest), float(kind.highest), symmetric_top(dtype)
    return quantize.Levels(kind.integer, *limits, method != "asymmetric", scale and least_scale(scale.dtype))


def _target(arguments: Arguments, target: OperandSpec, dtype: str | None) -> Operand:
    """Its values are written as `dtype`, or not at all."""
    operand = arguments.operand(VALUES, target, values=dtype is not None, written=True)
    if dtype == "float4_e2m1fn":  # its codes are bit patterns, which the kernel must encode
        return operand._replace(elements=operand.elements._replace(dtype=dtype))
    return operand


def _blocks_call(
    source: ArraySpec, target: OperandSpec, levels: quantize.Levels | None, dtype: str | None, hardware: Hardware
) -> KernelCall:
    def extents(block: Block) -> list[int]:
        return [max(size, 1) if extent < 0 else extent for size, extent in zip(source.shape[-2:], block, strict=True)]

    height, width = extents(target.block)
    if height > 1 and (width == 1 or source.column_major):
        source, target, height, width = source.T, target.T, width, height
    by_row = height == 1 and source.shape[-2] > 0
    cols = min(1 << (width - 1).bit_length(), 64 if source.column_major else 4096 if by_row else 256)
    rows = max(1, (2048 if by_row else 4096) // cols)
    arguments = Arguments(hardware, [source, *target.arrays])
    block = rows if by_row else height, width
    passed = (
        arguments.matrix(SOURCE, source),
        _target(arguments, target, dtype)._replace(block_rows=None, block_cols=None),
        levels,
        arguments.batch_shape(source.shape),
        sizes(arguments, source),
        (arguments.size(block[0], contiguous=source.column_major), arguments.size(block[1])),
        *(rows, cols, by_row, arguments.wide),
    )
    padded = (*source.shape[:-2], *(max(size, 1) for size in source.shape[-2:]))  # an empty block has a scale too
    blocks = tile_count(padded, *block) if target.scale and target.scale.size else 0
    return _call(quantize.quantize_blocks, passed, blocks, 8 if cols >= 4096 else 4, dtype, hardware)


def _few_rows_call(
    source: ArraySpec, target: OperandSpec, levels: quantize.Levels, dtype: str, hardware: Hardware
) -> KernelCall | None:
    """The call for the activations of a decode step, or None for anything else."""
    rows, cols = source.shape[-2:]
    by_row = target.block == (1, -1) or (rows == 1 and target.block == WHOLE)
    few = len(source.shape) == 2 and 0 < rows <= _MOST_OVERLAPPING_BLOCKS and _PART // 4 <= cols <= _LONGEST_ROW
    arguments = Arguments(hardware, [source, *target.arrays])
    if not (by_row and few and source.strides[-1] == 1) or target.zero or arguments.wide:
        return None
    row = max(_PART, 1 << (cols - 1).bit_length())
    part = _PART if rows * ceil_div(cols, _PART) <= _MOST_OVERLAPPING_BLOCKS else row
    written = _target(arguments, target, dtype)._replace(block_rows=None, block_cols=None)
    passed = arguments.matrix(SOURCE, source), written, levels, sizes(arguments, source), row, part
    return _call(quantize.quantize_few_rows, passed, rows * ceil_div(cols, part), 16, dtype, hardware)


def _scales_call(
    source: ArraySpec, target: OperandSpec, levels: quantize.Levels, dtype: str, factor: float, hardware: Hardware
) -> KernelCall:
    if target.values.column_major:
        source, target = source.T, target.T
    arguments, tile = Arguments(hardware, [source, *target.arrays]), elementwise_tile(target.values, source)
    passed = (
        *(arguments.matrix(SOURCE, source), _target(arguments, target, dtype), levels, real(factor, "float32")),
        *(arguments.batch_shape(source.shape), sizes(arguments, source), *tile, arguments.wide),
    )
    return _call(quantize.quantize_by_scales, passed, tile_count(source.shape, *tile), 4, dtype, hardware)


def _chunk_ranges(source: ArraySpec, workspace: int, hardware: Hardware) -> tuple[Pass, ArraySpec]:
    """A pass that writes the range of each chunk of each line, and the layout of what it writes.

    That has the same least and greatest values as `source`, matrix for matrix, and few enough for one block of threads.
    """
    source = source.T if source.column_major else source
    *batch, rows, cols = source.shape
    chunks = ceil_div(cols, _CHUNK)
    pairs = ArraySpec.dense("float32", (*batch, rows, chunks, 2))
    ends = ArraySpec("float32", pairs.shape[:-1], pairs.strides[:-1], _FLOAT32_BYTES)
    call = _blocks_call(source, OperandSpec(source, ends, ends, (1, min(cols, _CHUNK))), None, None, hardware)
    places = (SOURCE, 0), (SOURCE, 0), (workspace, 0), (workspace, _FLOAT32_BYTES)
    return Pass(call, places), ArraySpec.dense("float32", (*batch, 1, rows * chunks * 2))


def extremes_passes(source: ArraySpec, hardware: Hardware) -> tuple[list[Pass], int]:
    """`Transforms.extremes`, with the bytes of its workspace."""
    target, workspace = 1, 2
    first, ranges = _chunk_ranges(source, workspace, hardware)
    flat, end = ArraySpec.dense("float32", (1, ranges.size)), ArraySpec("float32", (1, 1), (0, 0), _FLOAT32_BYTES)
    call = _blocks_call(flat, OperandSpec(flat, end, end), None, None, hardware)
    return [first, Pass(call, ((workspace, 0), (workspace, 0), (target, 0), (target, _FLOAT32_BYTES)))], ranges.nbytes


def quantize_passes(
    source: ArraySpec, target: OperandSpec, dtype: str, method: str, factor: float, hardware: Hardware
) -> tuple[list[Pass], int]:
    """`Transforms.quantize`, with the bytes of its workspace. It is one pass unless a scale covers very much."""
    levels, workspace = _levels(dtype, target.scale, method), 4
    if method == "given" or target.scale is None:
        passes = [Pass(_scales_call(source, target, levels, dtype, factor, hardware), _AS_GIVEN)]
        if target.zero:
            zeros = target.zero._replace(shape=target.zero.distinct_shape)
            passes.insert(0, Pass(spread_call(None, WHOLE, zeros, 8, hardware), _AS_GIVEN))
        return passes, 0
    if few_rows := _few_rows_call(source, target, levels, dtype, hardware):
        return [Pass(few_rows, _AS_GIVEN)], 0
    shared = math.prod(source.shape[:-2]) > 1 and not any(target.scale.strides[:-2])
    large = target.block == WHOLE and math.prod(source.shape[-2:]) > 2 * _CHUNK
    if not source.size or not (shared or large):
        return [Pass(_blocks_call(source, target, levels, dtype, hardware), _AS_GIVEN)], 0
    first, ranges = _chunk_ranges(source, workspace, hardware)
    grids = [target.scale, target.zero]
    if shared:
        ranges = ArraySpec.dense("float32", (1, ranges.size))
        grids = [grid and ArraySpec.dense(grid.dtype, (1, 1)) for grid in grids]
    second = _blocks_call(ranges, OperandSpec(ranges, grids[0], grids[1]), levels, None, hardware)
    third = _scales_call(source, target, levels, dtype, factor, hardware)
    return [first, Pass(second, ((workspace, 0), *_AS_GIVEN[1:])), Pass(third, _AS_GIVEN)], ranges.nbytes
