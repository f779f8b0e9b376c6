"""What `algo=` takes: a kernel's name, or a whole route as `tune` lists it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unigemm.errors import InvalidProblem
from unigemm.plugins import registry


class Pin(NamedTuple):
    """What a search must find. None leaves the choice to it."""

    backend: str | None
    kernel: str | None
    steps: tuple[str, ...] | None = None


def algo_name(algo: object) -> str:
    """An `algo=` argument as text. A mapping stands for its `name=value` words."""
    if isinstance(algo, Mapping):
        return " ".join(f"{name}={value}" for name, value in algo.items())
    if not isinstance(algo, str):
        raise InvalidProblem(f"algo is {algo!r}; give the name of a kernel that unigemm.explain or unigemm.tune lists")
    return algo


def route_name(backend: str, kernel: str, steps: Sequence[str]) -> str:
    """The text that pins a kernel with just these rewrites."""
    return "; ".join([f"{backend}: {kernel}", *steps])


def read_pin(backend: str | None, algo: str | None) -> Pin:
    """What `backend=` and `algo=` ask for together."""
    named, colon, rest = (algo or "").partition(": ")
    if not colon or named not in registry().backends:
        return Pin(backend, algo)
    if backend not in (None, named):
        raise InvalidProblem(f"backend is {backend!r}, but algo names a kernel of {named}; leave out backend")
    kernel, *steps = (part.strip() for part in rest.split(";"))
    return Pin(named, kernel, tuple(steps))
