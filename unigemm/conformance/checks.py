"""Runs one case on one backend, in this process."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unigemm.conformance.catalogue import Case
from unigemm.conformance.problems import literal_array, make_problem
from unigemm.conformance.results import FAILED, LOWERED, NATIVE, NOT_RUN, UNSUPPORTED, Cell
from unigemm.device import Device
from unigemm.errors import InvalidProblem, OutOfMemory, Unsupported
from unigemm.guards import GuardedResult, input_checksums
from unigemm.hookspec import Refusal
from unigemm.lowering.search import search
from unigemm.plugins import registry
from unigemm.problem import GemmProblem
from unigemm.random_data import EXACT_INITS
from unigemm.running import Plan, plan
from unigemm.spec import A, C, D
from unigemm.transfer import to_numpy, upload
from unigemm.verification.check import check
from unigemm.verification.tolerances import EXACTLY, allowance

_MOST_COMPARED = 1 << 22  # a larger result is sampled, and searched for poison
_MOST_SIMULATED_FLOPS = 1 << 23
_STREAM_LAUNCHES = 2000
_INVARIANCE_ROWS = (1, 8, 64)


class Request(NamedTuple):
    """What to try a case on."""

    backend: str
    device: Device
    algo: str | None = None
    all_algos: bool = False

    def plan(self, problem: GemmProblem, algo: str | None = None) -> Plan:
        """The dispatcher's own checks stay off, since it would hide a fault by raising for its own reasons."""
        return plan(problem, backend=self.backend, algo=algo or self.algo, verify=False)


class Fault(Exception):
    """A backend broke the contract."""

    def __init__(self, reason: str, kernel: str | None = None) -> None:
        super().__init__(reason)
        self.kernel = kernel


def _passed(case: Case, planned: Plan, **found: Any) -> Cell:
    return Cell(case.name, LOWERED if planned.steps else NATIVE, kernels=[planned.kernel], steps=planned.steps, **found)


def _wrong_values(case: Case, problem: GemmProblem, out: Any, pointer: int) -> str | None:
    """What is wrong with a result of the problem's own layout, if anything."""
    spec = problem.spec
    if "want" in case.literal:
        got, want = to_numpy(out), literal_array(case.literal["want"], spec.d.shape, spec.d.dtype).astype(spec.d.dtype)
        wrong = (got != want) & ((got == got) | (want == want))
        if not wrong.any():
            return None
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        expected = np.broadcast_to(want, got.shape)[at]
        return f"d[{', '.join(map(str, at))}] is {float(got[at]):.9g}, not {float(expected):.9g}"
    allowed = EXACTLY if case.data in EXACT_INITS else allowance(None, spec.d.dtype)
    found = check(problem._form, spec, problem._pointers_to(pointer), allowed, sampled=spec.d.size > _MOST_COMPARED)
    # Unusual data may leave a correct result suspect, but normal data may not.
    return None if found.ok or (found.verdict == "suspect" and case.data != "normal") else str(found)


def _product(case: Case, request: Request) -> Cell:
    problem = make_problem(case, request.device)
    spec, before = problem.spec, input_checksums(problem)
    guarded = GuardedResult(spec.d, request.device)
    launched = problem.replace(out=guarded.array, **({"c": guarded.array} if case.in_place else {}))
    first = request.plan(launched)
    kernels = [first.kernel]
    if request.all_algos and spec.d.size:
        routes = search(launched.spec, request.device, request.backend).routes
        kernels = list(dict.fromkeys(kernels + [route.offer.kernel for route in routes if route.steps == first.steps]))

    def judge(when: str = "") -> None:
        stray = guarded.fault(scan=spec.d.size > _MOST_COMPARED)
        if wrong := stray or _wrong_values(case, problem, guarded.array, guarded.pointer):
            raise Fault(when + wrong)

    def launch(kernel: str) -> None:
        guarded.poison(problem._pointers[C] if case.in_place else None)
        (first if kernel == first.kernel else request.plan(launched, kernel))()

    repeatable = None if case.large or not spec.d.size else True
    for kernel in kernels:
        try:
            launch(kernel)
            judge()
            if repeatable is not None:
                bits = guarded.checksum()
                launch(kernel)
                if guarded.checksum() != bits:
                    judge("at its second launch, ")
                    repeatable = False
            # Reading large inputs takes longer than all else, so they are read only after the last kernel.
            after = before if case.large and kernel != kernels[-1] else input_checksums(problem)
            if changed := [role for role in before if before[role] != after[role]]:
                raise Fault(f"it changed its input {changed[0]}")
        except OutOfMemory:
            raise
        except Exception as error:
            raise Fault(str(error), kernel) from error
    return dataclasses.replace(_passed(case, first, repeatable=repeatable), kernels=kernels)


def _refusal(case: Case, request: Request) -> Cell:
    try:
        request.plan(make_problem(case, request.device), case.literal.get("algo"))
    except (InvalidProblem, Unsupported):
        return Cell(case.name, NATIVE)
    raise Fault("it was accepted, but must be refused")


def _streams(case: Case, request: Request) -> Cell:
    device = request.device
    if device.hardware.simulated:
        return Cell(case.name, NOT_RUN, "a simulator has no concurrency")
    plans = [request.plan(make_problem(case, device, seed)) for seed in range(2)]
    serial = [to_numpy(planned()).tobytes() for planned in plans]

    def differing(planned: Plan, want: bytes) -> int:
        with device.current(), device.new_stream() as stream, device.library.using(stream, device):
            results = [planned() for _ in range(_STREAM_LAUNCHES if device.kind != "cpu" else 20)]
            return sum(to_numpy(result).tobytes() != want for result in results)

    with concurrent.futures.ThreadPoolExecutor(len(plans)) as pool:
        if count := sum(pool.map(differing, plans, serial)):
            raise Fault(f"{count} results on two streams differ from serial ones", plans[0].kernel)
    return _passed(case, plans[0])


def _graph(case: Case, request: Request) -> Cell:
    device = request.device
    problem, later = (make_problem(case, device, seed) for seed in range(2))
    guarded = GuardedResult(problem.spec.d, device)
    launched = problem.replace(out=guarded.array)
    guarded.poison()
    with device.current():
        device.synchronize(0)
    # Planning inside the capture is the harder way: some libraries exit if they make a handle there.
    with (
        device.new_stream() as stream,
        device.library.using(stream, device),
        device.graph_of(lambda: request.plan(launched)(), stream) as replay,
        device.current(),
    ):
        device.copy(problem._pointers[A], later._pointers[A], problem.spec.a.nbytes, stream)
        replay()
        device.synchronize(stream)
    if wrong := _wrong_values(case, problem, guarded.array, guarded.pointer):
        raise Fault(f"after a replay with new inputs, {wrong}")
    return _passed(case, request.plan(launched))


def _invariance(case: Case, request: Request) -> Cell:
    """Whether the first row has the same bits whatever follows it. Either answer passes, if the rows are right."""
    device = request.device
    whole = make_problem(case, device)
    rows = to_numpy(whole.a)
    first_rows = set()
    for problem in [*(whole.replace(a=upload(rows[:m], device.library, device)) for m in _INVARIANCE_ROWS), whole]:
        planned = request.plan(problem)
        result = planned()
        if wrong := _wrong_values(case, problem, result, problem.replace(out=result)._pointers[D]):
            raise Fault(f"at m={problem.spec.m}, {wrong}")
        first_rows.add(to_numpy(result)[0].tobytes())
    return _passed(case, planned, batch_invariant=len(first_rows) == 1)


_CHECKS: dict[str, Callable[[Case, Request], Cell]] = {
    "product": _product,
    "refusal": _refusal,
    "streams": _streams,
    "graph": _graph,
    "invariance": _invariance,
}


def run_case(case: Case, request: Request) -> Cell:
    """The cell for a case. It raises nothing, but a backend that crashes or hangs takes the process with it."""
    if request.device.hardware.simulated and (case.large or case.spec.flops > _MOST_SIMULATED_FLOPS):
        return Cell(case.name, NOT_RUN, "it is too large for a simulator")
    start = time.perf_counter()
    registry().faults.pop(request.backend, None)
    try:
        cell = _CHECKS[case.check](case, request)
    except Fault as fault:
        cell = Cell(case.name, FAILED, str(fault), [fault.kernel] if fault.kernel else [])
    except Unsupported as error:
        cell = Cell(case.name, UNSUPPORTED, error.reason)
    except OutOfMemory as error:
        cell = Cell(case.name, NOT_RUN, str(error))
    except Exception as error:
        cell = Cell(case.name, FAILED, f"{type(error).__name__}: {error}")
    if cell.status != FAILED and (raised := registry().faults.get(request.backend)):
        cell = Cell(case.name, FAILED, str(raised))
    return dataclasses.replace(cell, seconds=round(time.perf_counter() - start, 3))


def why_idle(backend: str, device: Device, cases: list[Case]) -> str | None:
    """Why a backend takes none of the cases on `device` as they are, or None if it takes some."""
    reasons = []
    with device.current():
        for case in cases:
            answer = registry().offers(case.spec, device, backend)[backend]
            if not isinstance(answer, Refusal) or backend in registry().faults:
                return None
            reasons.append(str(answer))
    return reasons[0]
