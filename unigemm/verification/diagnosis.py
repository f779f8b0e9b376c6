"""Names the likely cause of a wrong result, from where its errors lie and which fault reproduces them."""

import math

import numpy as np

from unigemm.host_numbers import Array, round_to
from unigemm.verification.faults import Neighbourhood, candidate_faults
from unigemm.verification.grading import PASSED, Graded
from unigemm.verification.report import Element
from unigemm.verification.tiles import Reader, Tile

# A fault explains the errors if assuming it leaves less than this share of them.
_EXPLAINED = 0.25
# Errors below this share of the terms' own size are noise from rounding, not a wrong formula.
_NOISE = 0.3
_EVEN = 0.1  # the least median of such noise, as a share of its mean


class Spread:
    """Where in a result the wrong elements are."""

    def __init__(self) -> None:
        self.wrong = 0
        self.lines: tuple[set[int], set[int]] = set(), set()  # the rows and the columns that have any
        self.matrices: set[tuple[int, ...]] = set()
        self.values: set[str] = set()  # up to two of those that they hold
        self._tiles: list[Tile] = []

    def add(self, tile: Tile, graded: Graded) -> None:
        self._tiles.append(tile)
        wrong = graded.grades > PASSED
        if wrong.any():
            *batch, rows, cols = tile.indices
            self.wrong += int(wrong.sum())
            by_matrix = wrong.reshape(-1, *wrong.shape[-2:])
            self.lines[0].update(rows[by_matrix.any((0, 2))].tolist())
            self.lines[1].update(cols[by_matrix.any((0, 1))].tolist())
            for at in np.argwhere(wrong.any((-2, -1))):
                self.matrices.add(tuple(int(indices[i]) for indices, i in zip(batch, at, strict=True)))
            held = graded.got[wrong]
            self.values.update(f"{x:.9g}" for x in (held.min(), held.max(), held[0], held[-1]))

    def checked(self, axis: int) -> int:
        """How many rows (0) or columns (1) were compared."""
        runs = {(run.start, run.stop) for tile in self._tiles for run in (tile.rows, tile.cols)[axis]}
        return sum(stop - start for start, stop in runs)

    @property
    def solid(self) -> bool:
        """Whether the wrong elements fill most of where their rows and columns cross."""
        return self.wrong > 1 and 2 * self.wrong > len(self.matrices) * len(self.lines[0]) * len(self.lines[1])

    def describe(self) -> str:
        """The rows and columns, unless they are all those that were compared."""
        parts = []
        for axis, (name, lines) in enumerate(zip(("row", "column"), self.lines, strict=True)):
            low, high = min(lines), max(lines)
            if len(lines) == 1 < self.checked(axis):
                parts.append(f"{name} {low}")
            elif len(lines) < self.checked(axis):
                count = "" if len(lines) == high - low + 1 else f"{len(lines)} of "
                parts.append(f"{count}{name}s {low} to {high}")
        return ", ".join(parts)


def _distance(got: Array, predicted: Array) -> float:
    """The mean difference, where a special value in only one of them counts as a large one."""
    apart = np.where((got == predicted) | (np.isnan(got) & np.isnan(predicted)), 0, np.abs(got - predicted))
    finite = np.isfinite(apart)
    return float(np.where(finite, apart, max(np.abs(got[np.isfinite(got)]).max(initial=0), 1e-300)).mean())


def diagnose(reader: Reader, worst: Element, spread: Spread) -> str | None:
    """The likely cause, if the errors have a known pattern."""
    where = spread.describe()
    one_value = spread.wrong > 1 and len(spread.values) == 1
    unwritten = f"unwritten {where or 'result'}: every wrong element holds {next(iter(spread.values))}"
    if spread.solid and one_value:
        return unwritten

    near = Neighbourhood(reader, worst.position)

    def distance(predicted: Array) -> float:
        return _distance(near.got, round_to(near.ending.limited(predicted), near.ending.dtype).astype(np.float64))

    exact = near.ending.unlimited(near.sums)
    unexplained = distance(exact)
    best, least = None, _EXPLAINED * unexplained
    for name, predicted in candidate_faults(near):
        # Of faults that fit about as well, the earlier is the simpler.
        if (left := distance(predicted)) < least:
            best, least = name, left / 2
    if best or one_value:
        return best or unwritten
    terms = float(np.mean(np.abs(near.ending.outer * near.ending.alpha) * near.spread) or math.nan)
    if spread.solid and where and not np.abs(near.got - near.ending.limited(exact)).max() < _NOISE * terms:
        return f"unwritten {where}, probably: they alone are wrong, and no other known fault gives their values"
    noise = unexplained / terms
    scattered = spread.wrong >= 8 and all(
        len(lines) >= min(4, spread.checked(i)) for i, lines in enumerate(spread.lines)
    )
    # Rounding touches every sum, so it cannot be the cause where a few elements hold nearly all the error.
    errors = np.abs(near.got - near.ending.limited(exact))
    if scattered and np.median(errors) > _EVEN * errors.mean() and 0 < noise < _NOISE:
        return f"low-precision accumulation: the sums are right to only about {-math.log2(noise):.0f} bits"
    return None
