"""What a run found, and its JSON form."""

import dataclasses
import json
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unigemm.errors import InvalidProblem
from unigemm.stored_json import typed

FORMAT = 1
NATIVE, LOWERED, FAILED, UNSUPPORTED, NOT_RUN = STATUSES = "native", "lowered", "failed", "unsupported", "not run"


@dataclasses.dataclass(frozen=True)
class Cell:
    """One case on one backend."""

    case: str
    status: str
    reason: str = ""  # for any status but a pass
    kernels: Sequence[str] = ()  # that were tried; after a failure, the one that failed
    steps: Sequence[str] = ()
    repeatable: bool | None = None  # whether a second launch gave the same bits
    batch_invariant: bool | None = None  # whether a row's bits are the same for every m
    seconds: float = 0.0
    flags: Sequence[str] = ()  # that repeat a crash or a hang, whose kernel is not known


class Tally(NamedTuple):
    """How many of the cases that measured a property have it."""

    held: int
    measured: int

    def __str__(self) -> str:
        return f"{self.held} of {self.measured}" if self.measured else "not measured"


@dataclasses.dataclass
class Column:
    """One backend on one device."""

    backend: str
    device: str | None  # None if no device that is present serves it
    model: str = ""
    arch: str = ""
    simulated: bool = False
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    cells: list[Cell] = dataclasses.field(default_factory=list)

    @property
    def title(self) -> str:
        if self.device is None:
            return self.backend
        return f"{self.backend} on {'simulated ' * self.simulated}{'CPU' if self.device == 'cpu' else self.arch}"

    @property
    def failures(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == FAILED]

    def counts(self, group: str | None = None) -> Counter[str]:
        """How many cells, of one group or of all, have each status."""
        return Counter(cell.status for cell in self.cells if group in (None, cell.case.partition("/")[0]))

    def tally(self, name: str) -> Tally:
        """For "repeatable" or "batch_invariant"."""
        values = [value for cell in self.cells if (value := getattr(cell, name)) is not None]
        return Tally(sum(values), len(values))

    def command(self, cell: Cell) -> str:
        """The command that runs one cell again."""
        if self.device is None:
            return "unigemm info"
        words = ["unigemm", "conformance", "--case", cell.case, "--backend", self.backend, "--device", str(self.device)]
        words += ["--large"] * cell.case.startswith("large/")
        return shlex.join(words + (["--algo", *cell.kernels] if len(cell.kernels) == 1 else [*cell.flags]))


def groups_of(columns: Iterable[Column]) -> list[str]:
    """The groups that any column has, in order."""
    return list(dict.fromkeys(cell.case.partition("/")[0] for column in columns for cell in column.cells))


def to_json(columns: Sequence[Column]) -> str:
    """A run as JSON, with the derived figures beside the cells."""

    def entry(column: Column) -> dict[str, Any]:
        fields = dataclasses.asdict(column)
        for cell, written in zip(column.cells, fields["cells"], strict=True):
            written |= {"command": column.command(cell)} if cell.status == FAILED else {}
        tallies = {name: column.tally(name)._asdict() for name in ("repeatable", "batch_invariant")}
        return {"summary": {status: column.counts()[status] for status in STATUSES} | tallies, **fields}

    return json.dumps({"unigemm_conformance": FORMAT, "columns": [entry(column) for column in columns]}, indent=1)


def read_json(path: Path) -> list[Column]:
    """The columns of a run that `to_json` wrote."""
    try:
        run = json.loads(path.read_bytes())
        if run["unigemm_conformance"] != FORMAT:
            raise ValueError(f"it has format {run['unigemm_conformance']!r}, not {FORMAT}; a later unigemm may read it")
        columns: list[Column] = typed("columns", run["columns"], list[Column])
        if not all(cell.status in STATUSES for column in columns for cell in column.cells):
            raise ValueError("a cell has an unknown status")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidProblem(f"{path} is not the output of `unigemm conformance --json`: {error!r}") from error
    return columns
