"""The formats of quantized models, against each one's index formula."""

import pickle

import numpy as np
import pytest
from maker_vectors import E2M1
from oracle import host

import unigemm
from unigemm import InvalidProblem, Quantized

K, N, GROUP = 128, 16, 32
AWQ = (0, 4, 1, 5, 2, 6, 3, 7)
INTEGER_FORMATS = ["gptq", "gptq_v2", "awq", "compressed_tensors", "quark"]
k, n = np.indices((K, N))


def nib(words, index):
    return words.astype(np.int64) >> 4 * index & 15


def signed(nibbles):
    return (nibbles ^ 8) - 8


def case(name):
    """Random arguments for from_packed, and the [k, n] weights that the format's formula gives for them."""
    rng = np.random.default_rng(0)
    format, _, variant = name.partition(" ")

    def words(*shape, dtype="int32"):
        return rng.integers(0, 2**32, shape).astype(dtype)

    groups, g, place = K // GROUP, k // GROUP, np.take(AWQ, n % 8)
    scale = rng.integers(1, 9, (groups, N)).astype("float16") / 4
    if format.startswith("gptq"):
        stored = words(K // 8, N), scale, words(groups, N // 8) & 0x6DDDDDDD
        extra = {"g_idx": rng.permutation(g[:, 0]).astype("int32")} if variant == "act-order" else {}
        g = extra["g_idx"][k] if extra else g
        zero = nib(stored[2][g, n // 8], n % 8) + (format == "gptq")
        weights = (nib(stored[0][k // 8, n], k % 8) - zero) * scale[g, n]
    elif name in ("awq", "quark groups"):
        stored, extra = (words(K, N // 8), scale, words(groups, N // 8)), {}
        code, zero = nib(stored[0][k, n // 8], place), nib(stored[2][g, n // 8], place)
        weights = (code - zero if format == "awq" else signed(code) - signed(zero)) * scale[g, n]
    elif format == "quark":
        stored, extra = (words(N, K // 8), scale[0]), {"global_scale": 0.5}
        weights = signed(nib(stored[0][n, k // 8], np.take(AWQ, k % 8))) * scale[0, n] * 0.5
    elif format == "compressed_tensors":
        stored, extra = (words(N, K // 8), scale.T, *[words(N // 8, groups)] * (variant == "asymmetric")), {}
        zero = nib(stored[2][n // 8, g], n % 8) if variant else 8
        weights = (nib(stored[0][n, k // 8], k % 8) - zero) * scale[g, n]
    elif format == "mxfp4":
        stored, extra = (words(N, K // 2, dtype="uint8"), rng.integers(125, 130, (N, K // 32)).astype("uint8")), {}
        weights = E2M1[nib(stored[0][n, k // 2], k % 2)] * 2.0 ** (stored[1][n, k // 32] - 127.0)
    else:
        scale = rng.integers(1, 9, (N, K // 16)).astype("float8_e4m3fn")
        stored, extra = (words(N, K // 2, dtype="uint8"), scale), {"global_scale": 0.25}
        weights = E2M1[nib(stored[0][n, k // 2], k % 2)] * scale[n, k // 16].astype(float) * 0.25
    return dict(zip(("words", "scale", "zero"), stored, strict=False), format=format, **extra), weights


def on(place, arguments):
    return {name: place.array(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


CASES = [*INTEGER_FORMATS, "compressed_tensors asymmetric", "quark groups", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("name", CASES)
def test_weights_follow_the_formula_and_are_written_back(place, name):
    arguments, wanted = case(name)
    weights = Quantized.from_packed(**on(place, arguments))
    assert weights.device == place.device
    np.testing.assert_array_equal(host(weights.dequantize()), wanted)
    written = weights.to_packed(arguments.pop("format"))
    for key, array in arguments.items():
        found = unigemm.to_numpy(written[key]) if isinstance(array, np.ndarray) else written[key]
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("name", ["gptq", "gptq act-order", "nvfp4"])
def test_product_reads_a_at_each_launch(place, name):
    arguments, wanted = case(name)
    a = place.array(np.zeros((3, K)), "float16")
    plan = unigemm.plan(unigemm.GemmProblem(a, Quantized.from_packed(**on(place, arguments)), out_dtype="float32"))
    for seed in (1, 2):
        values = np.random.default_rng(seed).integers(-2, 3, (3, K))
        a[...] = place.array(values, "float16")
        np.testing.assert_array_equal(host(plan()), values @ wanted)


def test_act_order_survives_copies():
    arguments, wanted = case("gptq act-order")
    weights = Quantized.from_packed(**arguments)
    for copy in (weights.T.T, pickle.loads(pickle.dumps(weights)), Quantized.from_packed(**weights.to_packed("awq"))):
        np.testing.assert_array_equal(copy.dequantize(), wanted)


def test_sorted_g_idx_gives_the_group_size():
    words, zero = np.zeros((24, 8), "int32"), np.zeros((2, 1), "int32")
    weights = Quantized.from_packed(words, np.ones((2, 8)), zero, format="gptq_v2", g_idx=np.arange(192) // 128)
    assert weights.block == (128, 1)
    with pytest.raises(InvalidProblem, match="2 groups for k=192, which does not say how long"):
        Quantized.from_packed(words, np.ones((2, 8)), zero, format="gptq_v2")


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.filterwarnings("ignore:zero holds a nibble of 15")
@pytest.mark.parametrize(
    ("dtype", "block", "symmetric"),
    [("int4", (32, 1), True), ("uint4", (-1, 1), False), ("int4", (12, 2), False), ("uint4", None, True)],
)
@pytest.mark.parametrize("shape", [(67, 5), (3, 9), (0, 8), (8, 0)])
def test_any_integer_weights_can_be_written(format, dtype, block, symmetric, shape):
    weights = unigemm.quantize(np.random.default_rng(0).normal(size=shape), dtype, block=block, symmetric=symmetric)
    np.testing.assert_array_equal(Quantized.from_packed(**weights.to_packed(format)).dequantize(), weights.dequantize())


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_ragged_floats_can_be_written(format):
    codes, scale = np.arange(67 * 3).reshape(67, 3) % 16, np.array([[1, 2, 4], [0.5, 8, 1.0]])
    weights = Quantized(codes, scale, block=(64, 1), dtype="float4_e2m1fn")
    np.testing.assert_array_equal(Quantized.from_packed(**weights.to_packed(format)).dequantize(), weights.dequantize())


def test_extreme_mxfp4_scales():
    weights = Quantized.from_packed(np.full((3, 16), 0x22, "uint8"), np.uint8([[0], [254], [255]]), format="mxfp4")
    np.testing.assert_array_equal(weights.dequantize()[0], [2.0**-127, 2.0**127, np.nan])
    assert weights.to_packed("mxfp4")["scale"].tolist() == [[0], [254], [255]]


def test_unsigned_and_strided_words():
    arguments, wanted = case("awq")
    arguments |= {
        "words": np.asfortranarray(arguments["words"].view("uint32")),
        "zero": arguments["zero"].view("uint32"),
    }
    np.testing.assert_array_equal(Quantized.from_packed(**arguments).dequantize(), wanted)


def test_padded_scales_are_trimmed_with_the_words():
    arguments, wanted = case("awq")
    weights = Quantized.from_packed(**arguments, block=(GROUP, 1), shape=(40, 11))
    np.testing.assert_array_equal(weights.dequantize(), wanted[:40, :11])


def gptq(format, zero):
    words, zeros = np.full((1, 8), 0x88888888, "uint32"), np.full((1, 1), zero, "uint32")
    return Quantized.from_packed(words, np.ones((1, 8)), zeros, format=format)


def test_symmetric_weights_keep_no_zero_points():
    weights = gptq("gptq", 0x77777777)
    assert (weights.dtype, weights.zero, weights.dequantize().any()) == ("int4", None, False)


def test_a_zero_point_of_0_borrows_in_the_first_gptq_format():
    with pytest.warns(UserWarning, match="nibble of 15") as caught:
        assert gptq("gptq", 0x7777776F).zero.tolist() == [[0, 8, 8, 8, 8, 8, 8, 8]]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("format", "zero", "other"), [("gptq", 0x88888888, "gptq_v2"), ("gptq_v2", 0x77777777, "gptq")]
)
def test_mislabelled_gptq_is_pointed_out(format, zero, other):
    with pytest.warns(UserWarning, match=f"symmetric {other} weights"):
        gptq(format, zero)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"zero": None}, "zero is missing"),
        ("gptq", {"scale": None}, "scale is missing"),
        ("gptq", {"scale": 2.0}, "goes in global_scale"),
        ("gptq", {"zero": np.zeros((4, 16), "int32")}, r"zero has shape \(4, 16\), but gptq needs \(4, 2\)"),
        ("gptq", {"words": np.zeros((16, 16), "int64")}, "stored as 32-bit words"),
        ("gptq", {"words": np.zeros((2, 2, 16, 16), "int32")}, "one matrix"),
        ("gptq", {"block": (64, 1)}, r"scale has shape \(4, 16\), .* needs \(2, 16\)"),
        ("gptq", {"block": (32, 2)}, "each column has its own scales"),
        ("gptq", {"shape": (64, 16)}, "pass block"),
        ("gptq", {"g_idx": np.zeros(K, "int32")}, "g_idx names 1 groups"),
        ("gptq", {"g_idx": np.arange(K) // GROUP - 1}, "from -1 to 2"),
        ("gptq", {"g_idx": np.arange(4)}, r"g_idx has shape \(4,\)"),
        ("gptq", {"g_idx": np.zeros(K)}, "g_idx has dtype float64"),
        ("gptq", {"format": "awq"}, "scale has shape"),
        ("compressed_tensors", {"scale": np.ones((4, 16))}, r"scale has shape \(4, 16\)"),
        ("compressed_tensors", {"scale": np.ones(16)}, r"keeps it as \[n, groups\]"),
        ("quark", {"g_idx": np.arange(K)}, "quark has none"),
        ("mxfp4", {"scale": np.ones((N, 4), "float32")}, "float8_e8m0fnu"),
        ("mxfp4", {"block": (16, 1)}, "always"),
        ("nvfp4", {"scale": np.ones((N, 4), "uint8")}, r"needs \(16, 8\)"),
        ("nvfp4", {"global_scale": np.ones(2)}, "global_scale is"),
    ],
)
def test_bad_arguments(name, changes, message):
    with pytest.raises(InvalidProblem, match=message):
        Quantized.from_packed(**case(name)[0] | changes)


@pytest.mark.parametrize(
    ("weights", "format", "message"),
    [
        (Quantized(np.zeros((8, 8), "int8")), "gptq", "holds 4-bit matrices"),
        (Quantized(k % 16, dtype="float4_e2m1fn"), "awq", "holds integers"),
        (Quantized(k % 16, zero=0.5, dtype="uint4"), "awq", "only whole ones"),
        (Quantized(k % 16, zero=16, dtype="uint4"), "gptq", "from 0 to 15"),
        (Quantized(k % 16, dtype="uint4"), "ck_fp8", "holds int4"),
        (Quantized(k % 8, dtype="int4"), "mxfp4", "the weights are int4"),
        (Quantized(k % 16, np.full((1, N), 3.0), dtype="float4_e2m1fn"), "mxfp4", "a scale is 3.0"),
    ],
)
def test_weights_that_a_format_cannot_hold(weights, format, message):
    with pytest.raises(InvalidProblem, match=message):
        weights.to_packed(format)
