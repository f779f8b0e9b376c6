"""The transforms, in NumPy."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from unigemm import GemmSpec
from unigemm.dtypes import DTYPES, least_scale, symmetric_top
from unigemm.groups import group_rows
from unigemm.hookspec import Step
from unigemm.host_memory import host_view
from unigemm.host_numbers import (
    Array,
    Index,
    apply_by_block,
    batch_chunks,
    block_index,
    cuts,
    decode,
    round_to,
    widen,
)
from unigemm.layout import PACKED_K, ArraySpec, Block, OperandSpec, conversion_dtype, round_up
from unigemm_reference.product import apply_outer_scales, finish

_PIECE_ELEMENTS = 1 << 19


def _pieces(array: ArraySpec) -> Iterator[Index]:
    """Indices that cover `array` in runs along its contiguous axis, so that temporaries stay small."""
    *batch, rows, cols = array.shape
    long, other = (rows, cols) if array.column_major else (cols, rows)
    length = max(1, min(long, _PIECE_ELEMENTS))
    for chunk in batch_chunks(tuple(batch), _PIECE_ELEMENTS // max(1, rows * cols)):
        for lines in cuts(other, _PIECE_ELEMENTS // length):
            for run in cuts(long, length):
                yield (*chunk, run, lines) if array.column_major else (*chunk, lines, run)


def _step(work: Callable[[Sequence[int]], None]) -> Step:
    def launch(pointers: Sequence[int], stream: int) -> None:
        with np.errstate(all="ignore"):
            work(pointers)

    return Step(launch)


class HostTransforms:
    """`unigemm.hookspec.Transforms` for the CPU."""

    def convert(self, source: OperandSpec, target: ArraySpec, factor: float = 1.0) -> Step:
        dtype = conversion_dtype(source, target)

        def work(pointers: Sequence[int]) -> None:
            written = host_view(pointers[3], target)
            if target.shape != source.values.shape:
                written[...] = 0
            for index in _pieces(source.values):
                values = decode(source, pointers, index, dtype)
                written[index] = round_to(values if factor == 1 else values * factor, target.dtype)

        return _step(work)

    def spread(self, source: ArraySpec | None, block: Block, target: ArraySpec, factor: float = 1.0) -> Step:
        def work(pointers: Sequence[int]) -> None:
            values = np.ones((1, 1)) if source is None else widen(host_view(pointers[0], source), "float64")
            for axis, extent in zip((-2, -1), block, strict=True):
                covering = np.arange(target.shape[axis]) // extent if extent > 0 and source else [0]
                beyond = [(0, int(other == axis)) for other in range(-values.ndim, 0)]
                values = np.pad(values, beyond).take(covering, axis, mode="clip")
            host_view(pointers[1], target)[...] = round_to(values * factor, target.dtype)

        return _step(work)

    def epilogue(self, spec: GemmSpec, sums: ArraySpec) -> Step:
        def work(pointers: Sequence[int]) -> None:
            for index in _pieces(sums):
                block = host_view(pointers[0], sums)[index].astype(spec.epilogue_dtype)
                finish(spec, pointers, index, apply_outer_scales(spec, pointers, index, block))

        return _step(work)

    def keep_group(self, spec: GemmSpec, source: ArraySpec, group: int) -> Step:
        def work(pointers: Sequence[int]) -> None:
            rows = group_rows(spec, pointers[1])[group]
            host_view(pointers[2], spec.d)[rows] = host_view(pointers[0], source)[rows] if group < spec.groups else 0

        return _step(work)

    def extremes(self, source: ArraySpec) -> Step:
        def work(pointers: Sequence[int]) -> None:
            values = host_view(pointers[0], source)
            host_view(pointers[1], ArraySpec.dense("float32", (2,)))[:] = values.min(), values.max()

        return _step(work)

    def quantize(self, source: ArraySpec, target: OperandSpec, dtype: str, method: str, factor: float) -> Step:
        return _step(functools.partial(_quantize, source, target, dtype, method, factor))

    def pack(self, codes: ArraySpec, target: ArraySpec) -> Step:
        *batch, k, n = codes.shape
        stored = ArraySpec.dense("uint8", (*batch, n, round_up(k, PACKED_K) // 2))
        offset = 8 if target.dtype == "int4" else 0

        def work(pointers: Sequence[int]) -> None:
            columns, written = host_view(pointers[0], codes).mT, host_view(pointers[1], stored)
            for cut in cuts(n, max(1, _PIECE_ELEMENTS * n // max(1, codes.size))):
                nibbles = np.zeros((*batch, cut.stop - cut.start, 2 * stored.shape[-1]), np.uint8)
                nibbles[..., :k] = columns[..., cut, :]
                nibbles += offset
                written[..., cut, :] = nibbles[..., 0::2] | nibbles[..., 1::2] << 4

        return _step(work)

    def unpack(self, data: ArraySpec, codes: ArraySpec, order: Sequence[int], flip: int, offset: int) -> Step:
        def work(pointers: Sequence[int]) -> None:
            stored, written = host_view(pointers[0], data)[0], host_view(pointers[1], codes)[0]
            for cut in cuts(data.size, _PIECE_ELEMENTS):
                words = np.pad(stored[cut], (0, -stored[cut].size % 4)).reshape(-1, 4)
                nibbles = np.stack([words[:, nibble // 2] >> nibble % 2 * 4 & 15 for nibble in order], -1).ravel()
                written[2 * cut.start : 2 * cut.stop] = (nibbles[: 2 * stored[cut].size].view(np.int8) ^ flip) - offset

        return _step(work)

    def packing(self, weights: OperandSpec) -> None:
        return None


def _block_ranges(source: ArraySpec, pointer: int, grid: ArraySpec, block: Block) -> tuple[Array, Array]:
    """The least and the greatest value of each block, with 0 among them."""
    ranges = np.zeros(grid.shape, np.float32), np.zeros(grid.shape, np.float32)
    for index in _pieces(source):
        values = decode(OperandSpec(source), [pointer, 0, 0], index, "float32")
        blocks = block_index(index, block)
        for extreme, found in zip((np.minimum, np.maximum), ranges, strict=True):
            reduced = values
            for axis in (-2, -1) if source.column_major else (-1, -2):
                if block[axis] != 1:
                    starts = np.arange(blocks[axis].start, blocks[axis].stop) * block[axis] - index[axis].start
                    reduced = extreme.reduceat(reduced, starts.clip(0), axis)
            extreme(found[blocks], reduced, out=found[blocks])
    shared = tuple(axis for axis, stride in enumerate(grid.strides[:-2]) if not stride)
    return ranges[0].min(shared, keepdims=True, initial=0), ranges[1].max(shared, keepdims=True, initial=0)


def _quantize(
    source: ArraySpec, target: OperandSpec, dtype: str, method: str, factor: float, pointers: Sequence[int]
) -> None:
    kind, zero = DTYPES[dtype], np.array(8.0)
    if target.scale and method != "given":
        low, high = _block_ranges(source, pointers[0], target.scale, target.block)
        top = np.float32(symmetric_top(dtype))
        width = (high - low) / np.float32(kind.highest - kind.lowest)
        scale = width if method == "asymmetric" else np.maximum(high, -low) / top
        least = np.float32(least_scale(target.scale.dtype))
        scale = round_to(np.where(high == low, np.float32(1), np.maximum(scale, least)), target.scale.dtype)
        host_view(pointers[2], target.scale)[...] = scale
        if method == "asymmetric":
            zero = np.clip(kind.lowest - np.rint(low / widen(scale, "float32")), kind.lowest, kind.highest)
    if target.zero:
        host_view(pointers[3], target.zero)[...] = round_to(zero, "int8")
    written = host_view(pointers[1], target.values)
    scales, zeros = (
        grid and widen(host_view(pointer, grid), "float32")
        for grid, pointer in zip(target.arrays[1:], pointers[2:4], strict=True)
    )
    for index in _pieces(source):
        shape = tuple(cut.stop - cut.start for cut in index)
        values = np.broadcast_to(decode(OperandSpec(source), pointers, index, "float32"), shape).copy(order="K")
        blocks = block_index(index, target.block)
        if scales is None:
            values /= np.float32(factor)
        else:
            apply_by_block(np.divide, values, scales[blocks], index, target.block)
        if zeros is not None:
            apply_by_block(np.add, np.rint(values, out=values), zeros[blocks], index, target.block)
        if dtype == "float4_e2m1fn":
            written[index] = round_to(np.nan_to_num(values), dtype).view(np.int8) & 15
        elif kind.bits == 4:
            written[index] = round_to(np.clip(values, kind.lowest, kind.highest), "int8")
        else:
            written[index] = round_to(values, dtype)
