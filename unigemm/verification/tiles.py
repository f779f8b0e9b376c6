"""The parts of a result that are compared at one time, and the reading of what they need."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unigemm.dtypes import DTYPES, saturates
from unigemm.host_memory import Fetch
from unigemm.host_numbers import Array, Index, activate, batch_chunks, block_index, cuts, decode
from unigemm.layout import ArraySpec, OperandSpec, Shape
from unigemm.spec import BIAS, OUT_SCALE, A, B, C, D, GemmSpec

TILE = 1024  # rows and columns at a time, which bounds the memory used
TILE_ELEMENTS = 1 << 22
SAMPLE_RUN = 4  # neighbours cost no more to fetch than one line does
_MOST_UNSAMPLED, _MOST_UNSAMPLED_FLOPS = 1 << 12, 1 << 22  # up to which a sample would save little
_FIRST = [slice(0, 1)]


class Tile(NamedTuple):
    """Where some runs of rows cross some runs of columns, in a part of the batch."""

    batch: Index
    rows: Sequence[slice]
    cols: Sequence[slice]

    @property
    def shape(self) -> Shape:
        return tuple(sum(run.stop - run.start for run in runs) for runs in self._runs)

    @property
    def indices(self) -> list[Array]:
        """For each axis, where in the result its elements are."""
        return [np.r_[tuple(runs)] for runs in self._runs]

    @property
    def _runs(self) -> list[Sequence[slice]]:
        return [*([cut] for cut in self.batch), self.rows, self.cols]


def all_tiles(spec: GemmSpec, wanted: slice) -> Iterator[Tile]:
    """Tiles that cover the `wanted` rows of the result."""
    rows, cols = min(wanted.stop - wanted.start, TILE), min(spec.n, TILE)
    matrices = TILE_ELEMENTS // max(1, rows * cols + (rows + cols) * min(spec.k, 4 * TILE))
    for batch in batch_chunks(spec.batch_shape, matrices):
        for row_run, col_run in itertools.product(cuts(wanted.stop, TILE, wanted.start), cuts(spec.n, TILE)):
            yield Tile(batch, [row_run], [col_run])


def _sample_runs(lines: slice) -> list[slice]:
    size = lines.stop - lines.start
    if size <= 3 * SAMPLE_RUN:
        return [lines]
    # The inner run sits at an irrational fraction, so that it falls differently within tiles of any size.
    starts = (lines.start + int((size - SAMPLE_RUN) * fraction) for fraction in (0, 0.618034, 1))
    return [slice(start, start + SAMPLE_RUN) for start in starts]


def sampled_tiles(spec: GemmSpec, wanted: slice) -> Iterator[Tile]:
    """A few columns and `wanted` rows, the first and the last among them, of the first and the last matrix."""
    if spec.d.size <= _MOST_UNSAMPLED and spec.flops <= _MOST_UNSAMPLED_FLOPS:
        yield from all_tiles(spec, wanted)
        return
    for position in dict.fromkeys([(0,) * len(spec.batch_shape), tuple(size - 1 for size in spec.batch_shape)]):
        yield Tile(tuple(slice(at, at + 1) for at in position), _sample_runs(wanted), _sample_runs(slice(0, spec.n)))


class Ending(NamedTuple):
    """What turns a tile's sums into its result: `outer * activation(alpha * sums + beta * c + bias)`."""

    alpha: float
    beta: float
    c: Array
    bias: Array
    activation: str | None
    outer: Array
    dtype: str

    def inner(self, sums: Array) -> Array:
        """The activation's argument."""
        return self.alpha * sums + self.beta * self.c + self.bias

    def unlimited(self, sums: Array) -> Array:
        """The result before it saturates."""
        return self.outer * activate(self.inner(sums), self.activation)

    def limited(self, values: Array) -> Array:
        """`values` within what the result's dtype holds, but not yet rounded."""
        kind = DTYPES[self.dtype]
        values = np.clip(values, kind.lowest, kind.highest) if saturates(self.dtype) else values
        return np.nan_to_num(values) if kind.integer else values


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


class Reader(NamedTuple):
    """Reads a plain product's arrays as float64. 4-bit weights must be in the portable packing."""

    spec: GemmSpec
    pointers: Sequence[int]
    fetch: Fetch
    written: ArraySpec  # how the result lies, which may be in another dtype than it was computed for
    rows: slice  # of the result that this product gives: all, or one group's

    def read(self, operand: OperandSpec, slot: int, tile: Tile) -> Array:
        """The rows and columns of `tile` in the operand whose pointers start at `slot`."""
        pointers = self.pointers[slot:]
        parts = [
            [decode(operand, pointers, (*tile.batch, rows, cols), "float64", self.fetch) for cols in tile.cols]
            for rows in tile.rows
        ]
        return _joined([_joined(row, -1) for row in parts], -2)

    def result(self, tile: Tile) -> Array:
        return np.broadcast_to(self.read(OperandSpec(self.written), D, tile), tile.shape)

    def operands(self, tile: Tile) -> Iterator[tuple[Array, Array]]:
        """The rows of a and the columns of b that a tile needs, a stretch of k at a time."""
        step = max(4 * TILE, TILE_ELEMENTS // max(tile.shape[-2:]) // TILE * TILE)
        for inner in cuts(self.spec.k, step):
            left, right = tile._replace(cols=[inner]), tile._replace(rows=[inner])
            yield self.read(self.spec.left, A, left), self.read(self.spec.right, B, right)

    def has_special_scales(self, tile: Tile) -> bool:
        """Whether a scale that the tile uses is infinite or NaN. The result then depends on when it is applied."""
        sides = (A, self.spec.left, tile.rows, -2), (B, self.spec.right, tile.cols, -1)
        for slot, operand, runs, axis in sides:
            for run in runs if operand.scale else ():
                index = [*tile.batch, *[slice(0, self.spec.k)] * 2]
                index[axis] = run
                *batch, rows, cols = block_index(tuple(index), operand.block)
                grid = OperandSpec(operand.scale or operand.values)
                if not np.isfinite(self.read(grid, slot + 1, Tile(tuple(batch), [rows], [cols]))).all():
                    return True
        return False

    def ending(self, tile: Tile) -> Ending:
        spec, nothing = self.spec, np.zeros(())
        c = self.read(OperandSpec(spec.c), C, tile) if spec.c else nothing
        bias = self.read(OperandSpec(spec.bias), BIAS, tile._replace(rows=_FIRST)) if spec.bias else nothing
        outer = np.asarray(spec.out_factor)
        if spec.out_scale:
            outer = outer * self.read(OperandSpec(spec.out_scale), OUT_SCALE, Tile(tile.batch, _FIRST, _FIRST))
        return Ending(spec.alpha, spec.beta, c, bias, spec.activation, outer, spec.d.dtype)
