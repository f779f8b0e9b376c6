"""Quantized operands and quantize."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_right, dequantized, host

import unigemm
from unigemm import GemmProblem, Quantized, quantize
from unigemm.dtypes import FP8

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((300, 70)).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "codes", "want"),
    [
        ("int4", range(-8, 8), range(-8, 8)),
        ("uint4", range(16), range(16)),
        ("float4_e2m1fn", range(16), [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]),
    ],
)
@pytest.mark.parametrize("a", ["float8_e4m3fn", "float16", "bfloat16", "int8"])
def test_every_code_keeps_its_value_beside_every_other(place, dtype, codes, want, a):
    pairs = np.indices((16, 16)).reshape(2, 256)
    weights = Quantized(place.array(np.array(codes)[pairs], "int64"), dtype=dtype)
    np.testing.assert_array_equal(host(weights.dequantize()), np.array(want)[pairs])
    np.testing.assert_array_equal(host(weights.values), np.array(codes)[pairs])
    for rows in (2, 64):
        product = unigemm.matmul(place.array(np.eye(rows, 2), a), weights, out_dtype="float32")
        np.testing.assert_array_equal(host(product)[:2], np.array(want)[pairs])


def test_ml_dtypes_arrays_are_codes():
    for dtype, values in (("int4", [[-8, 7]]), ("uint4", [[0, 15]]), ("float4_e2m1fn", [[-6, 0.5]])):
        weights = Quantized(np.array(values).astype(dtype))
        assert (weights.dtype, weights.dequantize().tolist()) == (dtype, values)


def test_the_last_block_may_be_partial(place):
    scale, zero = place.array([[1, 10], [100, 1000]], "float16"), place.array([[0, 1], [2, 3]], "int32")
    for dtype in ("int8", "uint4"):
        weights = Quantized(place.array(np.full((3, 3), 4), "int8"), scale, zero, block=(2, 2), dtype=dtype)
        assert host(weights.dequantize()).tolist() == [[4, 4, 30], [4, 4, 30], [200, 200, 1000]]


def test_an_evident_scale_needs_no_block():
    ones = np.ones((2, 2), np.int8)
    assert Quantized(ones, np.float32([[1], [2]])).dequantize().tolist() == [[1, 1], [2, 2]]
    assert Quantized(ones, np.float32([[1, 2]])).dequantize().tolist() == [[1, 2], [1, 2]]
    assert Quantized(ones, np.float32([3])).dequantize().tolist() == [[3, 3], [3, 3]]
    assert Quantized(ones, 0.1, 3).dequantize("float64").tolist() == [[-0.2, -0.2], [-0.2, -0.2]]


def test_8_bit_arrays_are_read_at_each_launch_and_4_bit_ones_are_copied(place):
    values, scale = place.array(np.ones((2, 2)), "int8"), place.array([[1]], "float32")
    plan = unigemm.plan(GemmProblem(Quantized(values, scale), Quantized(values, scale, dtype="int4")))
    assert host(plan())[0, 0] == 2
    values[...], scale[...] = 3, 5
    assert host(plan())[0, 0] == 30


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint4", "float4_e2m1fn"])
def test_transpose_copy_and_move_keep_the_values(place, dtype):
    weights = quantize(place.array(WEIGHTS), dtype, block=(32, 3))
    want = host(weights.dequantize())
    assert (weights.T.shape, weights.T.block) == ((70, 300), (3, 32))
    np.testing.assert_array_equal(host(weights.T.dequantize()), want.T)
    np.testing.assert_array_equal(host(weights.to("cpu").to(place.device).dequantize()), want)
    copies = [copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))] if dtype not in FP8 else []
    del weights
    for other in copies:
        np.testing.assert_array_equal(host(other.dequantize()), want)


def test_4_bit_weights_take_half_a_byte(place):
    weights = quantize(place.array(np.ones((512, 256)), "bfloat16"), "int4", block=(128, 1))
    column_peaks = 256 * (weights._stored.operand.packing == "hopper")  # a byte each, for folding
    assert weights.nbytes == 512 * 256 // 2 + 4 * 256 * 2 + column_peaks


def test_quantize_literals(place):
    x = place.array([[-7, 3.5, 2.5, 0], [0, 0, 0, 0], [1, 2, 3, 15]], "float32")
    symmetric = quantize(x, "int4", block=(1, -1))
    assert host(symmetric.values).tolist() == [[-7, 4, 2, 0], [0, 0, 0, 0], [0, 1, 1, 7]]
    assert host(symmetric.scale)[:2].tolist() == [[1], [1]]
    shifted = quantize(x, "uint4", block=(1, -1), symmetric=False)
    assert (host(shifted.values)[2].tolist(), host(shifted.zero).ravel().tolist()) == ([1, 2, 3, 15], [10, 0, 0])
    for scale in (2.0**-6, place.array([2.0**-6], "float32")):
        assert host(quantize(x, "float8_e4m3fn", scale=scale).values)[2].tolist() == [64, 128, 192, 448]
    assert host(quantize(x, "uint4", scale=2.0).dequantize())[0].tolist() == [-8, 4, 2, 0]


@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1), (128, 1), (1, 32), (128, 64), (7, 5), (-1, -1)])
@pytest.mark.parametrize(
    ("dtype", "symmetric"),
    [("float8_e4m3fn", True), ("float8_e5m2fnuz", True), ("int8", False), ("int4", True), ("uint4", False)],
)
def test_quantize_is_within_half_a_step_and_the_same_on_every_device(place, dtype, symmetric, block):
    x = np.stack([WEIGHTS, 3 * WEIGHTS + 1]).astype("bfloat16")
    x = np.ascontiguousarray(x.mT).mT if block in ((128, 1), (7, 5)) else x
    made = quantize(place.array(x), dtype, block=block, symmetric=symmetric)
    back, exact = dequantized(made), host(x)
    step = dequantized(Quantized(np.ones(x.shape, np.int8), unigemm.to_numpy(made.scale), block=block))
    if dtype in FP8:
        info = ml_dtypes.finfo(dtype)
        step = abs(exact) * float(info.eps) + step * float(info.smallest_subnormal)
    # A scale that was rounded down to 16 bits clips the top of a range by up to its own last place.
    assert (abs(back - exact) <= step * (0.5001 if symmetric or dtype == "int8" else 0.5 + 15 * 2**-8)).all()
    np.testing.assert_array_equal(back, dequantized(quantize(x, dtype, block=block, symmetric=symmetric)))


@pytest.mark.parametrize("shape", [(1, 4096), (3, 1027), (2, 14336), (32, 5000), (4099,)])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_a_few_long_rows_quantize_the_same_on_every_device(place, dtype, shape):
    x = np.random.default_rng(0).standard_normal(shape).astype("bfloat16")
    x[..., -1] = -9  # the scale comes from the end of each row, and serves its start
    if len(x) == 32:
        x[1], x[2, 7], x[3, 4500] = 0, np.nan, np.inf
    made, wanted = (quantize(source, dtype, block=(1, -1)) for source in (place.array(x), x))
    assert host(made.scale).flat[0] == np.float32(9) / np.float32(448 if dtype in FP8 else 127)
    np.testing.assert_array_equal(host(made.scale), host(wanted.scale))
    np.testing.assert_array_equal(host(made.values), host(wanted.values))


def test_quantize_fills_the_range(place):
    for dtype, top in (("float8_e4m3fn", 448), ("float8_e4m3fnuz", 240), ("int8", 127), ("int4", 7)):
        for shape in ((300, 70), (21000,), (2, 150, 70)):
            assert abs(host(quantize(place.array(WEIGHTS.reshape(shape)), dtype).values)).max() == top
    large = place.array(np.tile(WEIGHTS, (2, 300)))
    assert host(quantize(large, "int8").scale).item() == abs(WEIGHTS).max() / np.float32(127)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "int4", "float4_e2m1fn"])
def test_quantize_never_hides_nan_or_infinity(place, dtype, special):
    back = host(quantize(place.array([[1, special], [1, -1]], "float32"), dtype, block=(1, -1)).dequantize())
    assert not np.isfinite(back[0, 1])
    np.testing.assert_allclose(back[1], [1, -1], 1e-6)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_empty_arrays_quantize(place, shape):
    for block in (None, (1, -1), (4, 1)):
        for dtype in ("int8", "int4"):
            assert (
                host(quantize(place.array(np.ones(shape), "float32"), dtype, block=block).dequantize()).shape == shape
            )


def test_quantized_layer(place):
    weight, tokens = place.array(WEIGHTS.T, "bfloat16"), place.array(RNG.standard_normal((2, 5, 300)), "bfloat16")
    w = quantize(weight.T, "int4", block=(128, 1))
    x = quantize(tokens, "float8_e4m3fn", block=(1, -1))
    problem = GemmProblem(x, w, bias=place.array(np.ones(70), "bfloat16"), activation="gelu_tanh")
    assert_right(problem, unigemm.run(problem))


def test_a_quantized_vector(place):
    vector = quantize(place.array([127, -3, 5], "float32"), "int8")
    assert host(unigemm.matmul(vector, vector)).item() == 127**2 + 9 + 25
