"""Reads the cases from their files."""

import dataclasses
import fnmatch
import functools
import itertools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the matrix."""

    name: str  # starts with its group and a slash
    spec: GemmSpec
    data: str = "integers"  # an `init` of GemmSpec.random
    check: str = "product"  # or "refusal", "streams", "graph" or "invariance"
    in_place: bool = False  # whether `out` is `c`
    large: bool = False
    format: str | None = None  # that b is packed in and read back from
    literal: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # its entry in literals.toml

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def launches(self) -> bool:
        """Whether passing it takes a backend's kernel."""
        return self.check != "refusal" and self.spec.flops > 0


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("cases", name).read_text("utf-8"))


def _crossed(name: str, group: Mapping[str, Any], families: Mapping[str, Mapping[str, str]]) -> Iterator[Case]:
    options = {key: group[key] for key in ("check", "in_place", "large") if key in group}
    kinds, formats = group.get("data", ["integers"]), group.get("formats", [None])
    axes = [axis.items() for axis in group.get("axes", [])]
    for family, *choices, data, format in itertools.product(group["families"], *axes, kinds, formats):
        words = ["a={a} b={b} d={d}", group.get("spec", ""), *(words for _, words in choices)]
        parts = [
            group.get("title", name),
            family,
            *(label for label, _ in choices),
            format,
            data if len(kinds) > 1 else None,
        ]
        spec = GemmSpec.parse(" ".join(words).format(**families[family]))
        yield Case("/".join(filter(None, parts)), spec, data, format=format, **options)


@functools.cache
def all_cases() -> Mapping[str, Case]:
    """Every case, by name."""
    matrix = _read("matrix.toml")
    cases = [case for name, group in matrix["groups"].items() for case in _crossed(name, group, matrix["families"])]
    for group, entries in _read("literals.toml").items():
        for name, entry in entries.items():
            options = {key: entry[key] for key in ("data", "check") if key in entry}
            cases.append(Case(f"{group}/{name}", GemmSpec.parse(entry["spec"]), literal=entry, **options))
    return {case.name: case for case in sorted(cases, key=lambda case: case.large)}


def select(patterns: Sequence[str] = ()) -> list[Case]:
    """The cases that some pattern names, whole or by its leading parts or with wildcards; without any, all."""

    def matches(case: Case, pattern: str) -> bool:
        return fnmatch.fnmatchcase(case.name, pattern) or fnmatch.fnmatchcase(case.name, pattern.rstrip("/") + "/*")

    cases = all_cases().values()
    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            groups = ", ".join(dict.fromkeys(case.group for case in cases))
            raise InvalidProblem(f"no case is named {pattern!r}; the groups are {groups}")
    return [case for case in cases if not patterns or any(matches(case, pattern) for pattern in patterns)]
