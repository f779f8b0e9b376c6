"""The product, converted and multiplied a block at a time."""

from collections.abc import Sequence

import numpy as np

from unigemm import GemmSpec
from unigemm.groups import group_pointers, group_rows, group_steps, one_group
from unigemm.host_memory import host_view
from unigemm.host_numbers import Array, Index, activate, batch_chunks, cuts, decode, round_to
from unigemm.layout import OperandSpec
from unigemm.spec import BIAS, OFFSETS, OUT_SCALE, A, B, C, D

_BLOCK_ELEMENTS = 1 << 22  # of a converted block, at most
_CACHED_ELEMENTS = 1 << 17  # of a block that is multiplied while it is still in the cache
_BLOCK_K = 4096
_EXACT_K = 1024  # float32 sums this many int8 products exactly


def finish(spec: GemmSpec, pointers: Sequence[int], index: Index, sums: Array) -> None:
    """Applies the epilogue to a block of sums, which it may overwrite, and stores the block in d."""
    dtype, first = spec.epilogue_dtype, slice(0, 1)
    x = sums.astype(dtype, copy=False)
    if spec.alpha != 1:
        x *= spec.alpha
    if spec.c:
        x += spec.beta * decode(OperandSpec(spec.c), pointers[C:], index, dtype)
    if spec.bias:
        x += decode(OperandSpec(spec.bias), pointers[BIAS:], (*index[:-2], first, index[-1]), dtype)
    x = activate(x, spec.activation)
    if spec.out_scale:
        x *= decode(OperandSpec(spec.out_scale), pointers[OUT_SCALE:], (*index[:-2], first, first), dtype)
    if spec.out_factor != 1:
        x *= spec.out_factor
    host_view(pointers[D], spec.d)[index] = round_to(x, spec.d.dtype)


def apply_outer_scales(spec: GemmSpec, pointers: Sequence[int], index: Index, sums: Array) -> Array:
    """A block of sums times the scales of its rows and columns."""
    x = sums.astype(spec.epilogue_dtype, copy=False)
    for slot, scale, axis, extent in ((A, spec.a_scale, -2, spec.a_block[0]), (B, spec.b_scale, -1, spec.b_block[1])):
        if scale:
            scales = host_view(pointers[slot + 1], scale)[index[:-2]]
            covering = np.arange(index[axis].start, index[axis].stop) // extent if extent > 0 else [0]
            x *= scales.take(covering, axis).astype(x.dtype)
    return x


class Product:
    """The kernel for one spec."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.exact = spec.accumulator == "int32"
        self.dtype = "float64" if spec.accumulator == "float64" else "float32"
        arrays = spec.arrays
        plain = arrays.keys() == {"a", "b", "d"} and spec.alpha == spec.out_factor == 1 and not spec.activation
        # NumPy would copy whole what its BLAS cannot read, or multiply it with a slow loop.
        readable = all(
            array.dtype == self.dtype and array.alignment >= array.itemsize and 1 in array.strides[-2:]
            for array in arrays.values()
        )
        direct = plain and readable and all(stride >= 0 for array in arrays.values() for stride in array.strides)
        self.name = f"numpy {self.dtype}" + ("" if direct else " in blocks")
        self.multiply = self._multiply_whole if direct else self._multiply_blocks

    def launch(self, pointers: Sequence[int], stream: int) -> None:
        self.multiply(pointers, slice(0, self.spec.m))

    def _multiply_whole(self, pointers: Sequence[int], wanted: slice) -> None:
        a, d = host_view(pointers[A], self.spec.a), host_view(pointers[D], self.spec.d)
        with np.errstate(all="ignore"):
            np.matmul(a[..., wanted, :], host_view(pointers[B], self.spec.b), d[..., wanted, :])

    def _multiply_blocks(self, pointers: Sequence[int], wanted: slice) -> None:
        spec = self.spec
        # Scales that are constant along k are applied to the sums, which is both exact and less work.
        outer = not spec.scales_vary_along_k
        left, right = (side._replace(scale=None) if outer else side for side in (spec.left, spec.right))
        depth = max(1, min(spec.k, _EXACT_K if self.exact else _BLOCK_K))
        rows = min(wanted.stop - wanted.start, _BLOCK_ELEMENTS // max(depth, _EXACT_K))
        # Few rows do not repay a trip through memory, so their blocks of b are small.
        wide = _BLOCK_ELEMENTS if rows > 32 or not spec.b.column_major else _CACHED_ELEMENTS
        cols = min(spec.n, max(16, wide // max(depth, rows)))
        inner = cuts(spec.k, depth) or [slice(0, 0)]
        with np.errstate(all="ignore"):
            for batch in batch_chunks(spec.batch_shape, _BLOCK_ELEMENTS // (rows * cols + (rows + cols) * depth)):
                for row_cut in cuts(wanted.stop, rows, wanted.start):
                    converted: dict[int, Array] = {}
                    for col_cut in cuts(spec.n, cols):
                        index = (*batch, row_cut, col_cut)
                        sums = None
                        for k_cut in inner:
                            a = converted.get(k_cut.start)
                            if a is None:
                                a = decode(left, pointers[A:], (*batch, row_cut, k_cut), self.dtype)
                                if (len(converted) + 1) * a.size <= 4 * _BLOCK_ELEMENTS:
                                    converted[k_cut.start] = a
                            part = a @ decode(right, pointers[B:], (*batch, k_cut, col_cut), self.dtype)
                            part = part.astype(np.float64) if self.exact else part
                            sums = part if sums is None else np.add(sums, part, out=sums)
                        self._store(pointers, index, np.asarray(sums), outer)

    def _store(self, pointers: Sequence[int], index: Index, sums: Array, outer: bool) -> None:
        shape = tuple(cut.stop - cut.start for cut in index)
        sums = sums if sums.shape == shape else np.broadcast_to(sums, shape).copy()
        finish(self.spec, pointers, index, apply_outer_scales(self.spec, pointers, index, sums) if outer else sums)


class GroupedProduct:
    """The kernel for a spec with offsets: a plain product for the rows of each group."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec, self.plain, self.steps = spec, Product(one_group(spec)), group_steps(spec)
        self.name = f"{self.plain.name} by group"

    def launch(self, pointers: Sequence[int], stream: int) -> None:
        *groups, beyond = group_rows(self.spec, pointers[OFFSETS])
        for group, rows in enumerate(groups):
            if rows.stop > rows.start:
                self.plain.multiply(group_pointers(pointers, self.steps, group), rows)
        host_view(pointers[D], self.spec.d)[beyond] = 0
