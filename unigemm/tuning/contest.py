"""tune: verifies and times the candidates for one spec."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.errors import InvalidProblem, OutOfMemory, Unsupported, VerificationError
from unigemm.execution import Runner
from unigemm.guards import GuardedResult
from unigemm.hookspec import Refusal, Step
from unigemm.lowering.search import Route, search
from unigemm.pins import algo_name, route_name
from unigemm.plugins import find_device, registry
from unigemm.problem import GemmProblem
from unigemm.random_problems import random_problem
from unigemm.spec import GemmSpec
from unigemm.timing import Timing, cold_problems, time_in_turns
from unigemm.trust import forget_choices
from unigemm.tuning import store
from unigemm.tuning.lookup import tuned_route
from unigemm.verification.check import check
from unigemm.verification.tolerances import allowance

_SLACK = 3.0  # routes estimated within this factor of the best are tried
_HEAT = 8  # candidates that are timed together
_FINALISTS = 3
_ROUND_US = 300  # enough to tell candidates apart that differ by _CLEAR_LEAD
_CLEAR_LEAD = 0.98  # what a candidate's time must be below, as a share of the untuned choice's, to replace it
_MOST_COMPARED, _MOST_COMPARED_FLOPS = 1 << 22, 1 << 34  # up to which every element of a winner is checked

Key = tuple[str, str, tuple[str, ...]]  # a backend, its kernel, and the rewrites


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run a spec."""

    backend: str
    kernel: str
    steps: tuple[str, ...] = ()
    time_us: float | None = None
    rejected: str | None = None  # why it has no time

    @property
    def algo(self) -> str:
        """What pins it, with its rewrites."""
        return route_name(self.backend, self.kernel, self.steps) if self.backend else self.kernel

    def __str__(self) -> str:
        if self.time_us is None:
            return f"{'rejected':>13}  {self.algo}: {self.rejected}"
        return f"{self.time_us:10.2f} us  {self.algo}"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    spec: GemmSpec
    device: str
    best: Candidate
    untuned: Candidate  # what ran before
    candidates: tuple[Candidate, ...]  # the quickest first
    winner: store.Winner  # what the cache keeps of it
    saved: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The same as JSON values."""
        return dataclasses.asdict(self) | {"spec": self.spec.to_dict(), "winner": self.winner.to_dict()}

    def __str__(self) -> str:
        gain = (
            "" if self.untuned.time_us is None else f", {self.untuned.time_us / (self.best.time_us or 1):.2f}x untuned"
        )
        rejected = [candidate for candidate in self.candidates if candidate.rejected]
        shown = [candidate for candidate in self.candidates[:10] if not candidate.rejected] + rejected[:10]
        lines = (("*" if candidate == self.best else " ") + str(candidate) for candidate in shown)
        return "\n".join([f"{self.spec} on {self.device}: {len(self.candidates)} candidates{gain}", *lines])


def _key(route: Route) -> Key:
    return route.backend, route.offer.kernel, route.steps


class _Contest:
    """Scratch operands for a spec, and the candidates that have been tried on them."""

    def __init__(self, spec: GemmSpec, device: Device, library: Library, backend: str | None) -> None:
        self.backend = backend
        self.device, self.library = device, device.library if spec.has_reversed_axes else library.owner(device)
        self.cold = cold_problems(spec, device, self.library)
        self.probe = random_problem(spec, device, 0, "exact", self.library)
        self.spec = self.probe.spec  # with 4-bit weights in the device's packing
        self.guarded = GuardedResult(self.spec.d, device, self.library)
        self.tried: dict[Key, Candidate] = {}
        self.steps: dict[Key, Step] = {}

    def _fault(self, name: str, step: Step, *, winning: bool = False) -> str | None:
        """Reading a large result takes far longer than computing it, so only a winner's is searched for poison."""
        small = self.spec.d.size <= _MOST_COMPARED
        sampled = not (winning and small and self.spec.flops <= _MOST_COMPARED_FLOPS)
        self.guarded.poison()
        pointers = self.probe._pointers_to(self.guarded.pointer)
        with self.library.using(0, self.device):
            Runner(name, step, self.library, self.device).submit(pointers, 0)
            found = check(self.probe._form, self.spec, pointers, allowance(None, self.spec.d.dtype), sampled=sampled)
        return self.guarded.fault(scan=small or winning) or (None if found.ok else str(found))

    def _reject(self, key: Key, fault: str) -> None:
        self.tried[key] = Candidate(*key, rejected=fault)
        self.steps.pop(key, None)

    def winner(self, untuned: Key, rival: Key) -> Key | None:
        """The quickest of the backend's that is right. `untuned` and `rival` are timed beside the finalists."""
        while eligible := [key for key in self.ranked() if key in self.steps and self.backend in (None, key[0])]:
            finalists = [key for key in dict.fromkeys([untuned, rival, *eligible[:_FINALISTS]]) if key in self.steps]
            timings = self.time(finalists, rounds=9)
            times = {key: timings[key].device_us for key in eligible if key in timings}
            if times:
                best = min(times, key=lambda key: times[key] / (1 if key == untuned else _CLEAR_LEAD))
                if not (fault := self._fault(best[1], self.steps[best], winning=True)):
                    return best
                self._reject(best, fault)
        return None

    def enter(self, routes: Iterable[Route], deadline: float = math.inf) -> None:
        """Verifies each new route, and times those that are right."""
        heat = []
        for route in routes:
            key = _key(route)
            if key not in self.tried:
                try:
                    step = route.build(self.device)
                    fault = self._fault(route.offer.kernel, step)
                except Exception as error:  # a candidate's failure is its own
                    fault = f"{type(error).__name__}: {error}"
                self.tried[key] = Candidate(*key, rejected=fault)
                if fault is None:
                    self.steps[key] = step
                    heat.append(key)
            if len(heat) == _HEAT:
                self.time(heat, rounds=3)
                heat = []
            if time.monotonic() > deadline:
                break
        self.time(heat, rounds=3)

    def time(self, keys: Sequence[Key], rounds: int) -> Mapping[Any, Timing]:
        """They share one workspace, which is taken beforehand so that no allocator is timed."""
        if not keys:
            return {}
        nbytes = max(self.steps[key].workspace_bytes for key in keys)
        _memory, workspace = self.library.allocate("uint8", (nbytes,), self.device, "the scratch memory for tuning")
        stream = self.library.stream_reader(self.device)

        def launch(step: Step, pointers: Sequence[int]) -> None:
            step.launch(pointers, stream())

        arguments = [[*problem._pointers[:-1], workspace] for problem in self.cold]
        rivals = {key: [functools.partial(launch, self.steps[key], x) for x in arguments] for key in keys}
        try:
            timings = time_in_turns(rivals, self.device, self.library, rounds, _ROUND_US)
        except Exception as error:
            if len(keys) > 1:  # alone, the one at fault shows itself
                return {key: timing for one in keys for key, timing in self.time([one], rounds).items()}
            self._reject(keys[0], f"{type(error).__name__}: {error}")
            return {}
        for key, timing in timings.items():
            self.tried[key] = Candidate(*key, timing.device_us)
        return timings

    def ranked(self) -> list[Key]:
        """The right ones by time, then the others."""
        return sorted(self.tried, key=lambda key: (self.tried[key].time_us is None, self.tried[key].time_us))

    def pinned(self, algo: str) -> Iterator[Route]:
        """The route for a named kernel. Where there is none, the reasons are kept as a rejected candidate."""
        found = search(self.spec, self.device, self.backend, algo=algo)
        if found.best:
            yield found.best
        else:
            self.tried["", algo, ()] = Candidate("", algo, rejected="; ".join(found.refusals) or "no backend has it")

    def enumerated(self, route: Route, deadline: float) -> Iterator[Route]:
        """Every other algorithm that a route's backend has, after the same rewrites."""
        names = getattr(registry().manager.get_plugin(route.backend), "all_algorithms", lambda *ignored: ())
        for name in names(route.spec, self.device):
            if time.monotonic() > deadline:
                return
            if name and (route.backend, name, route.steps) not in self.tried:
                offers = registry().offers(route.spec, self.device, route.backend, name)[route.backend]
                yield from () if isinstance(offers, Refusal) else (route._replace(offer=offer) for offer in offers)


def tune(
    problem: GemmProblem | GemmSpec,
    *,
    device: str | None = None,
    backend: str | None = None,
    thorough: bool = False,
    seconds: float = 10.0,
    algos: Sequence[Any] = (),
) -> Tuning:
    """Times the verified candidates of every backend, and has `run` use the best from now on, in any process.

    It works on scratch copies, and never touches a problem's own arrays. `thorough` also goes through a vendor
    library's whole catalogue for up to `seconds`, and `algos` adds kernels by name.
    """
    if isinstance(problem, GemmProblem):
        spec, place, library = problem.spec, find_device(device or problem._form.device), problem._form.library
    elif isinstance(problem, GemmSpec):
        spec, place = problem, find_device(device or registry().devices()[0])
        library = place.library
    else:
        raise InvalidProblem(f"problem is a {type(problem).__name__}; pass a GemmProblem or a GemmSpec")
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise InvalidProblem(f"seconds is {seconds!r}; give a time above 0")
    if not spec.d.size:
        raise InvalidProblem(f"{spec} has an empty result, so there is nothing to tune")
    registry().check_backend(backend)
    if not isinstance(algos, Iterable):
        raise InvalidProblem(f"algos is {algos!r}; give a list of kernels' names")
    names = [algo_name(algo) for algo in ([algos] if isinstance(algos, str | Mapping) else algos)]

    tuning = hold_contest(spec, place, library, backend=backend, thorough=thorough, seconds=seconds, algos=names)
    saved = store.save(tuning.winner)
    forget_choices()
    return dataclasses.replace(tuning, saved=saved)


def refuse_simulated(place: Device) -> None:
    """Raises if times on `place` would mean nothing."""
    if place.hardware.simulated:
        raise Unsupported(f"{place} is simulated, so its times would say nothing; tune on a real card")


def hold_contest(
    spec: GemmSpec,
    place: Device,
    library: Library,
    *,
    backend: str | None,
    thorough: bool,
    seconds: float,
    algos: Sequence[str],
) -> Tuning:
    """The measuring that `tune` does, with nothing remembered."""
    refuse_simulated(place)
    with place.current():
        contest = _Contest(spec, place, library, backend)
        found = search(contest.spec, place, backend, slack=_SLACK)
        if found.best is None:
            kind = OutOfMemory if found.lacked_memory else Unsupported
            raise kind("; ".join([f"no kernel takes {spec} on {place}", *found.refusals]))
        # What `run` uses now takes part, so that a narrower or quicker search never leaves it slower.
        default = (backend and search(contest.spec, place).best) or found.best
        rival = tuned_route(contest.spec, place, None, lambda *kernel: True) or default
        near = [route for route in found.routes if route.time_us <= _SLACK * found.best.time_us]
        contest.enter(itertools.chain([found.best, rival], near, *map(contest.pinned, algos)))
        if thorough:
            # Of a backend's routes, the quickest so far has the rewrites worth searching behind.
            by_key = {_key(route): route for route in near}
            leaders = {key[0]: by_key[key] for key in reversed(contest.ranked()) if key in by_key}
            deadline = time.monotonic() + seconds
            contest.enter(itertools.chain(*(contest.enumerated(x, deadline) for x in leaders.values())), deadline)

        untuned = _key(found.best)
        if (best := contest.winner(untuned, _key(rival))) is None:
            raise VerificationError(f"no candidate for {spec} is right: {contest.tried[untuned].rejected}")
    time_us, rival_us = contest.tried[best].time_us or 0.0, contest.tried[_key(rival)].time_us or math.inf
    pinned_only = backend not in (None, rival.backend) and time_us > _CLEAR_LEAD * rival_us
    changed = best != (untuned if pinned_only else _key(default))
    hardware, versions = store.hardware_of(place), store.versions_on(place)
    winner = store.Winner(contest.spec, *best, time_us, changed, hardware, versions, pinned_only)
    candidates = tuple(contest.tried[key] for key in contest.ranked())
    return Tuning(contest.spec, place.name, contest.tried[best], contest.tried[untuned], candidates, winner)
