"""Grades the elements of one tile against float64 arithmetic."""

from typing import NamedTuple

import numpy as np

from unigemm.dtypes import DTYPES, saturates
from unigemm.host_numbers import Array, cuts, round_to
from unigemm.verification.bounds import EXTRA_ROUNDINGS, SumError, sum_error
from unigemm.verification.tiles import SAMPLE_RUN, TILE, Reader, Tile
from unigemm.verification.tolerances import Allowance

PASSED, SUSPECT, FAILED = range(3)

_ACTIVATION_SLOPE = 1.13  # the steepest of them
# Vendor libraries compute GELU with the hardware's tanh, and for narrow results perhaps in float16.
_GELU_ERROR = {8: 2.0**-10, 16: 2.0**-10, 32: 2.0**-15, 64: 0.0}  # by the result's bits


class Graded(NamedTuple):
    """Arrays of a tile's shape."""

    got: Array
    exact: Array
    error: Array
    bound: Array  # up to which an element passes
    grades: Array
    telling: Array  # whether an element would show a fault: it is finite, unsaturated and clear of 0


def _product(a: Array, b: Array) -> Array:
    """`a @ b`. A sample is multiplied in pieces too small for BLAS to wake its threads, which can take milliseconds."""
    if max(a.shape[-2], b.shape[-1]) > 3 * SAMPLE_RUN:
        return np.asarray(a @ b)
    return np.asarray(sum(a[..., inner] @ b[..., inner, :] for inner in cuts(a.shape[-1], TILE)))


def _sums(reader: Reader, tile: Tile) -> tuple[Array, Array]:
    """Each sum of terms, and the root of the sum of their squares."""
    total, spread = np.zeros(tile.shape), np.zeros(tile.shape)
    for a, b in reader.operands(tile):
        total += _product(a, b)
        if "float64" in (reader.spec.a.dtype, reader.spec.b.dtype):  # their squares can overflow or vanish
            rows, cols = (np.abs(x).max(axis, keepdims=True).clip(1e-300) for x, axis in ((a, -1), (b, -2)))
            spread = np.hypot(spread, np.sqrt(_product(np.square(a / rows), np.square(b / cols))) * rows * cols)
        else:
            spread = np.hypot(spread, np.sqrt(_product(np.square(a, out=a), np.square(b, out=b))))
    return total, spread


def _worst_sum_error(reader: Reader, tile: Tile, error: SumError) -> Array:
    """Infinite where a partial sum may overflow the accumulator, even if the total would not."""
    spec = reader.spec
    magnitude, rows, cols = np.zeros(tile.shape), np.zeros(tile.shape), np.zeros(tile.shape)
    for a, b in reader.operands(tile):
        magnitude += _product(np.abs(a), np.abs(b))
        magnitude += np.where((np.abs(b) > error.largest_b).any(-2, keepdims=True), np.inf, 0)
        rows += np.abs(a).sum(-1, keepdims=True)
        cols += np.abs(b).sum(-2, keepdims=True)
    worst = error.worst * magnitude + error.b_underflow * rows + error.a_underflow * cols + error.underflow
    if spec.accumulator == "int32":
        return worst
    # A kernel may sum the values of a quantized operand before it scales them.
    largest = magnitude
    for scale, values, others in ((spec.b_scale, spec.b, rows), (spec.a_scale, spec.a, cols)):
        largest = np.maximum(largest, 2 * DTYPES[values.dtype].highest * others) if scale else largest
    return np.where(largest > DTYPES[spec.accumulator].highest, np.inf, worst)


def grade(reader: Reader, tile: Tile, allowed: Allowance, *, gpu: bool) -> Graded:
    """Compares a tile of the result with its exact values."""
    spec, dtype = reader.spec, DTYPES[reader.spec.d.dtype]
    got, ending, error = reader.result(tile), reader.ending(tile), sum_error(spec, tensor_cores=gpu)
    total, spread = _sums(reader, tile)
    inner, unlimited = ending.inner(total), ending.unlimited(total)
    exact = ending.limited(unlimited)
    if allowed.rounded:
        exact = unlimited = round_to(exact, spec.d.dtype).astype(np.float64)
    same = (got == exact) | (np.isnan(got) & np.isnan(exact))
    tolerance = allowed.tolerance.atol + allowed.tolerance.rtol * np.abs(exact)

    epilogue = DTYPES[spec.epilogue_dtype]
    size = np.abs(spec.alpha * total) + np.abs(spec.beta * ending.c) + np.abs(ending.bias)
    rounding = EXTRA_ROUNDINGS * 2.0 ** (1 - epilogue.digits) * size + epilogue.tiniest
    if spec.activation == "gelu_tanh" and gpu:
        rounding = rounding + _GELU_ERROR[dtype.bits] * np.abs(inner)

    def slack(of_sum: Array) -> Array:
        slope = _ACTIVATION_SLOPE if spec.activation else 1
        return np.asarray(slope * np.abs(ending.outer) * (abs(spec.alpha) * of_sum + rounding))

    def within(extra: Array) -> Array:
        """Whether a value within `extra` of the exact one can round to the result."""
        low, high = unlimited - extra, unlimited + extra
        overflowed = np.where(got > 0, high > dtype.highest, low < dtype.lowest) & np.isinf(got)
        if saturates(spec.d.dtype):
            low, high = np.minimum(low, dtype.highest), np.maximum(high, dtype.lowest)
        near = (got >= low - tolerance) & (got <= high + tolerance) & np.isfinite(got)
        return np.asarray(same | (np.isfinite(unlimited) & (near | overflowed)))

    usual = np.zeros(tile.shape) if allowed.fixed else slack(error.usual * (spread + np.abs(total)))
    grades = np.where(within(usual), PASSED, FAILED)
    if grades.any() and not allowed.fixed:
        worst = _worst_sum_error(reader, tile, error)
        # What an infinity turns into depends on the order of the steps, and an overflow makes one.
        infinite_input = ~np.isfinite(inner) & (~np.isfinite(got) | (np.abs(got) >= dtype.highest) | dtype.integer)
        overflow = (np.isinf(worst) | (size > epilogue.highest)) & (
            np.isfinite(inner) | (spec.accumulator == "float64")
        )
        special_scale = ~np.isfinite(total) & reader.has_special_scales(tile)
        excused = within(slack(worst)) | infinite_input | overflow | special_scale
        grades[(grades > PASSED) & excused] = SUSPECT
    difference = np.where(same, 0, np.where(np.isnan(got - exact), np.inf, np.abs(got - exact)))
    telling = (spread * spec.alpha != 0) & (np.abs(exact) > tolerance + usual) & (exact == unlimited)
    return Graded(got, exact, difference, tolerance + usual, grades, telling & np.isfinite(exact))
