"""HipArray, streams and graphs. The simulator runs work as late as it may, so a missing wait gives a wrong result."""

import concurrent.futures
import gc
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import amdsim
import numpy as np
import pytest
from oracle import assert_right, host

import unigemm
from unigemm import GemmProblem, GemmSpec
from unigemm.plugins import find_device

PRODUCTS = [
    pytest.param("hipblaslt", "m=9 n=32 k=40 a=bfloat16 bias=bfloat16", marks=pytest.mark.hipblaslt),
    pytest.param("hipblaslt", "m=9 n=20 k=64 a=float16 b=int4 b_block=[32,1]", marks=pytest.mark.hipblaslt),
    ("triton", "m=9 n=20 k=128 a=float8_e4m3fn b=int4 b_block=[64,1] d=bfloat16"),
]


class Foreign:
    """Another library's array, of which unigemm knows only that it speaks DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_the_manuals_examples_run(card):
    manual = (Path(__file__).parents[2] / "docs" / "amd.md").read_text()
    names = {}
    exec("".join(re.findall(r"```py\n(.*?)```", manual, re.DOTALL)), names)
    assert not host(names["d"]).any()


def test_torch_for_rocm_calls_a_hip_device_cuda():
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    code = (
        "import torch; torch.version.hip = '7.1'; from unigemm.arrays.torch_library import LIBRARY; "
        "print(*map(LIBRARY.device_name, (torch.device('cuda', 1), 'hip:0', 'cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["hip:1", "hip:0", "cpu"]


def test_numpy_goes_there_and_comes_back(card):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    problem = GemmProblem(a, a.T).to("hip:0")
    result = unigemm.run(problem)
    assert repr(result) == "HipArray(shape=(3, 3), dtype=float32, device='hip:0')"
    np.testing.assert_array_equal(unigemm.to_numpy(result), a @ a.T)
    np.testing.assert_array_equal(unigemm.run(problem.to("cpu")), a @ a.T)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x.mT,
        lambda x: x[1],
        lambda x: x[np.int64(1), np.uint8(2), np.int32(3)],
        lambda x: x[1, 2, 3],
        lambda x: x[..., ::-2],
        lambda x: x[:, None, 1:, :2],
        lambda x: x[:0],
        lambda x: x.reshape(6, 4),
    ],
)
def test_views_follow_numpy(card, view):
    values = np.arange(24).reshape(2, 3, 4).astype("bfloat16")
    np.testing.assert_array_equal(unigemm.to_numpy(view(card.array(values))), view(values), strict=True)


def test_assignment_broadcasts_and_converts(card):
    array = card.array(np.zeros((3, 4)), "float16")
    array[0] = card.array([1, 2, 3, 4], "float32")
    array[1:, ::2] = np.array([[5], [6]])
    array[2, 3] = 7
    assert host(array).tolist() == [[1, 2, 3, 4], [5, 0, 5, 0], [6, 0, 6, 7]]
    with pytest.raises(unigemm.InvalidProblem, match="broadcasts"):
        array[0] = np.ones(5)
    with pytest.raises(unigemm.InvalidProblem, match="overlaps"):
        array[1:] = array[:-1]


def test_what_would_read_device_memory_from_the_host_is_refused(card):
    array = card.array(np.ones((3, 4)))
    with pytest.raises(unigemm.InvalidProblem, match="use integers and slices"):
        array[[0, 1]]
    with pytest.raises(ValueError, match="copy"):
        array.T.reshape(12)
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(array)
    with pytest.raises(BufferError, match="to_numpy"):
        np.from_dlpack(array, device="cpu")


def test_operands_on_two_devices_are_refused(card):
    with pytest.raises(unigemm.InvalidProblem, match="hip:0"):
        GemmProblem(card.array(np.ones((2, 2))), np.ones((2, 2)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fnuz"])
def test_dlpack_shares_the_memory(card, dtype):
    values = np.arange(12).reshape(3, 4).astype(dtype)
    shared = Foreign(card.array(values).T[1:])
    gc.collect()
    assert shared.__dlpack_device__() == (10, 0)  # kDLROCM
    np.testing.assert_array_equal(unigemm.to_numpy(shared), values.T[1:], strict=True)


def test_dlpack_makes_the_consumer_wait(card):
    ones, stream = card.array(np.ones((4, 4)), "float32"), card.new_stream()
    result = unigemm.matmul(ones, ones, stream=stream, verify=False)
    assert (host(Foreign(result)) == 4).all()


@pytest.mark.simulator
def test_memory_is_returned(card):
    def used_bytes():
        gc.collect()
        card.synchronize()
        return amdsim.attached.memory.used_bytes

    before = used_bytes()
    view = card.array(np.ones(1000), "int8")[10:]
    assert used_bytes() == before + 1000
    del view
    assert used_bytes() == before


def test_a_call_after_running_out_of_memory_works(card):
    side = int((card.hardware.memory_bytes / 4) ** 0.5) - 8
    column = card.array(np.ones((side, 1)), "float32")
    ballast = card.library.allocate("uint8", (1 << 30,), find_device(card.device), "ballast")
    with pytest.raises(unigemm.OutOfMemory, match="the result"):
        unigemm.matmul(column, column.T)
    del ballast
    assert host(unigemm.matmul(column[:9].T, column[:9])) == 9


@pytest.mark.simulator
def test_a_handle_that_is_no_stream_is_an_error(card):
    with pytest.raises(unigemm.BackendError, match=r"not a stream|hipErrorInvalidHandle"):
        unigemm.run(card.random(GemmSpec(8, 8, 8)), stream=12345)


def test_events_time_the_work_between_them(card):
    plan = unigemm.plan(card.random(GemmSpec(8, 8, 8)))
    assert find_device(card.device).time_us(plan, 0) > 0


@pytest.mark.parametrize(("backend", "text"), PRODUCTS)
def test_side_stream(card, backend, text):
    problem, stream = card.random(GemmSpec.parse(text)), card.new_stream()
    for seed in (1, 2):  # the first launch is checked, and the second is trusted
        later = card.random(problem.spec, seed)
        with card.using(stream):
            problem.a[...] = later.a
        result = unigemm.run(problem, backend=backend, stream=stream)
        card.synchronize()
        assert_right(problem, result, lowered=True)


@pytest.mark.parametrize(("backend", "text"), PRODUCTS)
def test_graph(card, backend, text):
    problem, stream = card.random(GemmSpec.parse(text)), card.new_stream()
    plan = unigemm.plan(problem, backend=backend)
    out = plan(stream=stream)
    _, replay = card.capture(lambda: plan(out=out), stream)
    for seed in (1, 2):
        problem.a[...] = card.random(problem.spec, seed).a
        card.synchronize()
        replay()
        card.synchronize()
        assert_right(problem, out, lowered=True)


@pytest.mark.hipblaslt
def test_graphs_on_one_new_stream_after_another(card):
    """Each takes a spare handle of hipBLASLt, and gives it back when its stream ends."""
    device, ones = find_device(card.device), card.array(np.ones((4, 4)), "float16")
    total = card.array(np.zeros((4, 4)), "float16")
    plan = unigemm.plan(GemmProblem(ones, ones, c=total, out=total), backend="hipblaslt", verify=False)
    for _ in range(4):
        with device.new_stream() as stream, card.using(stream), device.graph_of(plan, stream) as replay:
            replay()
            replay()
            device.synchronize(stream)
    assert (host(total) == 32).all()


def test_a_result_made_in_a_graph_outlives_its_array(card):
    problem = card.random(GemmSpec(8, 8, 8))
    results, replay = card.capture(lambda: [unigemm.run(problem, backend="triton") for _ in range(2)])
    del results[0]
    bystander = card.array(np.full((8, 8), 7), "float32")
    for _ in range(2):
        replay()
        card.synchronize()
    assert_right(problem, results[0])
    assert (host(bystander) == 7).all()


@pytest.mark.simulator
def test_an_array_dropped_during_capture_is_freed_after_it(card):
    stream = card.new_stream()
    with card.using(stream):
        held = [card.array(np.ones(5))]
    gc.collect()
    frees = amdsim.attached.calls["hipFreeAsync"]
    card.capture(held.clear, stream)
    assert amdsim.attached.calls["hipFreeAsync"] == frees
    held.append(card.array(np.ones(5)))
    assert amdsim.attached.calls["hipFreeAsync"] == frees + 1


@pytest.mark.simulator
@pytest.mark.parametrize(("backend", "text"), PRODUCTS)
def test_a_repeated_call_neither_waits_nor_copies(card, backend, text):
    problem = card.random(GemmSpec.parse(text))
    first = host(unigemm.run(problem, backend=backend))
    before = amdsim.attached.calls.copy()
    again = unigemm.run(problem, backend=backend)
    allowed = {"hipGetDevice", "hipStreamIsCapturing", "hipMallocAsync", "hipFreeAsync", "hipModuleLaunchKernel"}
    assert set(amdsim.attached.calls - before) <= allowed
    np.testing.assert_array_equal(host(again), first)


@pytest.mark.parametrize(("backend", "text"), PRODUCTS)
def test_threads_on_their_own_streams(card, backend, text):
    problems = [card.random(GemmSpec.parse(text), seed) for seed in range(3)]

    def work(problem):
        with card.using(card.new_stream()):
            assert_right(problem, [unigemm.run(problem, backend=backend) for _ in range(2)][-1], lowered=True)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, problems))


@pytest.mark.simulator
def test_a_launch_has_its_lds_and_tritons_two_scratch_pointers(card):
    unigemm.run(card.random(GemmSpec(32, 32, 256, a="float16")), backend="triton", verify=False)
    launch = amdsim.attached.launches[-1]
    assert 0 < launch.dynamic_lds_bytes <= card.hardware.shared_bytes
    explicit = [
        argument[".value_kind"] for argument in launch.kernel.arguments if "hidden" not in argument[".value_kind"]
    ]
    assert explicit[-2:] == ["global_buffer"] * 2
    assert launch.arguments.endswith(bytes(16))
