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
from unigemm.pins import algo_name
from unigemm.plugins import find_device, registry
from unigemm.spec import GemmSpec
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
        if tokens or tensor_parallel != 1:
            raise InvalidProblem("--tokens and --tp are for a model's config or a suite; name one, or leave them out")
        return [flags.to_spec()] if flags.given else []
    if unused := [name for name in flags.given if name != "dtype"]:
        raise InvalidProblem(f"{flag_names(unused)} cannot go with {source}, which sets the problems")
    return list(load_workload(source, tokens, tensor_parallel, flags.dtype).specs)


def _rows(path: Path) -> list[ConfigRow]:
    if rows := read_gemm_config(path):
        return rows
    raise InvalidProblem(f"--import is {path}, which has no row of a gemm_config.in")


def _add_to_cache(loaded: Sequence[store.Winner]) -> list[store.Winner]:
    """Saves and returns those that take no quicker winner's place."""
    added = []
    for winner in loaded:
        if not store.has_quicker(winner):
            if not store.save(winner):
                raise Unsupported(f"the cache in {store.folder()} cannot be written; set UNIGEMM_CACHE_DIR to another")
            added.append(winner)
    return added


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
    imported: Annotated[list[Path] | None, typer.Option("--import", help="Try a gemm_config.in's algorithms.")] = None,
    device: DevicesFlag = None,
    scheduler: SchedulerFlag = None,
    export: Annotated[Path | None, _cache("--export", help="Write the whole cache to this file.")] = None,
    load: Annotated[list[Path] | None, _cache("--load", help="Add an exported cache to this machine's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the verified candidates for problems, and remember the best for `run`."""
    registry().check_backend(backend)
    rows = [row for path in imported or () for row in _rows(path)]
    loaded = [winner for path in load or () for winner in store.read_file(path)]
    if export:
        check_writable("--export", export, [Path(path) for path in (source, *(imported or ())) if path])
    specs = _specs(flags, source, tokens, tensor_parallel)
    if rows and not specs:
        specs = list(dict.fromkeys(row.spec for row in rows))
        remark("gemm_config.in records no transposes, so b is taken as row-major; for other layouts, name problems")
    asked = specs or [flags.to_spec()] * (not (load or export))
    specs = [spec for spec in asked if spec.d.size]
    if asked and not specs:
        raise InvalidProblem(f"{summary(asked[0])} has an empty result, so there is nothing to tune")
    if specs and not scheduler:
        for name in device or registry().devices()[:1]:
            refuse_simulated(find_device(name))

    added = _add_to_cache(loaded)
    if len(added) < len(loaded):
        remark(f"{len(loaded) - len(added)} results were not loaded, since the cache has quicker ones")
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
        print_json({"tuned": [x.to_dict() for x in tunings], "loaded": len(added), "rows_unused": rows_unused})
    elif load:
        here = sum(any(store.applies(winner, place) for place in registry().devices()) for winner in added)
        typer.echo(f"{len(added)} results were added to {store.folder()}; {here} are for this hardware and software")
    if failed:
        raise typer.Exit(1)
