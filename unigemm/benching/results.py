"""The results of a run, and their file. Later releases add fields with defaults, and raise FORMAT for anything else."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec
from unigemm.stored_json import typed
from unigemm.workloads.text import blaming, load_json, microseconds, opened, shown
from unigemm.workloads.workload import json_list

FORMAT = 1
MARK = "unigemm_results"
PASSED, SUSPECT, FAILED, UNSUPPORTED, IMPORTED = STATUSES = "passed", "suspect", "failed", "unsupported", "imported"


@dataclasses.dataclass(frozen=True)
class Machine:
    """A model of device, with its software."""

    kind: str
    model: str
    arch: str = ""
    simulated: bool = False
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    bytes_per_us: float | None = None  # these two are the rates that planning assumes
    flops_per_us: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One problem on one backend."""

    backend: str
    status: str
    reason: str = ""  # for any status but a pass
    kernel: str = ""
    steps: Sequence[str] = ()
    error: float | None = None  # relative, in norm, against float64
    checked: int = 0  # elements
    device_us: float | None = None  # the median; None on a simulator, or without a right result
    spread_us: float | None = None  # the interquartile range
    host_us: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """One problem on every backend."""

    spec: GemmSpec
    count: int = 1
    label: str = ""
    chosen: str = ""  # the backend that `run` picks by itself
    fault: str = ""  # why no backend could be tried
    measurements: Sequence[Measurement] = ()

    @property
    def failed(self) -> bool:
        return bool(self.fault) or any(each.status == FAILED for each in self.measurements)

    @functools.cached_property
    def json_form(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"spec": self.spec.to_dict()}


@dataclasses.dataclass
class Results:
    """One workload on one model of device."""

    machine: Machine
    rows: dict[GemmSpec, Row] = dataclasses.field(default_factory=dict)
    date: str = ""
    imported_from: str = ""  # the tool that measured it, if unigemm did not

    def to_json(self) -> str:
        """The file's text, with one problem on each line."""
        head = json.dumps({MARK: FORMAT, "date": self.date, "machine": dataclasses.asdict(self.machine)})
        return f'{head[:-1]}, "problems": {json_list(row.json_form for row in self.rows.values())}}}\n'

    @classmethod
    def from_json(cls, content: Any) -> "Results":
        if not (isinstance(content, dict) and MARK in content):
            raise InvalidProblem("it is not a file that `unigemm bench` wrote")
        if content[MARK] != FORMAT:
            raise InvalidProblem(f"it has format {shown(content[MARK])}, not {FORMAT}; upgrade unigemm to read it")
        rows = typed("problems", content.get("problems"), Sequence[Row])
        for row in rows:
            if unknown := [each.status for each in row.measurements if each.status not in STATUSES]:
                raise InvalidProblem(f"a status is {shown(unknown[0])}, not one of {', '.join(STATUSES)}")
            for each in row.measurements:
                microseconds("device_us", each.device_us or 0)
        machine, date = typed("machine", content.get("machine"), Machine), typed("date", content.get("date", ""), str)
        return cls(machine, {row.spec: row for row in rows}, date)


def read_results(path: Path) -> Results:
    """The results in a file that `unigemm bench` wrote."""
    with opened(path) as file, blaming(path):
        return Results.from_json(load_json(file))
