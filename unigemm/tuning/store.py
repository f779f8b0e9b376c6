"""The tuning cache: one small JSON file for each winner, in a folder for its class of problem.

A file is written under another name and then renamed, so a kill or another process never leaves half of one.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unigemm.device import Device
from unigemm.errors import InvalidProblem, warn_once
from unigemm.plugins import registry
from unigemm.spec import GemmSpec
from unigemm.trust import class_of

FORMAT = 1
_MARK = "unigemm_tuning"
_unsaved: list["Winner"] = []  # those that could not be written


class Winner(NamedTuple):
    """The quickest kernel for a spec, and where that was measured."""

    spec: GemmSpec
    backend: str
    kernel: str
    steps: Sequence[str]
    time_us: float
    changed: bool  # whether it is not what runs untuned
    hardware: str
    versions: Mapping[str, str]
    pinned_only: bool = False  # whether it won only among its backend's kernels, and so serves only `backend=`

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"spec": self.spec.to_dict()}

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> "Winner":
        """Raises ValueError, KeyError or TypeError for what is not a winner."""
        kinds: dict[str, Any] = {
            "backend": str,
            "kernel": str,
            "steps": list,
            "time_us": float | int,
            "changed": bool,
            "hardware": str,
            "versions": dict,
            "pinned_only": bool,
        }
        entry = cls._field_defaults | dict(entry)
        if wrong := [name for name, kind in kinds.items() if not isinstance(entry[name], kind)]:
            raise TypeError(f"{wrong[0]} has the wrong type")
        if not all(isinstance(text, str) for text in (*entry["steps"], *entry["versions"].values())):
            raise TypeError("a step or a version is not text")
        fields: dict[str, Any] = {name: entry[name] for name in kinds} | {"steps": tuple(entry["steps"])}
        return cls(GemmSpec.from_dict(entry["spec"]), **fields)


def folder() -> Path:
    """Where the cache is."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "unigemm")
    return Path(os.environ.get("UNIGEMM_CACHE_DIR") or default, "tuning")


def hardware_of(device: Device) -> str:
    """All that tells one kind of card from another."""
    card = device.hardware
    return f"{card.model}, {card.arch}, {card.units} units" + ", simulated" * card.simulated


@functools.cache
def versions_on(device: Device) -> dict[str, str]:
    """The versions of unigemm, and of the libraries and kernels of the backends that are available."""
    import unigemm

    versions = {"unigemm": unigemm.__version__}
    for backend in registry().backends:
        about = registry().availability(backend, [device])
        versions |= {} if about.missing else about.versions
    return versions


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _document(winners: Sequence[Winner]) -> str:
    return json.dumps({_MARK: FORMAT, "winners": [winner.to_dict() for winner in winners]}, indent=1)


def read_file(path: Path) -> list[Winner]:
    """The winners in a file of the cache, or in an export."""
    try:
        document = json.loads(path.read_bytes())
        if document[_MARK] != FORMAT:
            raise ValueError(f"it has format {document[_MARK]!r}, not {FORMAT}; a later unigemm may read it")
        return [Winner.from_dict(entry) for entry in document["winners"]]
    except OSError as error:
        raise InvalidProblem(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidProblem(f"{path} is not a file of tuning results ({error!r})") from error


def _read_all(pattern: str) -> Iterator[Winner]:
    with contextlib.suppress(OSError):  # a cache that cannot be listed holds nothing for this user
        for path in sorted(folder().glob(pattern)):
            try:
                yield from read_file(path)
            except InvalidProblem as error:
                warn_once(path, f"{error}, so it is ignored; delete it, or tune again")


def _place_of(winner: Winner) -> str:
    """Its file within the cache."""
    scope = winner.backend * winner.pinned_only
    name = _digest(str(winner.spec), scope, winner.hardware, sorted(winner.versions.items()))
    return f"{_digest(class_of(winner.spec))}/{name}.json"


def has_quicker(winner: Winner) -> bool:
    """Whether saving it would replace a winner with a shorter time."""
    return any(stored.time_us < winner.time_us for stored in _read_all(_place_of(winner)))


def save(winner: Winner) -> bool:
    """Stores a winner in place of any earlier one for its spec. It warns, and returns False, if that cannot be done."""
    path = folder() / _place_of(winner)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, "draft")
            draft.write_text(_document([winner]), "utf-8")
            draft.replace(path)
    except OSError as error:
        warn_once(folder(), f"tuning results are not saved, and last only for this process: {error}")
        _unsaved.append(winner)
        return False
    return True


def _distance(spec: GemmSpec, other: GemmSpec) -> float:
    sizes = zip(*((x.batch, x.groups, x.m, x.n, x.k) for x in (spec, other)), strict=True)
    return sum(abs(math.log1p(ours) - math.log1p(theirs)) for ours, theirs in sizes)


def applies(winner: Winner, device: Device) -> bool:
    """Whether a winner was measured on such a device, with its present software."""
    return winner.hardware == hardware_of(device) and winner.versions == versions_on(device)


def find(spec: GemmSpec, device: Device, backend: str | None = None) -> Winner | None:
    """The winner for the nearest spec of the same class, on this hardware and with these versions."""
    kind = class_of(spec)
    stored = [*reversed(_unsaved), *_read_all(f"{_digest(kind)}/*.json")]
    stored = [winner for winner in stored if class_of(winner.spec) == kind]
    if not stored:
        return None
    here = [winner for winner in stored if winner.hardware == hardware_of(device)]
    fresh = [winner for winner in here if applies(winner, device)]
    if not fresh:
        stale, current = (here or stored)[0], versions_on(device)
        changed = ", ".join(
            f"{name} {number}" for name, number in stale.versions.items() if current.get(name) != number
        )
        why = f"with {changed or 'other backends'}" if here else f"on {stale.hardware}"
        warn_once(why, f"tuning results such as that for {stale.spec} were measured {why}, so they are ignored")
    serving = [winner for winner in fresh if (winner.backend == backend if backend else not winner.pinned_only)]
    return min(serving, key=lambda winner: (_distance(spec, winner.spec), winner.pinned_only), default=None)


def export() -> str:
    """The whole cache as one document, which `read_file` reads."""
    return _document([*_read_all("*/*.json"), *_unsaved])
