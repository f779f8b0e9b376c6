"""Sets each backend on each device against one of them, on the problems that both ran."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unigemm.benching.results import FAILED, IMPORTED, PASSED, SUSPECT, Measurement, Row
from unigemm.benching.torch_rival import TORCH
from unigemm.errors import InvalidProblem
from unigemm.reporting.runs import Run
from unigemm.spec import GemmSpec

CHOICE = "unigemm's choice"
RIGHT = (PASSED, SUSPECT, IMPORTED)  # the statuses whose times count
_US_PER_HOUR = 3.6e9


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One backend on one device."""

    run: Run
    backend: str  # or CHOICE, for whichever backend `run` picks for each problem
    cells: Mapping[GemmSpec, Measurement]

    @property
    def imported(self) -> bool:
        return bool(self.run.results.imported_from)

    @property
    def name(self) -> str:
        return f"{self.backend} on {self.run.name}" + " (imported)" * self.imported

    @functools.cached_property
    def times_us(self) -> dict[GemmSpec, float]:
        return {spec: cell.device_us for spec, cell in self.cells.items() if cell.device_us and cell.status in RIGHT}


def series_of(run: Run) -> list[Series]:
    """A series for each backend, and one for unigemm's own choice where it has one to make."""
    rows = run.results.rows.values()
    cells: dict[str, dict[GemmSpec, Measurement]] = {}
    for row in rows:
        for measured in row.measurements:
            cells.setdefault(measured.backend, {})[row.spec] = measured
    for row in (row for row in rows if row.fault):
        for backend in cells or ["any backend"]:
            cells.setdefault(backend, {}).setdefault(row.spec, Measurement(backend, FAILED, row.fault))
    chosen = {row.spec: cells[row.chosen][row.spec] for row in rows if row.spec in cells.get(row.chosen, ())}
    if chosen and len(cells.keys() - {TORCH}) > 1:
        cells = {CHOICE: chosen} | cells
    return [Series(run, backend, found) for backend, found in cells.items()]


class Standing(NamedTuple):
    """How a series compares with the reference. Times are sums over the problems, each times its number of calls."""

    series: Series
    workload_us: float  # for every problem that it timed
    shared: int  # problems that it and the reference both timed
    shared_us: float
    reference_us: float  # for the same problems
    typical_speedup: float | None  # the geometric mean, in which every problem weighs the same
    cost: float | None  # of a million passes through the shared problems
    reference_cost: float | None
    ratios: Sequence[float]  # the speed-up on each shared problem

    @property
    def speedup(self) -> float | None:
        return self.reference_us / self.shared_us if self.shared_us else None


class Comparison:
    """Some runs, side by side. `prices` are for an hour, by part of a run's name; `against` is part of a series's."""

    def __init__(
        self,
        runs: Sequence[Run],
        against: str | None = None,
        prices: Mapping[str, float] = {},
        notes: Sequence[str] = (),
    ) -> None:
        self.runs, self.notes = runs, notes
        self.series = [series for run in runs for series in series_of(run)]
        self.backends = [series for series in self.series if series.backend != CHOICE]
        # Every side is weighted by the same counts. Other tools do not know them, so ours come first.
        self.problems: dict[GemmSpec, Row] = {}
        for run in sorted(runs, key=lambda run: bool(run.results.imported_from)):
            for spec, row in run.results.rows.items():
                self.problems.setdefault(spec, row)
        self.prices = self._prices(prices)
        timed = [series for series in self.series if series.times_us]
        self.reference = _named(against, timed) if against else _usual_reference(timed)
        self.standings = [self._standing(series, self.reference) for series in timed if self.reference]

    def _prices(self, prices: Mapping[str, float]) -> dict[str, float]:
        found: dict[str, float] = {}
        for part, price in prices.items():
            names = [run.name for run in self.runs if part.lower() in run.name.lower()]
            if not names:
                raise InvalidProblem(f"--price names {part!r}; use part of {_listed([run.name for run in self.runs])}")
            names = [name for name in names if name.lower() == part.lower()] or names
            if twice := [name for name in names if name in found]:
                raise InvalidProblem(f"--price gives {twice[0]} two prices; write more of each device's name")
            found |= dict.fromkeys(names, price)
        return found

    def _standing(self, series: Series, reference: Series) -> Standing:
        shared = [spec for spec in series.times_us if spec in reference.times_us]
        ratios = [reference.times_us[spec] / series.times_us[spec] for spec in shared]

        def total_us(side: Series, specs: Sequence[GemmSpec]) -> float:
            return sum(side.times_us[spec] * self.problems[spec].count for spec in specs)

        def cost(side: Series) -> float | None:
            price = self.prices.get(side.run.name)
            return price * total_us(side, shared) / _US_PER_HOUR * 1e6 if price and shared else None

        times = total_us(series, shared), total_us(reference, shared)
        typical = statistics.geometric_mean(ratios) if ratios else None
        whole_us = total_us(series, list(series.times_us))
        return Standing(series, whole_us, len(shared), *times, typical, cost(series), cost(reference), ratios)


def _listed(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names)) or "a run that has times"


def _named(part: str, timed: Sequence[Series]) -> Series:
    matches = [series for series in timed if part.lower() in series.name.lower()]
    matches = [series for series in matches if part.lower() == series.name.lower()] or matches
    if len(matches) != 1:
        names = _listed([series.name for series in matches or timed])
        raise InvalidProblem(f"--against is {part!r}, which fits {len(matches)} series; use {names}")
    return matches[0]


def _usual_reference(timed: Sequence[Series]) -> Series | None:
    """Of the first run, torch, which most users have now; without it the backend that ran the most."""
    first = [series for series in timed if series.run is timed[0].run]
    return max(first, key=lambda x: (x.backend == TORCH, x.backend != CHOICE, len(x.times_us)), default=None)
