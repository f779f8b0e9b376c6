"""Each way in which hip-python or hipBLASLt misleads a caller, and that the backend is not misled."""

import ctypes
import functools

import numpy as np
import pytest
from oracle import assert_right, expected, host

import unigemm
from unigemm import GemmProblem, GemmSpec
from unigemm.plugins import find_device

WITH_KERNELS = pytest.mark.hipblaslt


@pytest.fixture
def binding(card):
    from rocm.bindings import hipblaslt

    return hipblaslt


@pytest.fixture
def spy(binding, monkeypatch):
    """Gives the list of the arguments with which a function of the binding is then called."""

    def spy(name):
        calls, real = [], getattr(binding, name)
        monkeypatch.setattr(binding, name, functools.wraps(real)(lambda *given: calls.append(given) or real(*given)))
        return calls

    return spy


@pytest.fixture
def no_handles_yet(card, monkeypatch, install):
    from unigemm_hipblaslt import handles

    monkeypatch.setattr(handles, "_handles_of", functools.cache(handles.Handles))


def answer(problem_or_spec):
    return next(answer for answer in unigemm.explain(problem_or_spec).answers if answer.backend == "hipblaslt")


def run_unchecked(card, text):
    """Without the first-use check, which would hide a wrong call behind another kernel."""
    problem = card.random(GemmSpec.parse(text))
    plan = unigemm.plan(problem, backend="hipblaslt", verify=False)
    assert_right(problem, plan(), lowered=bool(plan.steps))
    return plan


def test_an_algorithm_is_24_bytes(binding):
    from unigemm_hipblaslt.matmul import Algorithm

    assert Algorithm.workspace_bytes.offset == binding.hipblasLtMatmulAlgo_t().c_sizeof() == 24
    assert ctypes.sizeof(Algorithm) == binding.hipblasLtMatmulHeuristicResult_t().c_sizeof()


def test_a_status_becomes_an_error(card):
    with pytest.raises(unigemm.BackendError, match="hipSetDevice failed with hipErrorInvalidDevice"):
        card.call(card.hip.hipSetDevice, 99)


@pytest.mark.parametrize("a", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
@pytest.mark.parametrize("b", [None, "int4"])
def test_the_library_sees_only_the_cards_own_fp8_and_never_int4(card, spy, a, b):
    layouts = spy("hipblasLtMatrixLayoutCreate")
    answer(GemmSpec(32, 48, 64, a=a, b=b, d="float16"))
    narrow = {dtype.name for dtype, *_ in layouts} - {"HIP_R_16F", "HIP_R_16BF", "HIP_R_32F"}
    suffix = "_FNUZ" if card.hardware.arch == "gfx942" else ""
    assert layouts
    assert narrow <= {f"HIP_R_8F_{name}{suffix}" for name in ("E4M3", "E5M2") if card.hardware.fp8}
    if a in card.hardware.fp8 or (card.hardware.fp8 and a == "float8_e4m3fn"):
        assert narrow


@WITH_KERNELS
def test_row_major_arrays_do_not_rely_on_order_row(card, spy):
    attributes = spy("hipblasLtMatrixLayoutSetAttribute")
    assert run_unchecked(card, "m=7 n=19 k=33 batch=2 a=float32 b=float32:627,19,1").steps == ()
    assert attributes
    assert not [attribute for _, attribute, *_ in attributes if attribute.name.endswith("ORDER")]


@WITH_KERNELS
def test_a_count_of_zero_is_a_refusal(card):
    spec = GemmSpec(16, 16, 16, a="float64", activation="silu")
    assert "no kernel" in answer(spec).refusal
    assert answer(spec).steps == ("finish d from float64 sums",)


def test_the_count_after_an_error_is_ignored(card, binding, monkeypatch):
    from rocm.bindings.hipblas import hipblasStatus_t

    failure = hipblasStatus_t.HIPBLAS_STATUS_INTERNAL_ERROR, 32767
    monkeypatch.setattr(binding, "hipblasLtMatmulAlgoGetHeuristic", lambda *given: failure)
    assert answer(GemmSpec(16, 16, 16, a="float16")).kernel is None


@WITH_KERNELS
def test_d_stands_in_for_an_absent_c_and_is_not_read(card, spy):
    calls = spy("hipblasLtMatmul")
    ones, out = card.array(np.ones((8, 8)), "float16"), card.array(np.full((8, 8), np.nan), "float16")
    assert (host(unigemm.matmul(ones, ones, out=out, backend="hipblaslt", verify=False)) == 8).all()
    assert calls[0][8] == calls[0][10] != 0


@WITH_KERNELS
def test_c_of_another_dtype_is_converted(card):
    assert run_unchecked(card, "m=9 n=16 k=32 a=float16 c=float16 d=float32").steps


@WITH_KERNELS
def test_an_empty_sum_leaves_c(card):
    a, b, c = (card.array(np.full(shape, 7), "float32") for shape in ((3, 0), (0, 3), (3, 3)))
    assert (host(unigemm.matmul(a, b, c=c, beta=2, backend="hipblaslt", verify=False)) == 14).all()


@WITH_KERNELS
@pytest.mark.parametrize("bias", ["float16", "float32", "bfloat16", "float64", "int8"])
def test_a_float16_result_takes_only_float16_or_float32_bias(card, bias):
    """The heuristic accepts them all, and the kernel misreads the others."""
    plan = run_unchecked(card, f"m=9 n=16 k=32 a=float16 bias={bias} d=float16")
    assert (plan.steps == ()) == (bias in ("float16", "float32"))


@WITH_KERNELS
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_nan_survives_an_activation(card, activation):
    """The library's ReLU would turn it into 0."""
    a, b = card.array([[np.nan], [1]], "float16"), card.array([[1, -1]], "float16")
    result = unigemm.matmul(a, b, activation=activation, backend="hipblaslt", verify=False)
    assert np.isnan(host(result)).tolist() == [[True, True], [False, False]]


@WITH_KERNELS
@pytest.mark.arch("gfx1201")
@pytest.mark.parametrize("text", ["d=float16", "d=bfloat16 b=float8_e5m2", "d=bfloat16 b=float8_e4m3fn:32,1"])
def test_row_and_column_scales_beyond_the_librarys_one_form(card, text):
    assert run_unchecked(card, f"m=16 n=32 k=64 a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] {text}").steps


@WITH_KERNELS
def test_128_wide_block_scales_are_multiplied_in(card):
    a = (*card.hardware.fp8, "float8_e4m3fn")[0]
    plan = run_unchecked(card, f"m=8 n=16 k=256 a={a} a_block=[1,128] b_block=[128,128] d=bfloat16")
    assert "dequantize b to float32" in plan.steps


@WITH_KERNELS
def test_each_stream_has_its_own_handle(card, spy):
    calls, streams = spy("hipblasLtMatmul"), [0, card.new_stream(), card.new_stream()]
    plan = unigemm.plan(card.random(GemmSpec(8, 8, 8, a="float16")), backend="hipblaslt", verify=False)
    for stream in streams * 2:
        plan(stream=stream)
    card.synchronize()
    pairs = {(int(given[0]), given[-1]) for given in calls}
    assert sorted(stream for _, stream in pairs) == sorted(streams)
    assert len({handle for handle, _ in pairs}) == len(streams)


@WITH_KERNELS
def test_no_handle_is_made_during_capture(card, spy, no_handles_yet):
    problem = card.random(GemmSpec(8, 8, 8, a="float16"))
    out = card.array(np.zeros((8, 8)), "float16")
    plan = unigemm.plan(problem, backend="hipblaslt")
    created = spy("hipblasLtCreate")
    _, replay = card.capture(lambda: plan(out=out))
    with pytest.raises(unigemm.Unsupported, match="run the product once on that stream"):
        card.capture(lambda: plan(out=out))
    assert not created
    replay()
    card.synchronize()
    assert_right(problem, out)


@pytest.mark.simulator
def test_a_first_use_during_capture_does_not_end_the_process(card, no_handles_yet):
    problem = card.random(GemmSpec(8, 8, 8, a="float16"))
    with pytest.warns(unigemm.KernelWarning, match="before any graph capture"):
        plan, _ = card.capture(lambda: unigemm.plan(problem))
    assert plan.backend == "triton"


@WITH_KERNELS
@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (f"m=40 n=24 k=32 a=float16 bias=float16 d=float16:{1 << 25},1", 2),
        (f"m=40 n=24 k=32 a=float16:1,40 c=float16:{1 << 25},1", 2),
        (f"m=5 n=24 k=32 batch=3 a=float32 d=float32:{(1 << 28) + 8},24,1", 2),
        pytest.param(
            f"m=40 n=32 k=32 a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] d=bfloat16:{1 << 25},1",
            2,
            marks=pytest.mark.arch("gfx950", "gfx1201"),
        ),
    ],
)
def test_no_call_reaches_past_2_gib_of_its_result(card, spy, text, pieces):
    spec, device = GemmSpec.parse(text), find_device(card.device)
    compact = {role: getattr(spec, role).dtype for role in ("c", "d") if getattr(spec, role)}
    small = card.random(GemmSpec.from_dict(spec.to_dict() | compact))
    c = spec.c and card.library.empty(spec.c, device, "c")[0]
    if c is not None:
        unigemm.matmul(card.array(np.eye(spec.m), "float16"), small.c, out=c)
    out = card.library.empty(spec.d, device, "out")[0]
    calls = spy("hipblasLtMatmul")
    problem = GemmProblem(small.a, small.b, c=c, bias=small.bias, out=out)
    plan = unigemm.plan(problem, backend="hipblaslt", verify=False)
    assert_right(problem, plan(), expected(small))
    assert (len(calls), plan.steps) == (pieces, ())
