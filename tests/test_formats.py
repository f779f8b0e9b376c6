"""Composable Kernel's weights, against its own index formulas and literal bytes."""

import numpy as np
import pytest
from oracle import host

import unigemm
from unigemm import InvalidProblem, Quantized, Unsupported

N, K = 32, 256
CODES = np.random.default_rng(0).integers(-8, 8, (N, K))
POSITIONS = {
    "ck_fp8": lambda n, k: n * K + k,
    "ck_fp8_permuted": lambda n, k: k // 128 * N * 128 + n * 128 + k % 128,
    "ck_fp8_preshuffled": lambda n, k: (
        (((n // 16 * (K // 128) + k // 128) * 4 + k // 32 % 4) * 16 + n % 16) * 32 + k % 32
    ),
}


def packed_as_ck_does(format):
    words = np.zeros(N * K // 8, np.uint32)
    for (n, k), code in np.ndenumerate(CODES):
        word, element = divmod(POSITIONS[format](n, k), 8)
        bit = 4 * (element ^ 1) if format == "ck_fp8" else 4 * (element // 2) + 16 * (element % 2)
        words[word] |= np.uint32((code & 15) << bit)
    return words.view(np.uint8).reshape(N, K // 2)


@pytest.mark.parametrize(
    ("format", "order", "word"),
    [
        ("ck_fp8", None, 0x4723018F),
        ("ck_fp8_permuted", None, 0x731F4208),
        ("ck_fp8_preshuffled", None, 0x731F4208),
        ("ck_fp8", "linear", 0x743210F8),
        ("ck_fp8", (0, 4, 1, 5, 2, 6, 3, 7), 0x731F4208),
    ],
)
def test_literal_word(format, order, word):
    words = np.zeros((16, 16), "<u4")
    words[0, 0] = word
    weights = Quantized.from_packed(words.view(np.uint8), format=format, order=order)
    assert (16 * weights.dequantize()[:8, 0]).tolist() == [-8, -1, 0, 1, 2, 3, 4, 7]


@pytest.mark.parametrize("format", POSITIONS)
def test_product_is_composable_kernels(place, format):
    words = packed_as_ck_does(format)
    weights = Quantized.from_packed(place.array(words), format=format)
    a = np.random.default_rng(1).integers(-2, 3, (40, K))
    result = unigemm.matmul(place.array(a, "float8_e4m3fn"), weights, out_dtype="float16")
    np.testing.assert_array_equal(host(result), a @ (CODES / 16).T)
    packed = weights.to_packed(format)
    assert packed.keys() == {"words", "format"}
    np.testing.assert_array_equal(unigemm.to_numpy(packed["words"]), words)


def test_scales_multiply_the_sixteenth():
    scale = np.arange(2 * N, dtype=np.float16).reshape(2, N)
    weights = Quantized.from_packed(packed_as_ck_does("ck_fp8"), scale, format="ck_fp8", block=(128, 1), global_scale=3)
    np.testing.assert_array_equal(weights.dequantize(), CODES.T / 16 * 3 * scale.repeat(128, 0))
    np.testing.assert_array_equal(weights.scale, scale.astype(float) * 3 / 16)


@pytest.mark.parametrize("format", POSITIONS)
def test_ragged_weights_are_padded_and_trimmed(format):
    weights = unigemm.quantize(CODES.T[:131, :5].astype(np.float32), "int4", block=(32, 1))
    np.testing.assert_array_equal(Quantized.from_packed(**weights.to_packed(format)).dequantize(), weights.dequantize())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "gguf"}, Unsupported, "it reads ck_fp8"),
        ({"format": "ck_fp8_permuted"}, InvalidProblem, "tiles of n=1, k=128"),
        ({"format": "ck_fp8", "zero": 8}, InvalidProblem, "zero is given"),
        ({"format": "ck_fp8", "shape": (9, 2)}, InvalidProblem, "holds only"),
        ({"format": "ck_fp8", "order": "backwards"}, InvalidProblem, "permutation"),
        ({"format": "ck_fp8", "order": 5}, InvalidProblem, "order is 5"),
        ({"format": "ck_fp8", "order": [0, 1, 2, 3, 4, 5, 6, "7"]}, InvalidProblem, "permutation"),
        ({"format": "ck_fp8", "shape": 5}, InvalidProblem, "shape is 5"),
        ({"format": "ck_fp8", "shape": (3.5, 2)}, InvalidProblem, "two whole numbers"),
        ({"format": "ck_fp8", "shape": (-1, 2)}, InvalidProblem, "two whole numbers"),
        ({"format": ["a"]}, Unsupported, "format is"),
    ],
)
def test_bad_packed_weights(options, error, message):
    with pytest.raises(error, match=message):
        Quantized.from_packed(np.zeros((2, 4), np.uint8), **options)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint32", "float32"])
def test_only_bytes_are_taken(dtype):
    """A wider element may hold one byte or several, and the wrong guess changes k."""
    with pytest.raises(InvalidProblem, match=f"words has dtype {dtype}; ck_fp8 is stored as bytes"):
        Quantized.from_packed(np.zeros((2, 4), dtype), format="ck_fp8")


def test_words_run_on_from_one_row_to_the_next(place):
    words = place.array([[0x10, 0x32, 0x54, 0xFF], [0x76, 0x98, 0xBA, 0xFF]], "uint8")[:, :3]
    weights = Quantized.from_packed(words, format="ck_fp8", order="interleaved")
    assert host(weights.values).T.tolist() == [[0, 4, 1, 5, 2, 6], [3, 7, -8, 0, -7, 0]]
