"""A report's sentences and tables, which every form of it shares."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from unigemm.benching.results import FAILED, PASSED, SUSPECT, UNSUPPORTED, Measurement
from unigemm.reporting.comparison import CHOICE, Comparison, Series, Standing
from unigemm.spec import GemmSpec
from unigemm.workloads import describing

_TIE = 1.03  # ratios closer to 1 than this are within the noise of most runs
_EXAMPLES = 3


class Cell(NamedTuple):
    text: str
    number: float | None = None  # by which it sorts
    best: bool = False


class Table(NamedTuple):
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @property
    def numeric(self) -> list[bool]:
        return [any(row[at].number is not None for row in self.rows) for at in range(len(self.columns))]


def _table(title: str, note: str, columns: Sequence[str], rows: Sequence[Sequence[Cell | str]]) -> Table:
    """A table without the columns that are empty throughout."""
    cells = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    used = [at for at in range(len(columns)) if any(row[at].text for row in cells)]
    return Table(title, note, [columns[at] for at in used], [[row[at] for at in used] for row in cells])


def _digits(value: float) -> str:
    """Three significant digits or more, without an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def _number(value: float | None, unit: str = "") -> Cell:
    return Cell("") if value is None else Cell(_digits(value) + unit, value)


def _count(value: int, text: str = "") -> Cell:
    return Cell(text or f"{value:,}", value)


def _duration(us: float | None) -> Cell:
    if not us:
        return Cell("")
    scale, unit = (1e6, "s") if us >= 1e6 else (1e3, "ms") if us >= 1e3 else (1, "us")
    return Cell(f"{_digits(us / scale)} {unit}", us)


def _error(value: float | None) -> Cell:
    return Cell("") if value is None else Cell(f"{value:.1e}", value)


def _problems(count: int) -> str:
    return f"{count:,} problem" + "s" * (count != 1)


def tflops(spec: GemmSpec, time_us: float) -> float:
    return spec.flops / time_us / 1e6


def _claim(standing: Standing, reference: Series) -> str:
    name, speedup = standing.series.name, standing.speedup
    if speedup is None:
        lacking = "only problems with no calls" if standing.shared else "no problem"
        return f"{name} shares {lacking} with {reference.name}, so there is no ratio."
    if 1 / _TIE < speedup < _TIE:
        pace = "about as fast as"
    else:
        pace = f"{_digits(speedup)} times as fast as" if speedup > 1 else f"{_digits(1 / speedup)} times as slow as"
    times = f"{_duration(standing.shared_us).text} against {_duration(standing.reference_us).text}"
    claim = f"{name} is {pace} {reference.name} on the {_problems(standing.shared)} that both ran: {times}."
    # The largest problems rule a sum, and may hide that the small ones go the other way.
    faster, slower = (
        sum(ratio >= _TIE for ratio in standing.ratios),
        sum(ratio <= 1 / _TIE for ratio in standing.ratios),
    )
    return claim + f" It is faster on {faster} of them, and slower on {slower}." * bool(faster and slower)


def _agreement(comparison: Comparison) -> str | None:
    tally = Counter(cell.status for series in comparison.backends for cell in series.cells.values())
    checked = tally[PASSED] + tally[SUSPECT] + tally[FAILED]
    if not checked:
        return None
    if checked == tally[PASSED]:
        return f"The answers agree: all {checked:,} results that unigemm measured match float64 within their bounds."
    return f"Of {checked:,} results that unigemm measured, {tally[FAILED]} failed and {tally[SUSPECT]} are suspect."


def conclusions(comparison: Comparison) -> list[str]:
    """How the best backend of each device compares, and whether the answers agree."""
    reference, sentences = comparison.reference, []
    for run in comparison.runs:
        rivals = [x for x in comparison.standings if x.series.run is run and x.series is not reference]
        if reference and rivals:
            best = max(rivals, key=lambda standing: (standing.shared, standing.speedup or 0))
            sentences.append(_claim(best, reference))
    if not reference:
        sentences.append("No run has a time to compare.")
    elif not sentences:
        total = _duration(comparison.standings[0].workload_us).text
        sentences.append(f"{reference.name} takes {total or 'no time'} for {_problems(len(reference.times_us))}.")
    return [*sentences, *filter(None, [_agreement(comparison)])]


def caveats(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the ratios."""
    notes = []
    if any(run.results.imported_from for run in comparison.runs):
        notes.append(
            "Imported times were measured by another tool, with its own method and software, and perhaps with tuned "
            "kernels and warm caches. unigemm did not verify those results."
        )
    notes += [
        f"{run.name} is no real card, so it has no times." for run in comparison.runs if run.results.machine.simulated
    ]
    rows = (row for run in comparison.runs if not run.results.imported_from for row in run.results.rows.values())
    if any(row.count != comparison.problems[row.spec].count for row in rows):
        notes.append("The runs differ in their numbers of calls. Those of the first run that has a problem are used.")
    return [*notes, *(remark for run in comparison.runs for remark in run.remarks), *comparison.notes]


def standings(comparison: Comparison) -> Table:
    total, rows = len(comparison.problems), []
    for x in comparison.standings:
        timed, ratio = len(x.series.times_us), x.cost / x.reference_cost if x.cost and x.reference_cost else None
        shared = _count(x.shared), _duration(x.shared_us), _duration(x.reference_us), _number(x.typical_speedup, "x")
        whole = _count(timed, f"{timed:,} of {total:,}"), _duration(x.workload_us)
        rows.append((x.series.name, _number(x.speedup, "x"), *shared, _number(x.cost), _number(ratio, "x"), *whole))
    note = (
        f"The reference is {comparison.reference.name if comparison.reference else 'absent'}. A time is the sum of "
        "each problem's device time times its calls. A speed-up counts only the shared problems, which both sides ran."
    )
    note += " Cost is for a million passes through those, in the currency of the prices." * bool(comparison.prices)
    columns = ["Backend and device", "Speed-up", "Shared problems", "Its time", "Reference's time", "Geometric mean"]
    columns += ["Cost", "Relative cost", "Problems timed", "Workload time"]
    return _table("Workload time and speed-up", note, columns, rows)


def accuracy(comparison: Comparison) -> Table:
    worst: dict[str, dict[Series, float]] = {}
    for series in comparison.backends:
        for spec, cell in series.cells.items():
            if cell.error is not None:
                errors = worst.setdefault(f"{describing.dtypes(spec)}{' (fast)' * (spec.precision == 'fast')}", {})
                errors[series] = max(cell.error, errors.get(series, 0))
    rows = [[Cell(types), *(_error(errors.get(x)) for x in comparison.backends)] for types, errors in worst.items()]
    note = (
        "The largest relative error in norm against float64, on the same random operands for every backend. "
        "It includes the rounding of the result. Large results are sampled. "
        "An imported error is that tool's own figure."
    )
    return _table("Accuracy", note, ["Types", *(series.name for series in comparison.backends)], rows)


def gaps(comparison: Comparison) -> Table:
    found: dict[tuple[str, str, str], list[GemmSpec]] = {}
    for status in (FAILED, SUSPECT, UNSUPPORTED):
        for series in comparison.backends:
            for spec in (spec for spec, cell in series.cells.items() if cell.status == status):
                found.setdefault((series.name, status, series.cells[spec].reason), []).append(spec)
    rows = [
        (*why, _count(len(specs)), "; ".join(map(describing.summary, specs[:_EXAMPLES])))
        for why, specs in found.items()
    ]
    note = (
        "None of these counts in a ratio, but for suspect results." if rows else "Every backend ran all its problems."
    )
    return _table("Failed or unsupported", note, ["Backend and device", "Status", "Why", "Problems", "Such as"], rows)


def _described(spec: GemmSpec) -> list[Cell | str]:
    kind = ", ".join(filter(None, [describing.types(spec), describing.details(spec)]))
    return [
        *(Cell(str(size), size) for size in (spec.m, spec.n, spec.k)),
        _count(spec.batch) if spec.batch != 1 else "",
        kind,
    ]


def _time_or_status(series: Series, spec: GemmSpec, fastest: float | None) -> Cell:
    if time_us := series.times_us.get(spec):
        return _number(time_us)._replace(best=time_us == fastest)
    return Cell(series.cells[spec].status if spec in series.cells else "")


def problems(comparison: Comparison) -> Table:
    rows = []
    for spec, row in comparison.problems.items():
        times = [series.times_us[spec] for series in comparison.backends if spec in series.times_us]
        cells = (
            _time_or_status(series, spec, min(times) if len(times) > 1 else None) for series in comparison.backends
        )
        rows.append((*_described(spec), row.label, _count(row.count), *cells))
    columns = ["m", "n", "k", "Batch", "Types", "Label", "Calls", *(series.name for series in comparison.backends)]
    return _table("Each problem", "The device time of one call, in microseconds.", columns, rows)


def _measured(spec: GemmSpec, cell: Measurement, time_us: float | None) -> list[Cell | str]:
    rates = (tflops(spec, time_us), spec.traffic_bytes / time_us / 1e3) if time_us else (None, None)
    figures = map(_number, (time_us, cell.spread_us, cell.host_us, *rates))
    return [cell.status, *figures, _error(cell.error), cell.kernel, "; ".join(cell.steps)]


def measurements(comparison: Comparison) -> Table:
    rows = [
        (*_described(spec), series.name, *_measured(spec, series.cells[spec], series.times_us.get(spec)))
        for spec in comparison.problems
        for series in comparison.backends
        if spec in series.cells
    ]
    columns = ["m", "n", "k", "Batch", "Types", "Backend and device", "Status", "Device us", "Spread us", "Host us"]
    columns += ["TFLOP/s", "GB/s", "Error", "Kernel", "Rewrites"]
    note = (
        "Device time is the median of the rounds, and spread their interquartile range. Host time is that of a launch."
    )
    return _table("Every measurement", note, columns, rows)


def machines(comparison: Comparison) -> Table:
    rows = []
    for name, results, _ in comparison.runs:
        machine, tool = results.machine, results.imported_from
        versions = ", ".join(f"{package} {number}" for package, number in machine.versions.items())
        source = f"imported from {tool}" if tool else "simulated" if machine.simulated else "measured by unigemm"
        rows.append((name, machine.arch, source, results.date, _number(comparison.prices.get(name)), versions))
    chooses = any(series.backend == CHOICE for series in comparison.series)
    note = f'"{CHOICE}" is, for each problem, the backend that runs when none is named.' * chooses
    return _table("Machines", note, ["Device", "Architecture", "Source", "Date", "Price an hour", "Versions"], rows)
