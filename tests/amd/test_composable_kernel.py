"""Weights in Composable Kernel's three layouts give its answer, D = A @ (s / 16).T, on both paths."""

import numpy as np
import pytest
from oracle import host
from test_formats import CODES, POSITIONS, K, packed_as_ck_does

import unigemm


@pytest.mark.parametrize("backend", ["triton", pytest.param("hipblaslt", marks=pytest.mark.hipblaslt)])
@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e4m3fn"])
@pytest.mark.parametrize("format", POSITIONS)
def test_answer_is_exactly_composable_kernels(card, count_problem, format, dtype, backend):
    # Quarters times sixteenths sum exactly in float32, so there is one right float16.
    a = np.random.default_rng(1).integers(-16, 17, (37, K)) / 4
    weights = unigemm.Quantized.from_packed(card.array(packed_as_ck_does(format)), format=format)
    result = unigemm.matmul(card.array(a, dtype), weights, out_dtype="float16", backend=backend, tolerances="ck")
    np.testing.assert_array_equal(host(result), (a @ (CODES / 16).T).astype(np.float16))
    count_problem(backend)
