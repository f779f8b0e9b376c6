"""A workload, and what its source said besides."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from unigemm.spec import GemmSpec

DEVICE = "DEVICE"  # among the versions
_MOST_LABELS = 4
_MOST_REASONS = 20
_SHOWN_LINES = 5


@dataclasses.dataclass
class Entry:
    """One distinct problem."""

    spec: GemmSpec
    count: int = 0
    labels: list[str] = dataclasses.field(default_factory=list)  # such as the layers that run it

    @property
    def label(self) -> str:
        return ", ".join(self.labels)

    @property
    def flops(self) -> int:
        """Of all its calls."""
        return self.count * self.spec.flops

    def to_dict(self) -> dict[str, Any]:
        """The spec's JSON form, always with `batch`, and with `count`."""
        spec = self.spec
        named = {"label": self.label} if self.labels else {}
        return {"m": spec.m, "n": spec.n, "k": spec.k, "batch": 1, "count": self.count, **spec.to_dict(), **named}


class ForeignTiming(NamedTuple):
    """A time that another tool measured."""

    tool: str
    time_us: float
    kernel: str = ""
    error: float | None = None


class Found(NamedTuple):
    """A problem, as a reader finds it."""

    spec: GemmSpec
    calls: int = 1
    label: str = ""
    notes: tuple[str, ...] = ()
    timing: ForeignTiming | None = None


@dataclasses.dataclass
class Skipped:
    """The lines that were passed over for one reason."""

    count: int = 0
    first_lines: list[int] = dataclasses.field(default_factory=list)


class Workload:
    """Distinct problems, with the number of calls of each."""

    def __init__(self) -> None:
        self.entries: dict[GemmSpec, Entry] = {}
        self.notes: dict[str, None] = {}  # what was assumed, in order and once each
        self.skipped: dict[str, Skipped] = {}  # by reason
        self.timings: dict[GemmSpec, ForeignTiming] = {}  # the best that the source has for each
        self.versions: dict[str, str] = {}  # of the machine that wrote the source

    def add(self, spec: GemmSpec, count: int = 1, label: str = "") -> None:
        """Counts calls. The packing of 4-bit weights is left to whichever device runs them next."""
        spec = spec.replace(packing=None) if spec.packing else spec
        entry = self.entries.get(spec) or self.entries.setdefault(spec, Entry(spec))
        entry.count += count
        if label and label not in entry.labels and len(entry.labels) < _MOST_LABELS:
            entry.labels.append(label)

    def take(self, found: Found) -> None:
        """Adds all that a reader has found."""
        self.add(found.spec, found.calls, found.label)
        self.note(found.notes)
        if found.timing:
            best = self.timings.get(found.spec, found.timing)
            self.timings[found.spec] = min(best, found.timing, key=lambda timing: timing.time_us)

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.notes[note] = None

    def skip(self, line: int, reason: str) -> None:
        """Counts a line that gave no problem."""
        if reason not in self.skipped and len(self.skipped) >= _MOST_REASONS:
            reason = "other faults"
        skipped = self.skipped.setdefault(reason, Skipped())
        skipped.count += 1
        if skipped.count <= _SHOWN_LINES:
            skipped.first_lines.append(line)

    def skips(self) -> list[str]:
        """The skipped lines, as a sentence for each reason."""
        remarks = []
        for reason, skipped in self.skipped.items():
            lines = ", ".join(map(str, skipped.first_lines)) + ", ..." * (skipped.count > _SHOWN_LINES)
            noun = "line" if skipped.count == 1 else "lines"
            remarks.append(f"skipped {skipped.count:,} {noun} ({noun} {lines}): {reason}")
        return remarks

    def ranked(self, by: str = "flops") -> list[Entry]:
        """The entries, those with the most "flops" or "calls" first, or else in the source's order."""
        entries = list(self.entries.values())
        if by == "flops":
            entries.sort(key=lambda entry: (entry.flops, entry.count), reverse=True)
        elif by == "calls":
            entries.sort(key=lambda entry: (entry.count, entry.flops), reverse=True)
        return entries

    @property
    def specs(self) -> list[GemmSpec]:
        """The distinct specs, those with the most FLOPs in all first."""
        return [entry.spec for entry in self.ranked()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON list that `unigemm workload` and `unigemm bench` read."""
        Path(path).write_text(json_list(entry.to_dict() for entry in self.ranked()), "utf-8")


def json_list(items: Iterable[object]) -> str:
    """A JSON list with one item on each line."""
    return "[\n" + ",\n".join(json.dumps(item, allow_nan=False) for item in items) + "\n]\n"
