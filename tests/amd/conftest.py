"""Tests that take `card` run on the first AMD GPU. Without one they are skipped, except on the simulator."""

import functools
from collections import Counter

import amdsim
import pytest
from places import HipPlace

from unigemm.plugins import registry

# Debian's hipBLASLt has kernels for no other card that is simulated.
SIMULATED_WITH_HIPBLASLT = ("gfx90a", "gfx1201")
passed_problems = Counter()


@functools.cache
def hardware():
    return next((device.hardware for device in registry().devices() if device.kind == "hip"), None)


def pytest_configure(config):
    config.addinivalue_line("markers", "hipblaslt: needs hipBLASLt's kernels for the card")
    config.addinivalue_line("markers", "arch(*names): is about these AMD architectures only")
    config.addinivalue_line("markers", "simulator: looks inside the AMD simulator")


def applies(item):
    simulator, arch = amdsim.attached, item.get_closest_marker("arch")
    if item.get_closest_marker("simulator") and not simulator:
        return False
    if item.get_closest_marker("hipblaslt") and simulator and simulator.card.arch not in SIMULATED_WITH_HIPBLASLT:
        return False
    return not (arch and hardware() and hardware().arch not in arch.args)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture
def card():
    if not (hardware() or amdsim.attached):
        pytest.skip("there is no AMD GPU; tests/amdsim/run simulates one")
    place = HipPlace()
    yield place
    try:
        place.synchronize()
    finally:
        # The dispatcher would hide a fault by choosing another kernel.
        faults = amdsim.attached.faults if amdsim.attached else []
        seen, faults[:] = list(faults), []
        assert not seen


@pytest.fixture
def launched():
    """Gives the kernels that the simulator has been asked to run since the test began; None on a real card."""
    first = amdsim.attached and len(amdsim.attached.launches)
    return lambda: amdsim.attached and [launch.kernel for launch in amdsim.attached.launches[first:]]


@pytest.fixture
def count_problem():
    """Adds a problem that came out right to the closing summary."""
    return lambda backend: passed_problems.update([backend])


def pytest_terminal_summary(terminalreporter):
    if passed_problems:
        counts = ", ".join(f"{count} on {backend}" for backend, count in sorted(passed_problems.items()))
        where = f"SIMULATED {hardware().arch}, not a real card" if hardware().simulated else hardware().model
        terminalreporter.write_line(f"seeded problems verified on {where}: {counts}")
