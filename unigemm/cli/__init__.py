"""The `unigemm` command."""

import sys
import warnings

import typer

from unigemm.cli import bench, conformance, explain, info, report, run, tune, workload
from unigemm.errors import UnigemmError, VerificationError

app = typer.Typer(
    help="One matrix product on NVIDIA, AMD or a CPU, on the fastest kernel that gets it right.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    info.info,
    run.run,
    explain.explain,
    tune.tune,
    conformance.conformance,
    workload.workload,
    bench.bench,
    report.report,
):
    app.command()(command)


def main() -> None:
    """Exits with 1 for a wrong result, and with 2 for any other error."""
    warnings.formatwarning = lambda message, *place, **source: f"unigemm: warning: {message}\n"
    try:
        app(prog_name="unigemm")
    except UnigemmError as error:
        typer.echo(f"unigemm: {error}", err=True)
        sys.exit(1 if isinstance(error, VerificationError) else 2)
