"""Products on side streams and in graphs, and at sizes beyond 32-bit indices."""

import concurrent.futures
import contextlib
import itertools

import numpy as np
import pytest
from oracle import assert_right, expected, host

import unigemm
from unigemm import GemmProblem, GemmSpec
from unigemm.plugins import find_device

PRODUCTS = [
    ("vendor", "m=64 n=256 k=512 a=bfloat16 bias=bfloat16"),
    ("vendor", "m=16 n=64 k=32768 a=float32"),
    ("vendor", "m=33 n=65 k=130 a=float16 b=int4 b_block=[32,1] activation=silu"),
    ("vendor", "m=64 n=256 k=512 a=float8_e4m3fn a_block=[1,128] b_block=[128,128] d=bfloat16"),
    ("triton", "m=33 n=65 k=130 a=float16 c=float16"),
    ("triton", "m=16 n=256 k=512 a=float8_e4m3fn a_block=[1,-1] b=int4 b_block=[128,1] d=bfloat16"),
]


@pytest.fixture
def backend(request, gpu):
    return gpu.vendor_backend if request.param == "vendor" else request.param


def activations(problem):
    return getattr(problem.a, "values", problem.a) if isinstance(problem.a, unigemm.Quantized) else problem.a


def overwrite(gpu, array, source):
    """Copies on the current stream, whatever the dtype."""
    (target, spec, device, _), origin = (gpu.library.describe(x, "x") for x in (array, source))
    with device.current():
        device.copy(target, origin.pointer, spec.nbytes, gpu.library.stream_reader(device)())


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize(("backend", "text"), PRODUCTS, indirect=["backend"])
def test_side_stream(gpu, backend, text, as_argument):
    problem, later = (gpu.random(GemmSpec.parse(text), seed) for seed in (0, 1))
    stream = gpu.new_stream()
    for _ in ("checked", "trusted"):
        with gpu.using(stream):
            gpu.delay()  # work on any other stream would read the old activations
            overwrite(gpu, activations(problem), activations(later))
            result = None if as_argument else unigemm.run(problem, backend=backend)
        result = unigemm.run(problem, backend=backend, stream=stream) if as_argument else result
        gpu.synchronize()
        assert_right(problem, result)
        later = gpu.random(GemmSpec.parse(text), 2)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("backend", "text"), PRODUCTS, indirect=["backend"])
def test_graph(gpu, backend, text, warm):
    spec = GemmSpec.parse(text + f" alpha={3 + warm}")
    problem, later = gpu.random(spec, 0), gpu.random(spec, 1)
    if warm:
        unigemm.run(problem, backend=backend)
    result, replay = gpu.capture(lambda: unigemm.run(problem, backend=backend))
    overwrite(gpu, activations(problem), activations(later))
    unigemm.problem.FORMS.clear()
    bystanders = [gpu.array(np.full(size, 7), "int8") for size in (1 << 12, 1 << 16, 1 << 20) * 4]
    for _ in range(2):
        replay()
        gpu.synchronize()
        assert_right(problem, result)
    assert all((host(array) == 7).all() for array in bystanders)


@pytest.mark.parametrize("block", [(1, -1), None])
def test_quantizing_in_a_graph(gpu, block):
    rng = np.random.default_rng(0)
    tokens, later = (gpu.array(rng.standard_normal((128, 512)) * size, "bfloat16") for size in (1, 9))
    weights = unigemm.quantize(gpu.array(rng.standard_normal((512, 64)), "bfloat16"), "int4", block=(128, 1))

    stream = gpu.new_stream()

    def layer():
        return unigemm.matmul(unigemm.quantize(tokens, "float8_e4m3fn", block=block), weights)

    result, replay = gpu.capture(layer, stream)
    with gpu.using(stream):  # whose pool would hand out the memory of the quantized tokens, were it free
        bystanders = [gpu.array(np.full(size, 7), "int8") for size in (4, 512, 128 * 512)]
    overwrite(gpu, tokens, later)
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert all((host(array) == 7).all() for array in bystanders)
    assert_right(GemmProblem(unigemm.quantize(later, "float8_e4m3fn", block=block), weights), result)


def test_what_must_wait_is_refused_in_a_graph(gpu):
    codes = gpu.array(np.ones((8, 8)), "int8")

    def work():
        with pytest.raises(unigemm.Unsupported, match="during graph capture"):
            unigemm.Quantized(codes, dtype="int4")
        return unigemm.matmul(codes, codes, verify=True)

    result, replay = gpu.capture(work)
    replay()
    gpu.synchronize()
    assert (host(result) == 8).all()


@pytest.mark.parametrize(("backend", "text"), PRODUCTS, indirect=["backend"])
def test_a_repeated_call_neither_waits_nor_copies(gpu, backend, text, monkeypatch):
    problem = gpu.random(GemmSpec.parse(text))
    first = host(unigemm.run(problem, backend=backend))
    with monkeypatch.context() as patch:
        for method in ("synchronize", "download", "upload"):
            patch.setattr(find_device(gpu.device), method, None, raising=False)
        again = unigemm.run(problem, backend=backend)
    np.testing.assert_array_equal(host(again), first)


@pytest.mark.parametrize("backend", ["vendor", "triton"], indirect=True)
def test_offsets_beyond_32_bits(gpu, backend):
    small = gpu.random(GemmSpec(3, 16, 64, a="int8", bias="float32"))
    layout = GemmSpec(3, 16, 64, a=f"int8:{2**30 + 17},1").a
    a, _ = gpu.library.empty(layout, find_device(gpu.device), "a")
    a[...] = small.a
    problem = GemmProblem(a, small.b, bias=small.bias)
    assert_right(problem, unigemm.run(problem, backend=backend), expected(small))


@pytest.mark.parametrize("text", [text for backend, text in PRODUCTS if backend == "triton"])
def test_a_plan_with_out_follows_streams_threads_graphs_and_other_calls(gpu, text):
    spec = GemmSpec.parse(text)
    problem, other = gpu.random(spec), gpu.random(spec, 1)
    problem = problem.replace(out=unigemm.run(problem, backend="triton"))
    planned, seeds = unigemm.plan(problem, backend="triton"), itertools.count(2)

    def on_new_data(launch):
        later = gpu.random(spec, next(seeds))
        gpu.delay()
        overwrite(gpu, activations(problem), activations(later))
        launch()
        gpu.synchronize()
        assert_right(problem, problem.out)

    def in_a_new_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(planned).result() is problem.out

    on_new_data(planned)
    assert_right(other, unigemm.run(other, backend="triton"))  # the same kernel, on other arrays
    with gpu.using(gpu.new_stream()):
        on_new_data(planned)
    on_new_data(planned)
    on_new_data(in_a_new_thread)
    on_new_data(gpu.capture(planned)[1])


def test_a_plan_runs_while_another_cuda_context_is_current(gpu):
    if not gpu.device.startswith("cuda"):
        pytest.skip("contexts are CUDA's")
    from cuda.bindings import driver

    a, out = gpu.array(np.ones((16, 16)), "float16"), gpu.array(np.zeros((16, 16)), "float16")
    planned = unigemm.plan(GemmProblem(a, a, out=out), backend="triton", verify=False)
    version_13 = [None] * (driver.CUDA_VERSION >= 13000)
    for stream in contextlib.nullcontext(), gpu.using(gpu.new_stream()):
        with stream:
            planned(), planned()
            out[...] = 0
            gpu.synchronize()
            _, context = driver.cuCtxCreate(*version_13, 0, 0)
            planned()
            assert int(driver.cuCtxGetCurrent()[1]) == int(context)
            driver.cuCtxDestroy(context)
            gpu.synchronize()
            assert (host(out) == 16).all()
