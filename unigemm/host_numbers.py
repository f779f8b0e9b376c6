"""The arithmetic of a product on the host: decoding operands, the epilogue, and rounding."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unigemm.dtypes import DTYPES, FOUR_BIT, FP8, saturates
from unigemm.host_memory import Fetch, host_view
from unigemm.layout import ArraySpec, OperandSpec, Shape, ceil_div

Index = tuple[slice, ...]  # one slice, with a start and a stop, for each axis
Array = NDArray[Any]


def cuts(size: int, step: int, first: int = 0) -> list[slice]:
    """Slices of at most `step` that cover `size`, from `first` on."""
    return [slice(start, min(start + step, size)) for start in range(first, size, step)]


def batch_chunks(batch: Shape, most: int) -> Iterator[Index]:
    """Indices that cover the batch axes, each taking no more than `most` matrices (or one)."""
    steps = []
    for size in reversed(batch):
        steps.append(max(1, min(size, most)))
        most //= max(size, 1)
    return itertools.product(*map(cuts, batch, reversed(steps)))


def fetch_part(pointer: int, array: ArraySpec, index: Index, fetch: Fetch = host_view) -> Array:
    """A part of an array, as it is stored."""
    offset, part = array.part(index)
    return fetch(pointer + offset, part)


@functools.cache
def _byte_table(name: str, dtype: str) -> Array:
    """What each byte stands for: one fp8 value, or the two 4-bit values in it."""
    codes = np.arange(256, dtype=np.uint8)
    if name in FOUR_BIT:
        codes = np.stack([codes & 15, codes >> 4], -1) ^ np.uint8(8 * (name == "int4"))
    with np.errstate(invalid="ignore"):
        return codes.view(DTYPES[name].numpy).astype(dtype)


def widen(values: Array, dtype: str) -> Array:
    """`values` as float32 or float64, in the same order in memory; a copy only if the dtype differs."""
    if values.dtype.name not in FP8:
        return values.astype(dtype, copy=False)
    # A table is several times faster than ml_dtypes' conversion.
    if values.ndim > 1 and abs(values.strides[-2]) < abs(values.strides[-1]):
        return widen(values.mT, dtype).mT
    return _byte_table(values.dtype.name, dtype).take(values.view(np.uint8), mode="wrap")


def _unpack(pointer: int, array: ArraySpec, index: Index, dtype: str, fetch: Fetch) -> Array:
    *batch, rows, cols = index
    pairs = slice(rows.start // 2, ceil_div(rows.stop, 2))
    strides = (*(stride // 2 for stride in array.strides[:-2]), array.strides[-1] // 2, 1)
    stored = fetch_part(pointer, ArraySpec("uint8", (), strides), (*batch, cols, pairs), fetch)
    codes = _byte_table(array.dtype, dtype).take(stored, axis=0, mode="wrap")
    skipped = rows.start % 2
    return codes.reshape(*stored.shape[:-1], 2 * stored.shape[-1]).mT[
        ..., skipped : skipped + rows.stop - rows.start, :
    ]


def block_index(index: Index, block: Sequence[int]) -> Index:
    """The scales that a part of a matrix needs."""
    needed = (
        slice(0, 1) if extent < 0 else slice(cut.start // extent, ceil_div(cut.stop, extent))
        for cut, extent in zip(index[-2:], block, strict=True)
    )
    return (*index[:-2], *needed)


def apply_by_block(operation: np.ufunc, values: Array, grid: Array, index: Index, block: Sequence[int]) -> None:
    """`values = operation(values, grid)` in place, where `grid` is the `block_index` part of the scales."""
    for axis, cut, extent in zip((-2, -1), index[-2:], block, strict=True):
        if extent > 1 and grid.shape[axis] > 1 and (cut.start % extent or cut.stop % extent):
            grid = grid.take(np.arange(cut.start, cut.stop) // extent - cut.start // extent, axis)
    if values.size:
        (rows, cols), (grid_rows, grid_cols) = values.shape[-2:], grid.shape[-2:]
        # Splitting axes never copies, so this writes through to `values`.
        blocks = values.reshape(*values.shape[:-2], grid_rows, rows // grid_rows, grid_cols, cols // grid_cols)
        operation(blocks, grid[..., :, None, :, None], out=blocks)


def decode(operand: OperandSpec, pointers: Sequence[int], index: Index, dtype: str, fetch: Fetch = host_view) -> Array:
    """A part of `(values - zero) * scale` as float32 or float64. Batch axes that nothing varies along have size 1."""
    varies = [any(array and array.strides[axis] for array in operand.arrays) for axis in range(len(index) - 2)]
    index = (*(cut if varying else slice(0, 1) for cut, varying in zip(index, varies, strict=False)), *index[-2:])
    if operand.values.dtype in FOUR_BIT:
        values = _unpack(pointers[0], operand.values, index, dtype, fetch)
    else:
        stored = fetch_part(pointers[0], operand.values, index, fetch)
        values = widen(stored, dtype)
        if values is stored and (operand.scale or operand.zero):
            values = values.copy(order="K")
    for operation, slot, grid in ((np.subtract, 2, operand.zero), (np.multiply, 1, operand.scale)):
        if grid:
            numbers = widen(fetch_part(pointers[slot], grid, block_index(index, operand.block), fetch), dtype)
            apply_by_block(operation, values, numbers, index, operand.block)
    return values


def activate(x: Array, activation: str | None) -> Array:
    """The activation of `x`."""
    if activation is None:
        return x
    if activation == "relu":
        return np.maximum(x, 0)
    # 0.5 * (1 + tanh(y)) is sigmoid(2 * y), which does not cancel for negative x.
    gate = x if activation == "silu" else 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return np.asarray(x / (1 + np.exp(-gate)))


def _to_float32_odd(x: Array) -> Array:
    """Rounds float64 to odd, so that a second rounding to a narrower type is as good as a single one."""
    narrow = x.astype(np.float32)
    bits = narrow.view(np.uint32)
    bits -= np.abs(narrow) > np.abs(x)
    bits |= narrow != x
    return narrow


def round_to(x: Array, dtype: str) -> Array:
    """float32 or float64 rounded once to nearest even. fp8 and integers saturate, and NaN becomes an integer 0."""
    kind = DTYPES[dtype]
    if kind.integer:
        wide = x.astype(np.float64, copy=False) if kind.bits > 16 else x
        return np.asarray(np.nan_to_num(np.clip(np.rint(wide), kind.lowest, kind.highest)), kind.numpy)
    if saturates(dtype):
        x = np.clip(x, kind.lowest, kind.highest)
    if x.dtype == np.float64 and kind.bits < 32:
        x = _to_float32_odd(x)
    return x.astype(kind.numpy, copy=False)
