"""What cuBLASLt runs as it is given, and what needs only its scales laid out."""

import itertools

import numpy as np
import pytest
from oracle import assert_right, host

import unigemm
from unigemm import GemmSpec

FP8 = "a=float8_e4m3fn"


def run_with_steps(gpu, text, steps):
    problem = gpu.random(GemmSpec.parse(f"m=192 n=256 k=512 {text}"))
    plan = unigemm.plan(problem, backend="cublaslt", verify=True)
    assert_right(problem, plan())
    assert [step.split(" as ")[0] for step in plan.steps] == steps


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8"])
def test_every_transpose_and_leading_dimension(gpu, dtype):
    result = "int32" if dtype == "int8" else dtype
    for a, b, d in itertools.product(("528,1", "1,208"), ("272,1", "1,544"), ("288,1", "1,224")):
        problem = gpu.random(GemmSpec(192, 256, 512, a=f"{dtype}:{a}", b=f"{dtype}:{b}", d=f"{result}:{d}"))
        plan = unigemm.plan(problem, backend="cublaslt")
        assert_right(problem, plan())
        assert plan.steps == ()


@pytest.mark.parametrize(
    "text",
    [
        "batch=3 a=float16:99328,512,1 b=float16:0,1,512",
        "batch=3 a=bfloat16:0,512,1 b=bfloat16 bias=bfloat16",
        "a=float64 c=float64 alpha=2 beta=3 bias=float64",
        "a=float32 c=float32 alpha=2 beta=3 bias=float32 activation=gelu_tanh",
        "a=float32 precision=fast",
        "a=float16 c=float16 alpha=0.5 beta=-1 bias=float16 activation=gelu_tanh",
        "a=bfloat16 bias=bfloat16 activation=relu",
        "a=bfloat16 d=float32 c=float32 out_scale=0.5",
        f"{FP8} d=bfloat16",
        f"{FP8} b=float8_e5m2 d=float32",
        f"{FP8} a_scale=float32 b_scale=float32 d=float16 bias=float16 activation=gelu_tanh",
        f"{FP8} a_scale=float32 b_scale=float32 d=bfloat16 precision=fast",
        f"{FP8} a_scale=float32 b_scale=float32 out_scale=float32 d=float8_e4m3fn",
        f"{FP8} batch=3 a_scale=float32:0,0,0 out_scale=float32 d=float8_e4m3fn c=bfloat16 precision=fast",
        f"{FP8} a_block=[1,-1] b_block=[-1,1] d=bfloat16 bias=bfloat16",
        f"{FP8} a_block=[1,-1] b_block=[-1,1] d=bfloat16 precision=fast",
        f"{FP8} m=1024 n=2048 batch=2 a_block=[1,-1] b_block=[-1,1] d=bfloat16",
        f"{FP8} a_block=[1,128] a_scale=float32:1,192 b_block=[128,128] b_scale=float32:1,4 d=bfloat16",
        f"{FP8} a_block=[1,128] a_scale=float32:1,192 b_block=[128,1] d=float32",
        f"{FP8} batch=3 a_block=[1,128] a_scale=float32:768,1,192 b_block=[128,128] b_scale=float32:8,1,4 d=bfloat16",
    ],
)
def test_runs_natively(gpu, text):
    run_with_steps(gpu, text, [])


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (f"{FP8} a_block=[1,128] b_block=[128,128] d=bfloat16", ["lay out a_scale", "lay out b_scale"]),
        (f"{FP8} m=2048 n=2048 a_block=[1,-1] b_scale=float32 d=bfloat16", ["lay out b_scale"]),
        (f"{FP8} b=float8_e4m3fn:256,1 d=bfloat16", ["copy b to aligned columns"]),
    ],
)
def test_needs_one_small_rewrite(gpu, text, steps):
    run_with_steps(gpu, text, steps)


def test_large_aligned_products_go_to_cublaslt_and_unaligned_ones_are_padded(gpu):
    aligned = unigemm.explain(GemmSpec(4096, 4096, 4096, a="bfloat16"), device=gpu.device).chosen
    assert (aligned.backend, aligned.steps) == ("cublaslt", ())
    padded = unigemm.explain(GemmSpec(4096, 4096, 4095, a="bfloat16"), device=gpu.device).chosen
    assert (padded.backend, len(padded.steps)) == ("cublaslt", 2)


def test_every_listed_algorithm_can_be_pinned(gpu):
    problem = gpu.random(GemmSpec(16, 512, 8192, a="bfloat16"))
    (answer,) = [answer for answer in unigemm.explain(problem).answers if answer.backend == "cublaslt"]
    assert len(answer.offered) > 1
    for kernel in answer.offered:
        plan = unigemm.plan(problem, algo=kernel, verify=True)
        assert plan.kernel == kernel
        np.testing.assert_array_equal(host(plan()), host(plan()))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_every_fused_relu_keeps_nan(gpu, dtype):
    result, tried = "bfloat16" if dtype.startswith("float8") else dtype, 0
    for m, n, k in ((1, 256, 512), (16, 16, 8192), (64, 64, 64), (33, 17, 9), (34, 66, 130), (1024, 1024, 256)):
        a = np.ones((m, k))
        a[-1, 1] = np.nan
        for b, bias in itertools.product((np.ones((n, k)).T, np.ones((k, n))), (None, gpu.array(np.ones(n), result))):
            options = {"bias": bias, "activation": "relu", "out_dtype": result}
            problem = unigemm.GemmProblem(gpu.array(a, dtype), gpu.array(b, dtype), **options)
            (answer,) = [answer for answer in unigemm.explain(problem).answers if answer.backend == "cublaslt"]
            for kernel in answer.offered:
                assert np.isnan(host(unigemm.run(problem, algo=kernel, verify=False))[-1]).all(), (problem, kernel)
                tried += 1
    assert tried


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_no_split_of_k_loses_a_term(gpu, dtype):
    """Only the last 16 terms are not 0, and every candidate must find them at every k."""
    longest = 1 << 16
    a = np.zeros((8, longest))
    a[:, -16:] = 1
    a, b = gpu.array(a, dtype), gpu.array(np.ones((16, longest)), dtype)
    for k in [49936, 53776, 58896, *range(1040, longest, 16 * 20)]:
        problem = unigemm.GemmProblem(a[:, -k:], b[:, -k:].T, out_dtype="float32" if dtype == "float32" else "bfloat16")
        (answer,) = [answer for answer in unigemm.explain(problem).answers if answer.backend == "cublaslt"]
        for kernel in answer.offered[:3]:
            assert (host(unigemm.run(problem, algo=kernel, verify=False)) == 16).all(), (k, kernel)


@pytest.mark.parametrize(
    "algo", ["id=10 tile=16x16 splitk=256 reduction=inplace", {"id": 10, "tile": 5, "reduction": 1, "splitk": 256}]
)
def test_a_preset_runs(gpu, algo):
    problem = gpu.random(GemmSpec(4, 4, 4096, a="float64"))
    plan = unigemm.plan(problem, algo=algo, verify=True)
    assert (plan.backend, plan.steps, "splitk=256" in plan.kernel) == ("cublaslt", (), True)
    assert_right(problem, plan())


@pytest.mark.parametrize(
    ("text", "algo", "message"),
    [
        ("m=64 n=64 k=4096 a=float64", "id=9999", "it rejects id=9999"),
        ("m=64 n=64 k=4096 a=float64", "id=10 tile=3x3", "tile=3x3 is out of range"),
        ("m=64 n=64 k=4096 a=float64", "id=10 splitk=2 splitk=4", "at most one each"),
        ("m=64 n=64 k=4096 a=float64", "id=10 tile=16x16 colour=red", "named by id=N"),
        ("m=1024 n=1024 k=4096", "id=20 tile=64x64 stages=28 splitk=16 reduction=compute", "bytes of workspace"),
        ("m=64 n=64 k=1027 a=float64", "id=10 tile=16x16 splitk=4 reduction=compute", "may lose the last terms"),
    ],
)
def test_an_invalid_pin_is_an_error(gpu, text, algo, message):
    with pytest.raises(unigemm.Unsupported, match=message):
        unigemm.run(gpu.random(GemmSpec.parse(text)), algo=algo)


def test_thorough_tuning_goes_beyond_the_heuristic(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("UNIGEMM_CACHE_DIR", str(tmp_path))
    problem = gpu.random(GemmSpec(128, 1024, 4096, a="bfloat16"))
    tuning = unigemm.tune(problem, backend="cublaslt", thorough=True, seconds=3)
    assert len([candidate for candidate in tuning.candidates if candidate.time_us]) > 16
    assert [str(candidate) for candidate in tuning.candidates if candidate.rejected] == []
    plan = unigemm.plan(problem)
    assert (plan.kernel, plan.tuned) == (tuning.best.kernel, True)
    assert_right(problem, plan())
