"""unigemm report."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from unigemm.cli.files import check_writable, replacing
from unigemm.cli.flags import JsonFlag, print_json
from unigemm.cli.tables import print_table
from unigemm.errors import InvalidProblem
from unigemm.reporting import forms, sections
from unigemm.reporting.comparison import Comparison
from unigemm.reporting.gate import TOLERANCE_PERCENT, Verdict, gate
from unigemm.reporting.runs import load_run, load_runs, split_name
from unigemm.workloads.describing import summary
from unigemm.workloads.text import printable, real


class Form(enum.StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    CSV = "csv"


def _price(text: str) -> tuple[str, float]:
    device, _, amount = text.rpartition("=")
    price = real("the price", amount) if device and "," not in amount else 0
    if not 0 < price < 1e12:
        raise InvalidProblem(f"--price is {text!r}; write DEVICE=AMOUNT for an hour, such as H100=2.50")
    return device, price


def _show(comparison: Comparison, *, briefly: bool) -> None:
    typer.echo("\n".join([*sections.conclusions(comparison), *sections.caveats(comparison)]))
    for table in forms.main_tables(comparison)[: 1 if briefly else None]:
        typer.echo(f"\n{table.title}. {table.note}".rstrip())
        numeric = [title for title, right in zip(table.columns, table.numeric, strict=True) if right]
        print_table(table.columns, ([cell.text for cell in row] for row in table.rows), numeric)


def _show_gate(verdict: Verdict, *, as_json: bool) -> None:
    regressions = verdict.regressions
    if as_json:
        listed = [each._asdict() | {"spec": each.spec.to_dict()} for each in regressions]
        print_json({"ok": not regressions, **verdict._asdict(), "regressions": listed})
        return
    for spec, backend, kind, detail in regressions:
        typer.echo(f"{kind.upper()} {summary(spec)} on {backend}: {detail}")
    counts = f"results compared: {verdict.compared:,}; with times: {verdict.timed:,}"
    typer.echo(f"regressions: {len(regressions):,}; {counts}")


def report(
    files: Annotated[
        list[str],
        typer.Argument(help="Results of bench, hipblaslt-bench output or TunableOp files. NAME=FILE names a device."),
    ],
    output: Annotated[
        list[Path] | None, typer.Option("--output", "-o", help="Write a .html, .md, .csv or .json file.")
    ] = None,
    form: Annotated[Form, typer.Option("--format", help="What to print.")] = Form.TERMINAL,
    against: Annotated[str | None, typer.Option(help="The reference for speed-ups, by part of its name.")] = None,
    price: Annotated[list[str] | None, typer.Option(metavar="DEVICE=AMOUNT", help="For an hour of a device.")] = None,
    note: Annotated[list[str] | None, typer.Option(help="A remark of your own, to go under the conclusion.")] = None,
    baseline: Annotated[str | None, typer.Option(help="Exit with 1 if the run is worse than this earlier one.")] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The slowdown, in percent, that --baseline always allows.")
    ] = TOLERANCE_PERCENT,
    as_json: JsonFlag = False,
) -> None:
    """Compare runs from any machines, or gate an upgrade on an earlier run."""
    if baseline == "":  # as from a variable that is not set, which must not let a gate pass
        raise InvalidProblem("--baseline is empty; name the results of the earlier run")
    if baseline and len(files) != 1:
        raise InvalidProblem(f"--baseline is given with {len(files)} runs; name the one that it is compared with")
    if form is not Form.TERMINAL and (as_json or baseline):
        raise InvalidProblem("--format is given with --json or --baseline; write that form to a file with -o")
    arguments = [baseline, *files] if baseline else files
    for path in output or ():
        if path.suffix.lower() not in forms.BY_SUFFIX:
            raise InvalidProblem(f"--output is {path}; name a file that ends in {', '.join(forms.BY_SUFFIX)}")
        check_writable("--output", path, [split_name(argument)[1] for argument in arguments])
        if path.suffix.lower() == ".json" and path.exists() and b"unigemm_results" in path.read_bytes():
            raise InvalidProblem(f"--output is {path}, which holds the results of a run; name another file")
    verdict = gate(load_run(baseline), load_run(files[0]), real("--tolerance", tolerance)) if baseline else None
    comparison = Comparison(
        load_runs(arguments), against, dict(map(_price, price or ())), [*map(printable, note or ())]
    )
    for path in output or ():
        with replacing("--output", path) as draft:
            draft.write_text(forms.BY_SUFFIX[draft.suffix](comparison), "utf-8")

    if verdict:
        _show_gate(verdict, as_json=as_json)
        raise typer.Exit(1 if verdict.regressions else 0)
    if as_json or form is not Form.TERMINAL:
        render = forms.as_json if as_json else forms.as_csv if form is Form.CSV else forms.markdown
        typer.echo(render(comparison), nl=False)
    else:
        _show(comparison, briefly=bool(output))
