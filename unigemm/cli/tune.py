"""unigemm tune."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from unigemm.benching.pools import TIMEOUT_S, map_specs
from unigemm.cli.files import check_writable, replacing
from unigemm.cli.flags import JsonFlag, ProblemFlags, flag_names, print_json, with_problem_flags
from unigemm.cli.sources import (
    SOURCE_HELP,
    DevicesFlag,
    SchedulerFlag,
    TensorParallelFlag,
    TokensFlag,
    load_workload,
    remark,
)
from unigemm.device import Device
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.plugins import find_device, registry
from unigemm.spec import GemmSpec
from unigemm.trust import algo_name
from unigemm.tuning import store
from unigemm.tuning.contest import Tuning, hold_contest, refuse_simulated
from unigemm.workloads.describing import summary
from unigemm.workloads.gemm_config import ConfigRow, read_gemm_config


def _cache(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The cache", show_default=False)


def preset_of(row: ConfigRow) -> str | None:
    """The cuBLASLt algorithm that a row names; None if it names one of the older cuBLAS interface."""
    given = row.algorithm
    settings = {"id": given.algo_id, "tile": given.tile, "stages": given.stages, "splitk": given.split_k}
    settings |= {"reduction": given.reduction_scheme, "swizzle": given.swizzle, "option": given.custom_option}
    settings |= dict(zip(("inner", "cluster"), row.more_columns, strict=True)) if len(row.more_columns) == 2 else {}
    return None if given.stages < 0 else algo_name({name: x for name, x in settings.items() if x > 0 or name == "id"})


def _sizes(spec: GemmSpec) -> object:
    """All that a row says of its problem."""
    return spec.batch, spec.m, spec.n, spec.k, spec.a.dtype


def _job(spec: GemmSpec, device: Device, *, algos: Mapping[object, Sequence[str]], **options: Any) -> Tuning:
    return hold_contest(spec, device, device.library, algos=algos.get(_sizes(spec), ()), **options)


def _specs(flags: ProblemFlags, source: str | None, tokens: list[str] | None, tensor_parallel: int) -> list[GemmSpec]:
    if source is None:
        return [flags.to_spec()] if flags.given else []
    if unused := [name for name in flags.given if name != "dtype"]:
        raise InvalidProblem(f"{flag_names(unused)} cannot go with {source}, which sets the problems")
    return list(load_workload(source, tokens, tensor_parallel, flags.dtype).specs)


def _why_unused(row: ConfigRow, tunings: Sequence[Tuning]) -> str | None:
    preset = preset_of(row)
    if preset is None:
        return "it names an algorithm of cublasGemmEx, not of cuBLASLt"
    tried = [x for found in tunings if _sizes(found.spec) == _sizes(row.spec) for x in found.candidates]
    outcomes = [candidate.rejected for candidate in tried if candidate.kernel == preset]
    return None if None in outcomes else next(iter(outcomes), "no problem of its sizes was tuned")


@with_problem_flags
def tune(
    flags: ProblemFlags,
    source: Annotated[str | None, typer.Argument(help=f"{SOURCE_HELP} Or use the flags.", show_default=False)] = None,
    tokens: TokensFlag = None,
    tensor_parallel: TensorParallelFlag = 1,
    backend: Annotated[str | None, typer.Option(help="Only this backend's kernels.")] = None,
    thorough: Annotated[bool, typer.Option("--thorough", help="Also search the vendor's whole catalogue.")] = False,
    seconds: Annotated[float, typer.Option(min=0.1, max=1e5, help="For --thorough, on each problem.")] = 10,
    imported: Annotated[Path | None, typer.Option("--import", help="Try the algorithms of a gemm_config.in.")] = None,
    device: DevicesFlag = None,
    scheduler: SchedulerFlag = None,
    export: Annotated[Path | None, _cache("--export", help="Write the whole cache to this file.")] = None,
    load: Annotated[list[Path] | None, _cache("--load", help="Add an exported cache to this machine's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the verified candidates for problems, and remember the best for `run`."""
    registry().check_backend(backend)
    rows = read_gemm_config(imported) if imported else []
    if imported and not rows:
        raise InvalidProblem(f"--import is {imported}, which has no row of a gemm_config.in")
    loaded = [winner for path in load or () for winner in store.read_file(path)]
    if export:
        check_writable("--export", export, [Path(path) for path in (source, imported) if path])
    specs = _specs(flags, source, tokens, tensor_parallel) or [row.spec for row in rows]
    asked = specs or [flags.to_spec()] * (not (load or export))
    specs = [spec for spec in asked if spec.d.size]
    if asked and not specs:
        raise InvalidProblem(f"{summary(asked[0])} has an empty result, so there is nothing to tune")
    if specs and not scheduler:
        for name in device or registry().devices()[:1]:
            refuse_simulated(find_device(name))

    if not all(store.save(winner) for winner in loaded):
        raise Unsupported(f"the cache in {store.folder()} cannot be written; set UNIGEMM_CACHE_DIR to another folder")
    algos: dict[object, list[str]] = {}
    for row in rows:
        algos.setdefault(_sizes(row.spec), []).extend(filter(None, [preset_of(row)]))
    job = functools.partial(_job, algos=algos, backend=backend, thorough=thorough, seconds=seconds)
    tunings, failed = [], 0
    for spec, tuning, error in map_specs(job, specs, device or (), scheduler, TIMEOUT_S + seconds) if specs else ():
        if tuning is None:
            failed += 1
            remark(f"{summary(spec)} was not tuned: {error}")
        else:
            tunings.append(dataclasses.replace(tuning, saved=store.save(tuning.winner)))
            typer.echo(tuning, err=as_json)
    unused = [(row, why) for row in rows if (why := _why_unused(row, tunings))]
    for row, why in unused:
        remark(f"the row for {summary(row.spec)} does not apply: {why}")
    if export:
        with replacing("--export", export) as draft:
            draft.write_text(store.export(), "utf-8")
    if as_json:
        rows_unused = [{"spec": row.spec.to_dict(), "reason": why} for row, why in unused]
        print_json({"tuned": [x.to_dict() for x in tunings], "loaded": len(loaded), "rows_unused": rows_unused})
    elif load:
        here = sum(any(store.applies(winner, place) for place in registry().devices()) for winner in loaded)
        typer.echo(f"{len(loaded)} results were added to {store.folder()}; {here} are for this hardware and software")
    if failed:
        raise typer.Exit(1)
