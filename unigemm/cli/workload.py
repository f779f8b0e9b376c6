"""unigemm workload."""

import enum
from collections import Counter
from typing import Annotated

import typer

from unigemm.cli.flags import JsonFlag
from unigemm.cli.sources import DtypeFlag, SourceArgument, TensorParallelFlag, TokensFlag, load_workload
from unigemm.cli.tables import print_table
from unigemm.errors import InvalidProblem
from unigemm.plugins import find_architecture
from unigemm.workloads import describing
from unigemm.workloads.hipblaslt import command
from unigemm.workloads.porting import VERDICTS, porting
from unigemm.workloads.workload import json_list

_NUMBERS = ("m", "n", "k", "batch", "calls", "GFLOP", "share")


class Order(enum.StrEnum):
    FLOPS = "flops"
    CALLS = "calls"
    SOURCE = "source"


def workload(
    source: SourceArgument,
    tokens: TokensFlag = None,
    tensor_parallel: TensorParallelFlag = 1,
    dtype: DtypeFlag = None,
    sort: Annotated[Order, typer.Option(help="What comes first: the most FLOPs in all, or calls.")] = Order.FLOPS,
    top: Annotated[int | None, typer.Option(min=1, help="List only this many.")] = None,
    arch: Annotated[str | None, typer.Option(help="Say how each would run on gfx942, sm_90, ...")] = None,
    as_commands: Annotated[bool, typer.Option("--hipblaslt-bench", help="Print hipblaslt-bench commands.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the distinct problems of a model, a log or a list of shapes. It needs no GPU."""
    if as_commands and (as_json or arch):
        raise InvalidProblem("--hipblaslt-bench is given with --json or --arch; give only one")
    if arch:
        find_architecture(arch)
    everything = load_workload(source, tokens, tensor_parallel, dtype).ranked(sort)
    entries = everything[:top]
    if as_commands:
        typer.echo("\n".join(map(command, entries)))
        return
    verdicts = {entry.spec: porting(entry.spec, arch) for entry in entries} if arch else {}
    if as_json:
        extras = {spec: {"porting": verdict._asdict()} for spec, verdict in verdicts.items()}
        typer.echo(json_list(entry.to_dict() | extras.get(entry.spec, {}) for entry in entries), nl=False)
        return

    flops, calls = sum(entry.flops for entry in everything), sum(entry.count for entry in everything)
    rows = []
    for entry in entries:
        spec, work = entry.spec, (f"{entry.count:,}", f"{entry.flops / 1e9:,.3f}", f"{entry.flops / (flops or 1):.1%}")
        words = describing.types(spec), describing.details(spec), entry.label, verdicts.get(spec, "")
        rows.append((spec.m, spec.n, spec.k, spec.batch, *work, *words))
    print_table((*_NUMBERS, "types", "details", "label", f"on {arch}"), rows, _NUMBERS)
    typer.echo(f"distinct problems: {len(everything):,}; calls: {calls:,}; GFLOP: {flops / 1e9:,.3f}")
    if arch:
        tally = Counter(verdict.verdict for verdict in verdicts.values())
        counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS)
        typer.echo(f"expected on {arch}, with no card and no vendor library asked: {counts}")
