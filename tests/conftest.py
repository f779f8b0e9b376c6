"""Tests that take the `place` fixture run wherever --place says: by default on the CPU, and on a GPU if one is here."""

import sys

import pytest
from places import PLACES, default_places

from unigemm import plugins, problem, trust

# The endings of the places on which a file's GPU tests do not run.
UNSUITED_PLACES = {"test_cublaslt.py": ("hip",)}


def pytest_addoption(parser):
    parser.addoption("--place", action="append", choices=sorted(PLACES), help="an array library and a device")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--place") or default_places()
    if "place" in metafunc.fixturenames:
        metafunc.parametrize("place", chosen, indirect=True)
    if "gpu" in metafunc.fixturenames:
        absent = [pytest.param(None, marks=pytest.mark.skip(reason="there is no GPU"))]
        unsuited = "cpu", *UNSUITED_PLACES.get(metafunc.definition.path.name, ())
        metafunc.parametrize("gpu", [name for name in chosen if not name.endswith(unsuited)] or absent, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _empty_tuning_cache(tmp_path_factory):
    """What the user has tuned must not change which kernels the tests see, nor the tests add to it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def place(request):
    yield PLACES[request.param]()
    if request.config.getoption("--place") == ["cupy-cuda"]:
        assert "torch" not in sys.modules


@pytest.fixture
def gpu(request):
    return PLACES[request.param]()


@pytest.fixture
def hopper(gpu):
    """The GPU's hardware. The test is skipped unless that is a Hopper."""
    hardware = plugins.find_device(gpu.device).hardware
    if hardware.arch != "sm_90":
        pytest.skip("the GPU is not a Hopper")
    return hardware


@pytest.fixture
def install(monkeypatch):
    """Gives the test a registry of its own, and returns a function that adds a plugin to it."""
    registry = plugins.Registry()
    registry.load_entry_points()
    registry._devices = plugins.registry().device_answers()
    monkeypatch.setattr(plugins, "_load_registry", lambda: registry)
    caches = problem.FORMS, trust.RECORDS
    for cache in caches:
        cache.clear()
    yield registry.manager.register
    for cache in caches:
        cache.clear()
