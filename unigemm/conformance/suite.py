"""The cases as a pytest suite. In a test file:

test_conformance = conformance_test("mine", device="cpu")
"""

from collections.abc import Callable, Sequence

import pytest

from unigemm.conformance.catalogue import Case, all_cases, select
from unigemm.conformance.checks import Request, run_case, why_idle
from unigemm.conformance.results import FAILED, NOT_RUN, UNSUPPORTED, Cell, Column
from unigemm.plugins import find_device, registry


def check_case(case: Case, backend: str, device: str = "cpu", *, all_algos: bool = False) -> Cell:
    """Runs a case in this process. It fails the current test, or skips it, unless the case passes."""
    cell = run_case(case, Request(backend, find_device(device), all_algos=all_algos))
    if cell.status == FAILED:
        pytest.fail(f"{case.spec}\n{cell.reason}\n{Column(backend, device).command(cell)}", pytrace=False)
    if cell.status in (UNSUPPORTED, NOT_RUN):
        pytest.skip(f"{cell.status}: {cell.reason}")
    return cell


def each_case(patterns: Sequence[str] = (), *, large: bool = False) -> pytest.MarkDecorator:
    """Gives a test the parameter `case`, for the cases that `--case` would choose by these patterns."""
    cases = [case for case in select([patterns] if isinstance(patterns, str) else patterns) if large or not case.large]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def conformance_test(
    backend: str, device: str = "cpu", *, cases: Sequence[str] = (), large: bool = False, all_algos: bool = False
) -> Callable[[Case], None]:
    """A test of one backend on every case. A backend that takes none at all fails, where it would only be skipped."""

    def test(case: Case) -> None:
        registry().check_backend(backend)
        if reason := why_idle(backend, find_device(device), list(all_cases().values())):
            pytest.fail(f"{backend} takes no case on {device}: {reason}", pytrace=False)
        check_case(case, backend, device, all_algos=all_algos)

    return each_case(cases, large=large)(test)
