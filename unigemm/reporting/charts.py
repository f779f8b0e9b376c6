"""A report's charts, as SVG. Names are in the page's own legend, so no text from a file is drawn here."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from unigemm.device import Hardware
from unigemm.reporting.comparison import Comparison, Series
from unigemm.reporting.runs import Run
from unigemm.reporting.sections import tflops
from unigemm.spec import GemmSpec
from unigemm.workloads import describing

_MOST_PANELS = 11
# Okabe and Ito's colours, which readers with any colour vision can tell apart.
_COLOURS = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#56b4e9", "#000000"
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}
_HOLLOW = dict(zip("●■▲◆▼", "○□△◇▽", strict=True))
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "unigemm"}


class Chart(NamedTuple):
    caption: str
    address: str  # a data: URL


class Style(NamedTuple):
    """How a series is drawn. An imported one is hollow and dashed."""

    series: Series
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return _HOLLOW[_MARKERS[self.marker]] if self.series.imported else _MARKERS[self.marker]

    def draw(self, axes: Axes, points: Sequence[tuple[float, float]], *, joined: bool = False) -> None:
        imported = self.series.imported
        line = "none" if not joined else "--" if imported else "-"
        face = "none" if imported else self.colour
        if points:
            x, y = zip(*sorted(points), strict=True)
            axes.plot(x, y, color=self.colour, marker=self.marker, ls=line, lw=1.2, ms=5, mfc=face, alpha=0.85)


def styles(comparison: Comparison) -> list[Style]:
    timed, markers = [series for series in comparison.backends if _rates(series)], list(_MARKERS)
    return [Style(x, _COLOURS[at % len(_COLOURS)], markers[at % len(markers)]) for at, x in enumerate(timed)]


def _rates(series: Series) -> dict[GemmSpec, float]:
    return {spec: tflops(spec, time_us) for spec, time_us in series.times_us.items() if spec.flops}


def _axes(across: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.1), layout="constrained").add_subplot()
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel="TFLOP/s")
    axes.grid(color="#e3e6ec")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _chart(caption: str, axes: Axes) -> Chart:
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 50 * low else (1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    image, figure = io.BytesIO(), axes.get_figure(root=True)
    with matplotlib.rc_context(_SVG_SETTINGS):  # type: ignore[arg-type,unused-ignore]
        if figure:
            figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Chart(caption, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _families(drawn: Sequence[Style]) -> dict[str, set[GemmSpec]]:
    """The problems that differ only in m, for the longest such sweeps."""
    sweeps: dict[str, dict[str, set[GemmSpec]]] = {}
    for spec in (spec for style in drawn for spec in _rates(style.series)):
        words = f"n = {spec.n}, k = {spec.k}", f"batch of {spec.batch}" * (spec.batch != 1), describing.dtypes(spec)
        name = ", ".join(filter(None, (*words, describing.details(spec))))
        # The weights' scales tell schemes apart at every m. Those of the activations look alike at one row.
        sweeps.setdefault(name, {}).setdefault(describing.weights(spec), set()).add(spec)
    families = {
        name + f", weights {weights}" * (len(schemes) > 1): specs
        for name, schemes in sweeps.items()
        for weights, specs in schemes.items()
    }
    lengths = {name: len({spec.m for spec in specs}) for name, specs in families.items()}
    longest = sorted(families, key=lambda name: -lengths[name])[:_MOST_PANELS]
    least = 3 if any(length > 2 for length in lengths.values()) else 2  # two points make a poor sweep
    return {name: families[name] for name in longest if lengths[name] >= least}


def throughput(drawn: Sequence[Style]) -> Iterator[Chart]:
    """A chart for each sweep over m, and one of everything unless that would repeat it."""
    families, everything = _families(drawn), {spec for style in drawn for spec in _rates(style.series)}
    panels = families | ({"Every problem": everything} if everything and everything not in families.values() else {})
    for caption, specs in panels.items():
        axes = _axes("m (rows, or tokens)")
        for style in drawn:
            points = [(spec.m, rate) for spec, rate in _rates(style.series).items() if spec in specs]
            # A line breaks where its series lacks an m, or it would suggest a speed that nobody measured.
            points += [(m, math.nan) for m in {spec.m for spec in specs} - {m for m, _ in points}]
            style.draw(axes, points, joined=caption in families)
        yield _chart(caption, axes)


def _roofs(run: Run, points: dict[GemmSpec, float]) -> tuple[str, float, list[float]]:
    """What the roof stands for, its slope in TB/s, and its heights in TFLOP/s."""
    machine = run.results.machine
    if machine.kind != "cpu" and machine.bytes_per_us and any(machine.flops_per_us.values()):
        card = Hardware(machine.kind, machine.model, machine.arch, 0, 0, 0, machine.bytes_per_us, machine.flops_per_us)
        rates = {dtype: machine.flops_per_us.get(dtype) for dtype in sorted(set(map(card.math_dtype, points)))}
        if heights := {describing.short_dtype(dtype): rate / 1e6 for dtype, rate in rates.items() if rate}:
            slope, listed = machine.bytes_per_us / 1e6, ", ".join(f"{x} {rate:,.0f}" for x, rate in heights.items())
            return f"the rates that unigemm plans with: {slope:.1f} TB/s; {listed} TFLOP/s", slope, [*heights.values()]
    slope, height = max(rate * spec.traffic_bytes / spec.flops for spec, rate in points.items()), max(points.values())
    return f"the best rates in this run: {1000 * slope:,.4g} GB/s and {height:,.3g} TFLOP/s", slope, [height]


def rooflines(runs: Sequence[Run], drawn: Sequence[Style]) -> Iterator[Chart]:
    """A chart for each device."""
    for run in runs:
        best: dict[GemmSpec, float] = {}
        axes = _axes("FLOPs for each byte moved")
        for style in (style for style in drawn if style.series.run is run):
            rates = _rates(style.series)
            style.draw(axes, [(spec.flops / spec.traffic_bytes, rate) for spec, rate in rates.items()])
            best |= {spec: max(rate, best.get(spec, 0)) for spec, rate in rates.items()}
        if best:
            meaning, slope, heights = _roofs(run, best)
            intensities = np.geomspace(*axes.get_xlim(), 200)
            for height in heights:
                axes.plot(intensities, np.minimum(slope * intensities, height), color="#7b8494", lw=1, zorder=1)
            yield _chart(f"{run.name}{' (imported)' * bool(run.results.imported_from)}. The roof is {meaning}.", axes)
