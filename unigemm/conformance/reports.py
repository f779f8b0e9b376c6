"""A run as a terminal matrix, JUnit XML, HTML and Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

import jinja2
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unigemm.conformance.catalogue import all_cases
from unigemm.conformance.results import FAILED, LOWERED, NATIVE, NOT_RUN, STATUSES, UNSUPPORTED, Column, groups_of

_STYLES = {NATIVE: "green", LOWERED: "cyan", FAILED: "bold red", UNSUPPORTED: "yellow", NOT_RUN: "dim"}
_MARKS = {NATIVE: "n", LOWERED: "l", FAILED: "F", UNSUPPORTED: "u", NOT_RUN: "-"}
_WORDS_WIDTH = 26  # that a column needs to spell its statuses out
_PROPERTIES = {"repeatable": "repeats bit for bit", "batch_invariant": "batch-invariant"}
_MOST_FAILURES_SHOWN = 20
# What a crashing backend prints can hold characters that XML forbids and that a terminal obeys.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def _printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))


def _summary(counts: Counter[str], brief: bool) -> Text:
    parts = (Text(f"{counts[x]}{_MARKS[x] if brief else ' ' + x}", _STYLES[x]) for x in STATUSES if counts[x])
    return Text(" " if brief else ", ").join(parts)


def _rows(columns: Sequence[Column], brief: bool = False) -> list[tuple[str, list[Text]]]:
    """The matrix by group, then its totals and properties."""
    rows = [(group, [_summary(column.counts(group), brief) for column in columns]) for group in groups_of(columns)]
    rows.append(("all", [_summary(column.counts(), brief) for column in columns]))
    return rows + [(label, [Text(str(x.tally(name))) for x in columns]) for name, label in _PROPERTIES.items()]


def _reasons(column: Column, status: str) -> list[tuple[str, int]]:
    return Counter(cell.reason for cell in column.cells if cell.status == status).most_common()


def show(columns: Sequence[Column], console: Console) -> None:
    """Prints the matrix, why cases did not run, and each failure with its command."""
    live = [column for column in columns if column.device]
    if live:
        table = Table("cases", box=None, pad_edge=False)
        for column in live:
            table.add_column(Text(_printable(column.title)))
        brief = (len(live) + 1) * _WORDS_WIDTH > console.width
        for label, cells in _rows(live, brief):
            table.add_row(Text(_printable(label)), *cells, style="bold" if label == "all" else None)
        console.print(table)
        if brief:
            console.print(Text(", ".join(f"{mark} {status}" for status, mark in _MARKS.items())))
        console.print()

    def say(line: str, style: str = "") -> None:
        console.print(Text(_printable(line), style), soft_wrap=True)

    for column in columns:
        for status in (UNSUPPORTED, NOT_RUN):
            for reason, count in _reasons(column, status)[:5]:
                say(f"{column.title}: {count} {status}: {reason}")
    for column in columns:
        for cell in column.failures[:_MOST_FAILURES_SHOWN]:
            say(f"\nFAILED {cell.case}, {column.title}", _STYLES[FAILED])
            say(f"  {cell.reason}\n  {column.command(cell)}")
        if (more := len(column.failures) - _MOST_FAILURES_SHOWN) > 0:
            say(f"\n{more} more failed for {column.title}; --html and --json list them all")
    total = sum((column.counts() for column in columns), Counter[str]())
    say(f"\n{total[NATIVE] + total[LOWERED]} passed, {total[FAILED]} failed")


def junit(columns: Sequence[Column]) -> str:
    """One test suite for each column."""
    root = ElementTree.Element("testsuites", name="unigemm conformance")
    for column in columns:
        counts, title = column.counts(), _printable(column.title)
        totals = {"tests": counts.total(), "failures": counts[FAILED], "skipped": counts[UNSUPPORTED] + counts[NOT_RUN]}
        suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in totals.items()}, name=title)
        for cell in column.cells:
            test = ElementTree.SubElement(suite, "testcase", classname=title, name=cell.case, time=str(cell.seconds))
            if cell.status == FAILED:
                failure = ElementTree.SubElement(test, "failure", message=_printable(cell.reason))
                failure.text = _printable(column.command(cell))
            elif cell.status in (UNSUPPORTED, NOT_RUN):
                ElementTree.SubElement(test, "skipped", message=_printable(f"{cell.status}: {cell.reason}"))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True)


def html(columns: Sequence[Column]) -> str:
    """A page that needs no other file."""
    loader = jinja2.PackageLoader(__package__)
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("matrix.html")
    live = [column for column in columns if column.device]
    cells = [{cell.case: cell for cell in column.cells} for column in live]
    names = dict.fromkeys(name for by_name in cells for name in by_name)
    by_group = {group: [name for name in names if name.startswith(f"{group}/")] for group in groups_of(live)}
    return template.render(
        columns=columns,
        live=live,
        cells=cells,
        by_group=by_group,
        cases=all_cases(),
        statuses=STATUSES,
        properties=_PROPERTIES,
    )


def markdown(columns: Sequence[Column]) -> str:
    """The support table."""

    def text(value: object) -> str:
        return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", " ".join(_printable(value).split()))

    live = [column for column in columns if column.device]
    rows: list[list[object]] = [
        ["Cases", *(column.title for column in live)],
        *([label, *cells] for label, cells in _rows(live)),
    ]
    lines = ["| " + " | ".join(map(text, row)) + " |" for row in rows]
    lines[1:1] = ["|---" * (len(live) + 1) + "|"]
    notes = []
    for column in live:
        versions = ", ".join(f"{name} {number}" for name, number in column.versions.items())
        notes.append(f"- **{text(column.title)}**: {text(column.model)}; {text(versions)}.")
        for status in (UNSUPPORTED, NOT_RUN):
            notes += [f"  - {count} {status}: {text(reason)}" for reason, count in _reasons(column, status)]
    introduction = (
        "Generated by `unigemm conformance --markdown`. A case passes natively if a kernel takes it as it is, and\n"
        "lowered if it needs a rewrite first. A simulated column says nothing of a real card."
    )
    return "\n\n".join(["# Support", introduction, "\n".join(lines), "\n".join(notes)]) + "\n"
