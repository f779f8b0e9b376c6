"""The argument and the flags that name a workload and where it runs, which several commands share."""

from typing import Annotated, Any

import typer

from unigemm.workloads.sources import Choices, read_workload
from unigemm.workloads.suites import SUITES
from unigemm.workloads.text import printable, whole
from unigemm.workloads.workload import Workload


def _choice(*names: str, help: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The workload", show_default=False, **options)


SOURCE_HELP = f"A config.json, a log, a list of shapes, or a suite: {', '.join(SUITES)}."
SourceArgument = Annotated[str, typer.Argument(help=SOURCE_HELP, show_default=False)]
TokensFlag = Annotated[list[str] | None, _choice("--tokens", help="For a model or a suite, such as 1,16,4096.")]
TensorParallelFlag = Annotated[int, _choice("--tp", "--tensor-parallel", min=1, help="GPUs that share a model.")]
DtypeFlag = Annotated[
    str | None, _choice("--dtype", help="For a model, a suite or a list without types: bf16, fp8, w4a16, w4a8, ...")
]
DevicesFlag = Annotated[list[str] | None, typer.Option("--device", help="Only these. By default, every GPU.")]
SchedulerFlag = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")]


def remark(text: str) -> None:
    """Tells the user something that is no part of the output."""
    typer.echo(f"unigemm: {printable(text)}", err=True)


def load_workload(source: str, tokens: list[str] | None, tensor_parallel: int, dtype: str | None) -> Workload:
    """Reads a source, and shows what was skipped and assumed."""
    counts = [whole("--tokens", count, 1) for text in tokens or () for count in text.split(",")]
    workload = read_workload(source, Choices(counts, tensor_parallel, dtype))
    for text in (*workload.skips(), *workload.notes):
        remark(text)
    return workload
