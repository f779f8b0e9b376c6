"""A report as HTML, Markdown, CSV and JSON."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from unigemm.reporting import sections
from unigemm.reporting.comparison import Comparison
from unigemm.reporting.sections import Table

FORMAT = 1
_CSV_COLUMNS = (
    *("device", "backend", "source", "m", "n", "k", "batch", "count", "label", "status", "device_us", "spread_us"),
    *("host_us", "tflops", "error", "checked", "kernel", "steps", "reason", "spec"),
)


def main_tables(comparison: Comparison) -> list[Table]:
    """Those that the terminal and Markdown show."""
    makers = sections.standings, sections.problems, sections.accuracy, sections.gaps, sections.machines
    return [table for make in makers if (table := make(comparison)).rows]


def html(comparison: Comparison) -> str:
    """A page that needs no other file and no network."""
    import jinja2

    from unigemm.reporting import charts

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    styles = charts.styles(comparison)
    drawn = {
        "throughput": list(charts.throughput(styles)),
        "rooflines": list(charts.rooflines(comparison.runs, styles)),
    }
    return environment.get_template("report.html").render(
        comparison=comparison, sections=sections, styles=styles, **drawn
    )


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, with no link, image or tag made of it."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def markdown(comparison: Comparison) -> str:
    sentences = [*sections.conclusions(comparison), *sections.caveats(comparison)]
    parts = ["# GEMM comparison", "\n".join(f"- {_plain(sentence)}" for sentence in sentences)]
    for table in main_tables(comparison):
        rows = [[_plain(title) for title in table.columns], ["--:" if right else "---" for right in table.numeric]]
        rows += [[f"**{cell.text}**" if cell.best else _plain(cell.text) for cell in row] for row in table.rows]
        parts += [f"## {table.title}", _plain(table.note), "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _records(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """One for each problem on each backend."""
    for series in comparison.backends:
        simulated = series.run.results.machine.simulated
        source = "imported" if series.imported else "simulated" if simulated else "measured"
        for spec, cell in series.cells.items():
            row, time_us = comparison.problems[spec], series.times_us.get(spec)
            problem = {name: getattr(spec, name) for name in ("m", "n", "k", "batch")}
            problem |= {"count": row.count, "label": row.label, "spec": str(spec)}
            speed = {"device_us": time_us, "tflops": time_us and sections.tflops(spec, time_us)}
            yield {"device": series.run.name, "source": source} | problem | dataclasses.asdict(cell) | speed


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_CSV_COLUMNS)
    for record in _records(comparison):
        record["steps"] = "; ".join(record["steps"])
        writer.writerow(_inert(record[column]) for column in _CSV_COLUMNS)
    return text.getvalue()


def as_json(comparison: Comparison) -> str:
    standings = []
    for standing in comparison.standings:
        series = standing.series
        about = {"device": series.run.name, "backend": series.backend, "imported": series.imported}
        figures = {"series": series.name, "timed": len(series.times_us), "speedup": standing.speedup}
        standings.append(about | standing._asdict() | figures)
    report = {
        "unigemm_report": FORMAT,
        "conclusions": sections.conclusions(comparison),
        "caveats": sections.caveats(comparison),
        "reference": comparison.reference and comparison.reference.name,
        "standings": standings,
        "measurements": list(_records(comparison)),
    }
    return json.dumps(report, indent=1) + "\n"


BY_SUFFIX: dict[str, Callable[[Comparison], str]] = {".html": html, ".md": markdown, ".csv": as_csv, ".json": as_json}
