"""verify catches each planted fault, and names it."""

import numpy as np
import pytest
from planted_faults import planted

from unigemm import GemmProblem, GemmSpec, run, verify


@pytest.mark.parametrize(("seed", "m", "n", "k"), [(0, 48, 40, 4096), (1, 7, 130, 1024), (2, 200, 9, 512)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_planted_faults_are_caught_and_named(dtype, seed, m, n, k):
    missed = {}
    for name, problem, cause, result in planted(seed, dtype, m, n, k):
        found = verify(problem, result)
        if found.ok != (cause is None) or (cause and cause not in str(found)):
            missed[name] = str(found)
    assert missed == {}


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [("float32", (-120, -60, 0, 60, 124)), ("bfloat16", (-120, -60, 0, 60, 124)), ("float16", (-10, -5, 0, 7, 13))],
)
def test_one_lost_term_in_4096_is_caught_at_any_magnitude(dtype, exponents):
    rng = np.random.default_rng(0)
    for exponent in exponents:
        a, b = (
            (rng.standard_normal(shape) * 2 ** (exponent / 2 - 3)).astype(dtype) for shape in ((24, 4096), (4096, 24))
        )
        wide_a, wide_b = a.astype(float), b.astype(float)
        assert verify(GemmProblem(a, b), (wide_a @ wide_b).astype(dtype)), exponent
        assert not verify(GemmProblem(a, b), (wide_a[:, 1:] @ wide_b[1:]).astype(dtype)), exponent


def test_the_cause_is_found_in_any_matrix_of_a_batch_and_after_an_activation():
    problem = GemmSpec(20, 24, 300, batch=(2, 3), a="float16", c="float16", activation="silu").random()
    short = GemmProblem(problem.a[..., :256], problem.b[..., :256, :], c=problem.c, activation="silu")
    result = run(problem)
    result[1, 2] = run(short)[1, 2]
    assert verify(problem, result).cause == "the tail of k is missing: 44 of 300 terms"


def test_no_cause_is_made_up():
    problem = GemmSpec(40, 40, 64).random()
    result = run(problem)
    assert verify(problem, np.random.default_rng(0).permutation(result.ravel()).reshape(40, 40)).cause is None
    result[3, 4] += 1
    assert verify(problem, result).cause is None


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 5, 0), (3, 1, 2), (2, 2, 2)])
def test_tiny_problems_can_be_diagnosed(m, n, k):
    problem = GemmSpec(m, n, k, a="float8_e4m3fn", a_block=(1, -1), b="int4", b_block=(2, 1), b_zero="int8").random()
    assert verify(problem, run(problem) + np.arange(1, n + 1, dtype="float32")).verdict == "failed"


@pytest.mark.parametrize("zeroed", [False, True])
def test_scattered_faults_are_not_taken_for_rounding(zeroed):
    problem = GemmSpec(64, 64, 256).random()
    d, rng = run(problem), np.random.default_rng(0)
    wrong = rng.random(d.shape) < 0.03
    d[wrong] = 0 if zeroed else d[wrong] + 5 * rng.standard_normal(wrong.sum())
    cause = verify(problem, d).cause
    assert "every wrong element holds 0" in cause if zeroed else cause is None
