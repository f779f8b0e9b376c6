"""Problems of every kind against the oracle, on each backend that serves the device."""

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_right, expected, host
from random_specs import random_spec

import unigemm
from unigemm import GemmProblem, GemmSpec, Quantized
from unigemm.dtypes import FP8


def on_each_backend(place, a, b, **options):
    return [host(unigemm.matmul(a, b, backend=backend, **options)) for backend in place.backends]


@pytest.mark.parametrize("seed", range(200))
def test_random_problem(place, seed):
    problem = place.random(random_spec(seed, negative_strides=place.negative_strides), seed)
    for backend in [None, place.vendor_backend]:
        result = unigemm.run(problem, backend=backend, verify=True)
        assert isinstance(result, place.array_type)
        assert_right(problem, result)


@pytest.mark.parametrize(
    "text",
    [
        "m=1100 n=1200 k=4200 a=bfloat16 bias=bfloat16",
        "m=5 n=700 k=4500 a=float16 b=uint4 b_block=[128,1] b_zero=int8 b_scale=float16",
        "m=3 n=40 k=2100 a=int8",
        "m=300 n=520 k=640 a=float8_e4m3fn b=int4 a_block=[1,-1] b_block=[128,1] d=bfloat16",
        "m=16 n=520 k=1152 a=float8_e4m3fn b=int4 a_block=[1,-1] b_block=[32,1] d=float16",
        "m=70 n=96 k=512 a=int8 b=int4 a_block=[1,-1] b_block=[64,1] d=float32",
        "m=2 n=3 k=4 batch=70000 a=float32 bias=float32",
    ],
)
def test_problem_of_many_tiles(place, text):
    problem = place.random(GemmSpec.parse(text), init="exact")
    for backend in place.backends:
        assert_right(problem, unigemm.run(problem, backend=backend))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((2, 4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 2))],
)
def test_shapes_follow_numpy(place, a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in (a_shape, b_shape))
    c = rng.integers(-4, 5, (a @ b).shape).astype(np.float32)
    out = place.array(np.zeros_like(c))
    assert unigemm.matmul(place.array(a), place.array(b), c=place.array(c), out=out) is out
    np.testing.assert_array_equal(host(out), a @ b + c, strict=False)
    assert tuple(unigemm.matmul(place.array(a), place.array(b)).shape) == c.shape


def test_empty_sum_leaves_only_c(place):
    a, b, c = (place.array(np.full(shape, 7), "float32") for shape in ((3, 0), (0, 3), (3, 3)))
    for beta in (0, 2):
        for result in on_each_backend(place, a, b, c=c, beta=beta):
            np.testing.assert_array_equal(result, np.full((3, 3), 7.0 * beta))


def test_c_is_not_read_at_beta_zero(place):
    one, nan = place.array([[1]], "float32"), place.array([[np.nan]], "float32")
    assert on_each_backend(place, one, one, c=nan, beta=0) == [[[1]]] * len(place.backends)


@pytest.mark.parametrize("text", ["a=float16", "a=float16 activation=silu", "a=float8_e4m3fn b=int4"])
def test_out_may_be_c(place, text):
    for backend in place.backends:
        made = place.random(GemmSpec.parse(f"m=40 n=48 k=64 c=float16 {text}"))
        problem = GemmProblem(made.a, made.b, c=made.c, out=made.c, beta=0.5, activation=made.activation)
        for _ in range(2):
            want = expected(problem)
            assert unigemm.run(problem, backend=backend) is made.c
            assert_right(problem, made.c, want)


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_byte_keeps_its_value(place, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)[:, None]
    for result in on_each_backend(place, place.array(values), place.array([[1]], dtype), out_dtype="float32"):
        np.testing.assert_array_equal(result, host(values))


@pytest.mark.parametrize("dtype", [*FP8, "float16", "bfloat16"])
def test_results_round_once_to_nearest_even(place, dtype):
    bits = np.arange(2 ** (8 * np.dtype(dtype).itemsize)).astype(f"u{np.dtype(dtype).itemsize}")
    grid = np.unique(np.abs(values := host(bits.view(dtype)))[np.isfinite(values)])
    low, high, index = grid[:-1], grid[1:], np.arange(len(grid) - 1)
    middle = (low + high) / 2
    given = np.concatenate([middle * (1 - 2.0**-40), middle, middle * (1 + 2.0**-40)])
    want = np.concatenate([low, np.where(index % 2, high, low), high])
    a, b = place.array(given[:, None]), place.array([[1.0, -1.0]])
    for result in on_each_backend(place, a, b, out_dtype=dtype):
        np.testing.assert_array_equal(result, want[:, None] * [1, -1])


@pytest.mark.parametrize("dtype", [*FP8, "int8", "int32"])
def test_narrow_results_saturate(place, dtype):
    info = (ml_dtypes.iinfo if dtype.startswith("int") else ml_dtypes.finfo)(dtype)
    top, nan = float(info.max), 0 if dtype.startswith("int") else np.nan
    a = place.array([[top * 1.04], [1e30], [np.inf], [-1e30], [np.nan]], "float32")
    for result in on_each_backend(place, a, place.array([[1]], "float32"), out_dtype=dtype):
        np.testing.assert_array_equal(result[:, 0], [top, top, top, float(info.min), nan])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_nan_survives_an_activation(place, dtype, activation):
    for m, n, k in ((64, 64, 64), (1, 256, 512), (16, 16, 8192), (1024, 1024, 64), (33, 17, 9)):
        a = np.ones((m, k))
        a[-1, 1] = np.nan
        a, b = place.array(a, dtype), place.array(np.ones((n, k)).T, dtype)
        options = {"activation": activation, "out_dtype": "bfloat16" if dtype in FP8 else dtype, "verify": False}
        for result in on_each_backend(place, a, b, **options):
            assert np.isnan(result).sum() == np.isnan(result[-1]).sum() == n, (m, n, k)


def test_float32_times_identity_is_exact(place):
    x = np.full((256, 256), 1 + 2.0**-12, np.float32)
    for result in on_each_backend(place, place.array(x), place.array(np.eye(256), "float32")):
        np.testing.assert_array_equal(result, x)


def test_float16_partial_sums_do_not_overflow(place):
    a = np.repeat([[35.0, -35.0]], 16384, 1).repeat(8, 0)
    for result in on_each_backend(place, place.array(a, "float16"), place.array(np.ones((32768, 8)), "float16")):
        assert not result.any()


def test_int8_sums_are_exact_and_saturate(place):
    for k, want in ((2**17 - 1, 2**31 - 2**14), (2**17 + 1, 2**31 - 1)):
        a, b = place.array(np.full((1, k), -128), "int8"), place.array(np.full((k, 1), -128), "int8")
        assert on_each_backend(place, a, b) == [[[want]]] * len(place.backends)
    a, c = place.array([[3]], "int8"), place.array([[2**31 - 11]], "int32")
    assert on_each_backend(place, a, a, c=c) == [[[2**31 - 2]]] * len(place.backends)


@pytest.mark.parametrize(
    ("a", "b", "options", "want"),
    [
        ("int8", "int8", {}, "int32"),
        ("int8", "int8", {"alpha": 2}, "float32"),
        ("float16", "bfloat16", {}, "float32"),
        ("bfloat16", "float8_e4m3fn", {}, "bfloat16"),
        ("float32", "float64", {}, "float64"),
        ("float8_e4m3fn", "float8_e5m2", {}, "float32"),
        ("float8_e4m3fn", "float8_e4m3fn", {"c": np.ones(2, np.float16)}, "float16"),
        ("float16", "float16", {"bias": np.ones(2, np.float32)}, "float16"),
        ("float16", "float16", {"out_dtype": ml_dtypes.bfloat16}, "bfloat16"),
    ],
)
def test_default_result_dtype(a, b, options, want):
    assert unigemm.matmul(np.ones((2, 2), a), np.ones((2, 2), b), **options).dtype == want


def test_result_takes_the_dtype_that_a_was_quantized_from(place):
    x = unigemm.quantize(place.array(np.ones((2, 4)), "bfloat16"), "float8_e4m3fn")
    w = Quantized(place.array(np.ones((4, 3)), "int8"), dtype="int4")
    assert unigemm.to_numpy(unigemm.matmul(x, w)).dtype == "bfloat16"
