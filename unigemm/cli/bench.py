"""unigemm bench."""

from pathlib import Path
from typing import Annotated

import typer

from unigemm.benching.measuring import Method
from unigemm.benching.pools import TIMEOUT_S, open_pool
from unigemm.benching.results import PASSED, Measurement, Results, Row, read_results
from unigemm.benching.sweep import Sweep
from unigemm.cli.files import check_writable, replacing
from unigemm.cli.flags import JsonFlag
from unigemm.cli.sources import (
    DevicesFlag,
    DtypeFlag,
    SchedulerFlag,
    SourceArgument,
    TensorParallelFlag,
    TokensFlag,
    load_workload,
    remark,
)
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.workloads.describing import summary
from unigemm.workloads.text import printable


def _outcome(measured: Measurement) -> str:
    time = [] if measured.device_us is None else [f"{measured.device_us:,.1f} us"]
    status = [] if time and measured.status == PASSED else [measured.status]
    return " ".join([measured.backend, *time, *status, *[f"({measured.reason})"] * bool(measured.reason)])


def _line(row: Row) -> str:
    outcomes = f"failed ({row.fault})" if row.fault else ", ".join(map(_outcome, row.measurements))
    return printable(f"{summary(row.spec)}: {outcomes}")


def _earlier(output: Path) -> Results | None:
    try:
        return read_results(output) if output.exists() and output.stat().st_size else None
    except InvalidProblem as error:
        raise InvalidProblem(f"--output exists, and cannot be continued: {error}; name another file") from None


def _save(results: Results, output: Path | None) -> None:
    if output:
        with replacing("--output", output) as draft:
            draft.write_text(results.to_json(), "utf-8")


def bench(
    source: SourceArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="For the results. If it has some, the run goes on from them.")
    ] = None,
    tokens: TokensFlag = None,
    tensor_parallel: TensorParallelFlag = 1,
    dtype: DtypeFlag = None,
    top: Annotated[int | None, typer.Option(min=1, help="Only this many problems, those with the most FLOPs.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Only these backends; torch counts as one.")] = None,
    device: DevicesFlag = None,
    scheduler: SchedulerFlag = None,
    rounds: Annotated[int, typer.Option(min=3, max=10_000, help="Times that each backend is timed.")] = 7,
    check_all: Annotated[bool, typer.Option("--check-all", help="Check every element of large results too.")] = False,
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds after which a problem has hung.")] = TIMEOUT_S,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use no workers, as for a profiler.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify and time each problem of a workload on each backend, and on torch if it is installed."""
    if in_process and scheduler:
        raise InvalidProblem("--in-process is given with --scheduler; give only one")
    workload = load_workload(source, tokens, tensor_parallel, dtype)
    entries = workload.ranked("flops" if top else "source")[:top]
    if output:
        check_writable("--output", output, [Path(source)])
    earlier = _earlier(output) if output else None
    with open_pool(device or (), scheduler, timeout, in_process) as pool:
        sweep = Sweep(pool, entries, Method(backend or (), rounds, check_all), earlier)
        results, done = sweep.results, len(entries) - len(sweep.pending)
        remark(f"on {results.machine.model}" + "; nothing is timed on a simulator" * results.machine.simulated)
        if others := len(results.rows.keys() - {entry.spec for entry in entries}):
            remark(f"{output} keeps {others} earlier problems that this run lacks, and a report will count them")
        if done:
            remark(f"{output} has {done} of the {len(entries)} problems already")
            _save(results, output)
        for position, row in enumerate(sweep.run(), done + 1):
            _save(results, output)
            typer.echo(f"[{position}/{len(entries)}] {_line(row)}", err=as_json)
    if as_json:
        typer.echo(results.to_json(), nl=False)
    rows = [results.rows[entry.spec] for entry in entries]
    if failures := sum(row.failed for row in rows):
        remark(f"{failures} of the {len(rows)} problems failed")
        raise typer.Exit(1)
    if not any(measured.kernel for row in rows for measured in row.measurements):
        raise Unsupported("no problem could run, so nothing was measured")
