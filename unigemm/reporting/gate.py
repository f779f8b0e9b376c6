"""Finds what has become worse between two runs on one model of device."""

from typing import NamedTuple

from unigemm.benching.results import FAILED, PASSED, SUSPECT, Measurement
from unigemm.errors import InvalidProblem
from unigemm.reporting.comparison import CHOICE, RIGHT, series_of
from unigemm.reporting.runs import Run
from unigemm.spec import GemmSpec

TOLERANCE_PERCENT = 5.0
_SPREADS = 2  # the noise, in sums of the two runs' interquartile ranges


class Regression(NamedTuple):
    """One problem that is worse on one backend."""

    spec: GemmSpec
    backend: str
    kind: str  # "failed", "suspect", "unsupported", "missing" or "slower"
    detail: str


class Verdict(NamedTuple):
    regressions: list[Regression]
    compared: int  # results that both runs have
    timed: int  # of those, the ones with a time in both


def _worse(old: Measurement | None, new: Measurement | None, tolerance: float) -> tuple[str, str] | None:
    ran = old is not None and old.status in RIGHT
    if new is None:
        # Or a run that stopped early, or that lost a whole backend, would pass.
        return ("missing", "the baseline ran it, and the new run has no result") if ran else None
    if new.status == FAILED:
        return None if old and old.status == FAILED else (FAILED, new.reason)
    if old is None or not ran:
        return None
    if new.status not in RIGHT or (old.status, new.status) == (PASSED, SUSPECT):
        return new.status, new.reason
    if not (old.device_us and new.device_us):
        return None
    noise_us = max(tolerance * old.device_us, _SPREADS * ((old.spread_us or 0) + (new.spread_us or 0)))
    if new.device_us <= old.device_us + noise_us:
        return None
    change = f"{old.device_us:,.1f} us became {new.device_us:,.1f} us, {new.device_us / old.device_us - 1:+.0%}"
    kernels = f"; its kernel was {old.kernel} and is {new.kernel}" * (old.kernel != new.kernel)
    return "slower", f"{change}, where {noise_us / old.device_us:.0%} is noise{kernels}"


def gate(baseline: Run, candidate: Run, tolerance_percent: float = TOLERANCE_PERCENT) -> Verdict:
    """Every new failure, and every slowdown beyond both the tolerance and the two runs' own spread."""
    devices = [(run.results.machine.model, run.results.machine.simulated) for run in (baseline, candidate)]
    if devices[0] != devices[1]:
        sides = f"the baseline is from {baseline.name} and the new run from {candidate.name}"
        raise InvalidProblem(f"{sides}; leave out --baseline to compare different devices")
    before, after = ({series.backend: series.cells for series in series_of(run)} for run in (baseline, candidate))
    regressions, compared, timed = [], 0, 0
    for backend in before | after:
        olds, news = before.get(backend, {}), after.get(backend, {})
        for spec in {**olds, **news}:
            old, new = olds.get(spec), news.get(spec)
            if backend == CHOICE and not (old and new and old.backend != new.backend):
                continue  # the backend's own result says it
            if old and new:
                compared, timed = compared + 1, timed + bool(old.device_us and new.device_us)
            if worse := _worse(old, new, tolerance_percent / 100):
                regressions.append(Regression(spec, backend, *worse))
    if not (compared or regressions):
        raise InvalidProblem("the two runs share no result, so nothing was compared; bench the same workload twice")
    return Verdict(regressions, compared, timed)
