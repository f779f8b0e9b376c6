"""unigemm conformance."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from unigemm.cli.files import check_writable, replacing
from unigemm.cli.flags import JsonFlag, print_json
from unigemm.conformance import reports
from unigemm.conformance.catalogue import select
from unigemm.conformance.matrix import TIMEOUT_S, Settings, run_matrix
from unigemm.conformance.results import LOWERED, NATIVE, read_json, to_json
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.plugins import devices, find_device

_MOST_JOBS = 8  # each holds a GPU context


def _report(kind: str) -> Any:
    return typer.Option(help=f"Write {kind} to this file.", rich_help_panel="Reports")


def _default_jobs(names: list[str]) -> int:
    """A simulated device lives in this process alone."""
    return 0 if any(find_device(name).hardware.simulated for name in names) else min(os.cpu_count() or 1, _MOST_JOBS)


def conformance(
    case: Annotated[list[str] | None, typer.Option(help="Only these cases or groups; * is a wildcard.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Only these backends.")] = None,
    device: Annotated[list[str] | None, typer.Option(help="Only these devices.")] = None,
    algo: Annotated[str | None, typer.Option(help="Only this kernel.")] = None,
    large: Annotated[bool, typer.Option("--large", help="Add the cases past 2 GiB and 2^31 elements.")] = False,
    all_algos: Annotated[bool, typer.Option("--all-algos", help="Try every candidate algorithm.")] = False,
    jobs: Annotated[int | None, typer.Option(min=0, help="Worker processes; 0 runs cases in this one.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e5, help="Seconds until a case counts as hung.")] = TIMEOUT_S,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and run none.")] = False,
    saved: Annotated[list[Path] | None, typer.Option("--from", help="Report on saved --json output instead.")] = None,
    junit: Annotated[Path | None, _report("JUnit XML")] = None,
    html: Annotated[Path | None, _report("a page with every cell")] = None,
    markdown: Annotated[Path | None, _report("the support table")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every case on every backend, and show what is right, what is wrong and why."""
    cases = select(case or ())
    if list_cases:
        if as_json:
            print_json({chosen.name: chosen.spec.to_dict() for chosen in cases})
        else:
            typer.echo("\n".join(f"{chosen.name}  {chosen.spec}" for chosen in cases))
        return
    if saved and (case or backend or device or algo or large or all_algos):
        raise InvalidProblem("--from reports on whole files; leave out the flags that choose what runs")
    wanted = {
        "--junit": (junit, reports.junit),
        "--html": (html, reports.html),
        "--markdown": (markdown, reports.markdown),
    }
    files = {flag: (path, render) for flag, (path, render) in wanted.items() if path}
    for flag, (path, _) in files.items():
        check_writable(flag, path, saved or [])

    if saved:
        columns = [column for path in saved for column in read_json(path)]
    else:
        workers = _default_jobs(device or devices()) if jobs is None else jobs
        settings = Settings(backend or (), device or (), algo, all_algos, large, workers, timeout)
        parts = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("cases", total=None)
            columns = run_matrix(cases, settings, lambda done, total: bar.update(task, completed=done, total=total))

    for flag, (path, render) in files.items():  # first, since a pipe that is closed early ends the command
        with replacing(flag, path) as draft:
            draft.write_text(render(columns), "utf-8")
    if as_json:
        typer.echo(to_json(columns))
    else:
        reports.show(columns, Console(highlight=False))
    if any(column.failures for column in columns):
        raise typer.Exit(1)
    passed = {cell.case for column in columns for cell in column.cells if cell.status in (NATIVE, LOWERED)}
    # Refusals and empty products pass on any backend, so they count only if nothing else was asked for.
    idle = {chosen.name for chosen in cases if not chosen.launches}
    if not (passed if len(idle) == len(cases) else passed - idle):
        raise Unsupported("no case could run, so nothing was checked; `unigemm info` shows what is missing")
