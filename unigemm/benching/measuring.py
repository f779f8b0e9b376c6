"""Verifies and times one problem on every backend."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unigemm.benching.pools import described, is_usable
from unigemm.benching.results import FAILED, PASSED, UNSUPPORTED, Measurement, Row
from unigemm.benching.torch_rival import TORCH, torch_call, torch_library
from unigemm.conformance.catalogue import all_cases
from unigemm.conformance.checks import why_idle
from unigemm.device import Device
from unigemm.errors import BackendError, KernelWarning, OutOfMemory, Unsupported
from unigemm.explanation import explain
from unigemm.plugins import registry
from unigemm.problem import GemmProblem
from unigemm.running import plan
from unigemm.spec import D, GemmSpec
from unigemm.timing import cold_problems, time_in_turns
from unigemm.verification.check import check
from unigemm.verification.tolerances import allowance

# Beyond either, checking every element in float64 would take far longer than the timing does.
_MOST_CHECKED_FLOPS = 1 << 28
_MOST_CHECKED_BYTES = 1 << 23
_SPOILT_BYTES = 1 << 16

Calls = Sequence[Callable[[], object]]


class Method(NamedTuple):
    """How problems are measured."""

    backends: Sequence[str]  # torch may be among them
    rounds: int = 7
    check_all: bool = False


def serving_backends(device: Device) -> list[str]:
    """The backends that run anything on a device, and torch if it does."""
    cases = list(all_cases().values())
    serving = [backend for backend in registry().backends if why_idle(backend, device, cases) is None]
    return serving + [TORCH] * bool(torch_library(device))


def _spoil_result(problem: GemmProblem) -> None:
    """Fills `out` with NaN, or a kernel that writes nothing would pass with the result of the one before it."""
    device, stream, start = problem._form.device, problem._form.stream(), problem._pointers[D]
    low, high = problem.spec.d.span
    ones = np.full(min(high - low, _SPOILT_BYTES), 0xFF, np.uint8)
    filled = ones.size
    with device.current():
        if filled:
            device.upload(start + low, ones.ctypes.data, filled, stream)
        while step := min(filled, high - low - filled):
            device.copy(start + low + filled, start + low, step, stream)
            filled += step


def _launched(backend: str, problems: Sequence[GemmProblem]) -> tuple[Measurement, Calls]:
    """Runs the first problem, and returns a call for each."""
    if backend != TORCH:
        first = plan(problems[0], backend=backend)
        first()
        plans = [plan(problem, backend=backend, verify=False) for problem in problems]
        return Measurement(backend, PASSED, kernel=first.kernel, steps=first.steps), plans
    if problems[0]._form.library is not torch_library(problems[0]._form.device):
        raise Unsupported("it cannot hold these arrays on this device")
    names, calls = zip(*map(torch_call, problems), strict=True)
    try:
        calls[0]()
    except (RuntimeError, ValueError) as error:  # which is how torch refuses a type, a size or a layout
        raise Unsupported(described(error)) from error
    return Measurement(backend, PASSED, kernel=names[0]), calls


def _verified(backend: str, problems: Sequence[GemmProblem], check_all: bool) -> tuple[Measurement, Calls]:
    """What a backend makes of the problem, and its calls unless it is wrong."""
    first, spec = problems[0], problems[0].spec
    small = spec.flops <= _MOST_CHECKED_FLOPS and spec.a.nbytes + spec.b.nbytes <= _MOST_CHECKED_BYTES
    try:
        _spoil_result(first)
        ran, calls = _launched(backend, problems)
        found = check(
            first._form, spec, first._pointers, allowance(None, spec.d.dtype), sampled=not (small or check_all)
        )
    except Unsupported as refusal:
        return Measurement(backend, UNSUPPORTED, refusal.reason.removeprefix(f"{backend}: ")), ()
    except OutOfMemory as error:
        return Measurement(backend, UNSUPPORTED, str(error)), ()
    except Exception as error:
        if not is_usable(first._form.device):  # or the backends that follow would get the blame
            raise BackendError(f"{backend} left the device unusable: {described(error)}") from error
        return Measurement(backend, FAILED, described(error)), ()
    error_norm = found.relative_error if math.isfinite(found.relative_error) else None
    reason = "" if found.ok else str(found)
    ran = dataclasses.replace(ran, status=found.verdict, reason=reason, error=error_norm, checked=found.checked)
    return ran, () if found.verdict == FAILED else calls


def measure(method: Method, spec: GemmSpec, device: Device) -> Row:
    """One problem on every backend. They get the same operands, and are timed in turns."""
    library = torch_library(device) if TORCH in method.backends and not spec.has_reversed_axes else None
    with warnings.catch_warnings(action="ignore", category=KernelWarning):  # the measurements say it
        try:
            problems = cold_problems(spec, device, library)
        except OutOfMemory as error:
            return Row(spec, measurements=[Measurement(name, UNSUPPORTED, str(error)) for name in method.backends])
        chosen = explain(problems[0]).chosen
        verified = {backend: _verified(backend, problems, method.check_all) for backend in method.backends}
    # A simulator's time says nothing of the hardware, and an empty product has none.
    timed = not device.hardware.simulated and spec.d.size
    rivals = {backend: calls for backend, (_, calls) in verified.items() if calls and timed}
    timings = time_in_turns(rivals, device, problems[0]._form.library, method.rounds) if rivals else {}
    measurements = [
        dataclasses.replace(ran, **timings[backend]._asdict()) if backend in timings else ran
        for backend, (ran, _) in verified.items()
    ]
    return Row(spec, chosen=chosen.backend if chosen else "", measurements=measurements)
