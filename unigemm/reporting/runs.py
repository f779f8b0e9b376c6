"""Loads the runs that a report compares: unigemm's own results, and the timings of other tools."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from unigemm.benching.results import IMPORTED, Machine, Measurement, Results, Row
from unigemm.errors import InvalidProblem
from unigemm.workloads.sources import holds_json, read_lines
from unigemm.workloads.text import blaming, load_json, opened, printable
from unigemm.workloads.workload import DEVICE, Workload

_ARCH = "GCN_ARCH_NAME"
_UNNAMED = "unnamed device"


class Run(NamedTuple):
    """Results, under the name that a report gives their device."""

    name: str
    results: Results
    remarks: Sequence[str] = ()  # on how its file was read


def split_name(argument: str) -> tuple[str, Path]:
    """The name and the file in FILE or NAME=FILE."""
    name, _, path = argument.partition("=")
    return (printable(name), Path(path)) if path and not os.path.exists(argument) else ("", Path(argument))


def _imported(workload: Workload) -> Results:
    if not workload.timings:
        wanted = "the results of `unigemm bench`, the output of hipblaslt-bench, or a TunableOp file"
        raise InvalidProblem(f"it lists problems but no timings; name {wanted}")
    versions = {printable(name): printable(value) for name, value in workload.versions.items()}
    arch = versions.pop(_ARCH, "").partition(":")[0]
    machine = Machine("", versions.pop(DEVICE, arch or _UNNAMED), arch, versions=versions)
    rows = {}
    for spec, (tool, time_us, kernel, error) in workload.timings.items():
        measured = Measurement(tool, IMPORTED, kernel=printable(kernel), error=error, device_us=time_us)
        rows[spec] = Row(spec, measurements=[measured])
    return Results(machine, rows, imported_from=tool)


def _untimed(row: Row) -> Row:
    untimed = [dataclasses.replace(each, device_us=None, spread_us=None, host_us=None) for each in row.measurements]
    return dataclasses.replace(row, measurements=untimed)


def load_run(argument: str) -> Run:
    """The run in one file. Whatever times a simulated run may hold are dropped here, before anything can show them."""
    name, path = split_name(argument)
    remarks: list[str] = []
    with opened(path) as file, blaming(path):
        if holds_json(file):
            results = Results.from_json(load_json(file))
        else:
            workload = read_lines(file, path)
            results, remarks = _imported(workload), workload.skips()
            if untimed := len(workload.entries) - len(workload.timings):
                remarks.append(f"left out {untimed} of its {len(workload.entries)} problems, for having no time")
    name = name or results.machine.model
    if results.machine.simulated:
        results.rows = {spec: _untimed(row) for spec, row in results.rows.items()}
        name += " (simulated)" * ("simulated" not in name)
    return Run(name, results, [f"{printable(path.name)}: {remark}" for remark in remarks])


def _continues(first: Run, second: Run) -> bool:
    """Whether two runs measured different problems on the same machine."""
    one, other = first.results, second.results
    same = (first.name, one.machine, one.imported_from) == (second.name, other.machine, other.imported_from)
    return same and first.name != _UNNAMED and one.rows.keys().isdisjoint(other.rows)


def load_runs(arguments: Sequence[str]) -> list[Run]:
    """The runs in some files, each with a name of its own. Parts of one machine's work become one run."""
    runs: list[Run] = []
    files: list[str] = []
    for argument in arguments:
        run = load_run(argument)
        at = next((at for at, earlier in enumerate(runs) if _continues(earlier, run)), None)
        if at is None:
            runs.append(run)
            files.append(printable(split_name(argument)[1].stem))
        else:
            runs[at].results.rows |= run.results.rows
            runs[at] = runs[at]._replace(remarks=[*runs[at].remarks, *run.remarks])
    for suffixes in (files, range(1, len(runs) + 1)):
        uses = Counter(run.name for run in runs)
        runs = [
            run._replace(name=f"{run.name} [{suffix}]") if uses[run.name] > 1 else run
            for run, suffix in zip(runs, suffixes, strict=True)
        ]
    return runs
