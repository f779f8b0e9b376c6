"""Compares all of a result, or a sample of it, with float64 arithmetic."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unigemm.dtypes import DTYPES, saturates
from unigemm.host_memory import Fetch
from unigemm.host_numbers import Array, Index, activate, batch_chunks, cuts, decode
from unigemm.layout import OperandSpec
from unigemm.spec import BIAS, OUT_SCALE, A, B, C, D, GemmSpec
from unigemm.verification.bounds import EXTRA_ROUNDINGS, sum_error
from unigemm.verification.report import VERDICTS, Element, Verification
from unigemm.verification.tolerances import Allowance

_TILE = 1024  # rows and columns at a time, which bounds the memory used
_TILE_ELEMENTS = 1 << 22
_SAMPLE_RUN = 4  # neighbours cost no more to fetch than one line does
_ACTIVATION_SLOPE = 1.13  # the steepest of them
# Vendor libraries compute GELU with the hardware's tanh, and for narrow results perhaps in float16.
_GELU_ERROR = {8: 2.0**-10, 16: 2.0**-10, 32: 2.0**-15, 64: 0.0}  # by the result's bits


class Tile(NamedTuple):
    """Where some runs of rows cross some runs of columns, in a part of the batch."""

    batch: Index
    rows: Sequence[slice]
    cols: Sequence[slice]


def all_tiles(spec: GemmSpec) -> Iterator[Tile]:
    """Tiles that cover the result."""
    rows, cols = min(spec.m, _TILE), min(spec.n, _TILE)
    matrices = _TILE_ELEMENTS // max(1, rows * cols + (rows + cols) * min(spec.k, 4 * _TILE))
    for batch in batch_chunks(spec.batch_shape, matrices):
        for row_run, col_run in itertools.product(cuts(spec.m, _TILE), cuts(spec.n, _TILE)):
            yield Tile(batch, [row_run], [col_run])


def _sample_runs(size: int) -> list[slice]:
    if size <= 3 * _SAMPLE_RUN:
        return [slice(0, size)]
    # The inner run sits at an irrational fraction, so that it falls differently within tiles of any size.
    starts = (int((size - _SAMPLE_RUN) * fraction) for fraction in (0, 0.618034, 1))
    return [slice(start, start + _SAMPLE_RUN) for start in starts]


def sampled_tiles(spec: GemmSpec) -> Iterator[Tile]:
    """A few rows and columns, the first and the last among them, of the first and the last matrix."""
    for position in dict.fromkeys([(0,) * len(spec.batch_shape), tuple(size - 1 for size in spec.batch_shape)]):
        yield Tile(tuple(slice(at, at + 1) for at in position), _sample_runs(spec.m), _sample_runs(spec.n))


def _count(runs: Sequence[slice]) -> int:
    return sum(run.stop - run.start for run in runs)


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _product(a: Array, b: Array) -> Array:
    """`a @ b`. A sample is multiplied in pieces too small for BLAS to wake its threads, which can take milliseconds."""
    if max(a.shape[-2], b.shape[-1]) > 3 * _SAMPLE_RUN:
        return np.asarray(a @ b)
    return np.asarray(sum(a[..., inner] @ b[..., inner, :] for inner in cuts(a.shape[-1], _TILE)))


def _norm(x: Array) -> float:
    largest = float(np.abs(x).max(initial=0))
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < math.inf else largest


class Comparison:
    """The elements of one result against their exact values. 4-bit weights must be in the portable packing."""

    def __init__(self, spec: GemmSpec, pointers: Sequence[int], fetch: Fetch, allowed: Allowance, gpu: bool) -> None:
        self.spec, self.pointers, self.fetch, self.allowed, self.gpu = spec, pointers, fetch, allowed, gpu
        self.error = sum_error(spec, tensor_cores=gpu)

    def over(self, tiles: Iterator[Tile]) -> Verification:
        """The verdict on `tiles`."""
        counts, worst, rank = np.zeros(len(VERDICTS), np.int64), None, (-1, -1.0)
        error_norm = exact_norm = 0.0
        informative = not self.spec.k
        with np.errstate(all="ignore"):
            for tile in tiles:
                got, exact, error, bound, grades, telling = self._grade(tile)
                counts += np.bincount(grades.ravel(), minlength=len(VERDICTS))
                excess = np.where(grades == grades.max(), np.nan_to_num(error / bound), -1)
                at = np.unravel_index(excess.argmax(), excess.shape)
                if (grades[at], excess[at]) > rank:
                    rank = grades[at], excess[at]
                    axes = [*([cut] for cut in tile.batch), tile.rows, tile.cols]
                    position = tuple(int(np.r_[tuple(runs)][i]) for runs, i in zip(axes, at, strict=True))
                    worst = Element(position, *(float(x[at]) for x in (got, exact, error, bound)))
                finite = np.isfinite(error) & np.isfinite(exact)
                error_norm = math.hypot(error_norm, _norm(error[finite]))
                exact_norm = math.hypot(exact_norm, _norm(exact[finite]))
                informative |= telling
        relative = error_norm / exact_norm if exact_norm else math.inf if error_norm else 0.0
        verdict = VERDICTS[max(0, int(rank[0]))]
        return Verification(verdict, worst, int(counts.sum()), int(counts[1]), int(counts[2]), relative, informative)

    def _read(self, operand: OperandSpec, slot: int, tile: Tile) -> Array:
        pointers = self.pointers[slot:]
        parts = [
            [decode(operand, pointers, (*tile.batch, rows, cols), "float64", self.fetch) for cols in tile.cols]
            for rows in tile.rows
        ]
        return _joined([_joined(row, -1) for row in parts], -2)

    def _operands(self, tile: Tile) -> Iterator[tuple[Array, Array]]:
        """The rows of a and the columns of b, a stretch of k at a time."""
        step = max(4 * _TILE, _TILE_ELEMENTS // max(_count(tile.rows), _count(tile.cols)) // _TILE * _TILE)
        for inner in cuts(self.spec.k, step):
            left, right = tile._replace(cols=[inner]), tile._replace(rows=[inner])
            yield self._read(self.spec.left, A, left), self._read(self.spec.right, B, right)

    def _sums(self, tile: Tile, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Each sum of terms, and the root of the sum of their squares."""
        total, spread = np.zeros(shape), np.zeros(shape)
        for a, b in self._operands(tile):
            total += _product(a, b)
            if "float64" in (self.spec.a.dtype, self.spec.b.dtype):  # their squares can overflow or vanish
                rows, cols = (np.abs(x).max(axis, keepdims=True).clip(1e-300) for x, axis in ((a, -1), (b, -2)))
                spread = np.hypot(spread, np.sqrt(_product(np.square(a / rows), np.square(b / cols))) * rows * cols)
            else:
                spread = np.hypot(spread, np.sqrt(_product(np.square(a, out=a), np.square(b, out=b))))
        return total, spread

    def _worst_sum_error(self, tile: Tile, shape: tuple[int, ...]) -> Array:
        magnitude, activations = np.zeros(shape), np.zeros(shape)
        for a, b in self._operands(tile):
            magnitude += _product(np.abs(a), np.abs(b))
            activations += np.abs(a).sum(-1, keepdims=True)
        worst = self.error.worst * magnitude + self.error.weight_underflow * activations + self.error.underflow
        # Partial sums may overflow the accumulator, even where the total would not.
        overflows = self.spec.accumulator != "int32" and magnitude > DTYPES[self.spec.accumulator].highest
        return np.where(overflows, np.inf, worst)

    def _grade(self, tile: Tile) -> tuple[Array, Array, Array, Array, Array, bool]:
        """The result, the exact values, the errors, the bounds, an index into VERDICTS, and whether it all tells."""
        spec, dtype = self.spec, DTYPES[self.spec.d.dtype]
        shape = (*(cut.stop - cut.start for cut in tile.batch), _count(tile.rows), _count(tile.cols))
        got = np.broadcast_to(self._read(OperandSpec(spec.d), D, tile), shape)
        total, spread = self._sums(tile, shape)

        first, inner = [slice(0, 1)], spec.alpha * total
        addends = [spec.beta * self._read(OperandSpec(spec.c), C, tile)] if spec.c else []
        addends += [self._read(OperandSpec(spec.bias), BIAS, tile._replace(rows=first))] if spec.bias else []
        size = np.abs(inner) + sum(map(np.abs, addends))
        inner = inner + sum(addends)
        outer = np.asarray(spec.out_factor)
        if spec.out_scale:
            outer = outer * self._read(OperandSpec(spec.out_scale), OUT_SCALE, Tile(tile.batch, first, first))
        unclipped = outer * activate(inner, spec.activation)
        exact = np.clip(unclipped, dtype.lowest, dtype.highest) if saturates(spec.d.dtype) else unclipped
        exact = np.nan_to_num(exact) if dtype.integer else exact

        epilogue = DTYPES[spec.epilogue_dtype]
        rounding = EXTRA_ROUNDINGS * 2.0 ** (1 - epilogue.digits) * size + epilogue.tiniest
        if spec.activation == "gelu_tanh" and self.gpu:
            rounding = rounding + _GELU_ERROR[dtype.bits] * np.abs(inner)
        rtol, atol = self.allowed.tolerance
        tolerance = atol + rtol * np.abs(exact)

        def slack(of_sum: Array) -> Array:
            slope = _ACTIVATION_SLOPE if spec.activation else 1
            return np.asarray(slope * np.abs(outer) * (abs(spec.alpha) * of_sum + rounding))

        def within(extra: Array) -> Array:
            """Whether a value within `extra` of the exact one can round to the result."""
            low, high = unclipped - extra, unclipped + extra
            overflowed = np.where(got > 0, high > dtype.highest, low < dtype.lowest) & np.isinf(got)
            if saturates(spec.d.dtype):
                low, high = np.minimum(low, dtype.highest), np.maximum(high, dtype.lowest)
            near = (got >= low - tolerance) & (got <= high + tolerance) & np.isfinite(got)
            return np.asarray(same | (np.isfinite(unclipped) & (near | overflowed)))

        same = (got == exact) | (np.isnan(got) & np.isnan(exact))
        usual = np.zeros(shape) if self.allowed.fixed else slack(self.error.usual * (spread + np.abs(total)))
        grades = np.where(within(usual), 0, 2)
        if grades.any() and not self.allowed.fixed:
            worst = slack(self._worst_sum_error(tile, shape))
            # Which special value an infinity turns into depends on when the scales are applied.
            special = ~np.isfinite(inner) & (~np.isfinite(got) | (np.abs(got) >= dtype.highest) | dtype.integer)
            grades[(grades > 0) & (within(worst) | special | (np.isinf(worst) & np.isfinite(inner)))] = 1
        error = np.where(same, 0, np.where(np.isnan(got - exact), np.inf, np.abs(got - exact)))
        telling = (spread * abs(spec.alpha) > 0) & (np.abs(exact) > tolerance + usual) & (exact == unclipped)
        return got, exact, error, tolerance + usual, grades, bool((telling & np.isfinite(exact)).any())
