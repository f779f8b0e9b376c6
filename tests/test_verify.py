"""The verifier passes right results and catches wrong ones."""

import numpy as np
import pytest
from oracle import expected

import unigemm
from unigemm import TOLERANCES, GemmProblem, GemmSpec, InvalidProblem, verify
from unigemm.dtypes import RESULTS

RNG = np.random.default_rng(0)


def operands(dtype, k, magnitude=1.0):
    return ((RNG.standard_normal(shape) * magnitude).astype(dtype) for shape in ((48, k), (k, 40)))


@pytest.mark.parametrize("magnitude", [0.01, 1, 8])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_one_lost_term_in_4096_is_caught(dtype, magnitude):
    a, b = operands(dtype, 4096, magnitude)
    problem = GemmProblem(a, b)
    assert verify(problem, unigemm.run(problem)).verdict == "passed"
    assert not verify(problem, unigemm.matmul(a[:, :-1], b[:-1]))


def test_cks_table_misses_what_the_default_catches():
    a, b = operands("bfloat16", 4096, 0.01)
    short = unigemm.matmul(a[:, :-1], b[:-1])
    assert verify(GemmProblem(a, b), short, tolerances="ck").ok
    assert not verify(GemmProblem(a, b), short).ok
    assert verify(GemmProblem(a, b), short, tolerances={"bfloat16": (0.05, 0.05)}).ok


def test_tf32_is_suspect():
    a, b = operands("float32", 4096)
    a10, b10 = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    assert verify(GemmProblem(a, b), a10 @ b10).verdict == "suspect"


@pytest.mark.parametrize("wrong", [1e3, np.nan, np.inf])
def test_the_worst_element_is_named(wrong):
    problem = GemmSpec(1030, 5, 8, batch=2).random()
    result = unigemm.run(problem)
    result[1, 1029, 3] = wrong
    found = verify(problem, result)
    assert (found.verdict, found.failed, found.checked, bool(found)) == ("failed", 1, 10300, False)
    assert found.worst.position == (1, 1029, 3)
    assert found.worst.exact == pytest.approx(expected(problem)[0][1, 1029, 3])
    assert "d[1, 1029, 3] is" in str(found)


def test_integers_must_be_exact():
    problem = GemmSpec(8, 8, 4096, a="int8").random()
    result = unigemm.run(problem)
    assert verify(problem, result)
    result[3, 3] += 1
    assert verify(problem, result).verdict == "failed"


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("data", ["constant", "tiny", "huge", "cancelling", "special", "heavy"])
def test_a_correct_kernel_never_fails(place, dtype, data):
    a, b = operands("float64", 8192)
    info = unigemm.dtypes.DTYPES[dtype]
    if data == "constant":
        a[:], b[:] = 0.1, 0.3
    elif data in ("tiny", "huge"):
        a, b = (x * (info.tiniest if data == "tiny" else info.highest) ** 0.5 for x in (a, b))
    elif data == "cancelling":
        a[:, 4096:], b[4096:] = a[:, :4096], -b[:4096]
    elif data == "special":
        a[0, 0], a[1, 1], a[1, 2], b[5, 5], b[0, 7] = np.inf, np.inf, -np.inf, np.nan, 0
    else:
        a = a**5 / 10
    problem = GemmProblem(place.array(a, dtype), place.array(b, dtype))
    assert verify(problem, unigemm.run(problem, verify=True)).verdict != "failed"


def test_a_result_may_be_anywhere_and_lie_anyhow(place):
    problem = place.random(GemmSpec(5, 1, 7, batch=3, a="float16"))
    result = unigemm.to_numpy(unigemm.run(problem))
    assert verify(problem, np.asfortranarray(result))
    assert not verify(problem, result[::-1])


def test_what_cannot_be_verified_is_refused():
    a, c = np.ones((2, 2)), np.ones((2, 2))
    with pytest.raises(InvalidProblem, match="out is c"):
        verify(GemmProblem(a, a, c=c, out=c), c)
    with pytest.raises(InvalidProblem, match=r"d has shape \(2,\)"):
        verify(GemmProblem(a, a), a[0])


def test_every_result_dtype_has_a_tolerance():
    assert set(TOLERANCES) == set(RESULTS)
    assert TOLERANCES["bfloat16"].rtol == 2**-7


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (-1e37, np.ones((8, 3), "float32"), {"alpha": 8, "activation": "silu"}),
        (1e37, np.ones((8, 3), "float32"), {"alpha": 8, "out_scale": 0.01}),
        (1e37, unigemm.Quantized(np.full((8, 3), 127, "int8"), np.full((1, 3), 1e-4, "float32")), {}),
        (-1, unigemm.Quantized(np.eye(8, 3, dtype="int8"), np.full((1, 3), np.inf, "float32")), {"activation": "relu"}),
    ],
)
def test_an_overflow_on_the_way_does_not_fail_a_correct_kernel(a, b, options):
    problem = GemmProblem(np.full((4, 8), a, "float32"), b, **options)
    assert verify(problem, unigemm.run(problem)).verdict == "suspect"


def test_numpys_own_scalars_are_numbers_and_results():
    v = np.arange(4, dtype=np.float32)
    assert verify(GemmProblem(v, v, alpha=np.dtype("bfloat16").type(2)), 2 * v @ v)


def test_a_finite_result_is_not_failed_where_only_the_reference_overflows():
    a, b = np.array([[1e308, 1e308, -1e308, -1e308, 1]]), np.full((5, 1), 2.0)
    assert verify(GemmProblem(a, b), np.array([[2.0]])).verdict != "failed"


def test_the_bounds_are_the_problems_whatever_dtype_holds_the_result():
    problem = GemmSpec(32, 32, 64).random()
    right = unigemm.run(problem)
    assert unigemm.verify(problem, right.astype("float64"))
    assert unigemm.verify(problem, right.astype("float16")).verdict == "failed"


def test_a_scale_that_is_not_finite_excuses_only_its_own_row():
    scale = np.array([[np.inf], [1], [1], [1]], "float32")
    problem = GemmProblem(unigemm.Quantized(np.ones((4, 8), "int8"), scale, block=(1, -1)), np.ones((8, 4), "float32"))
    d = unigemm.run(problem, verify=False)
    d[2, 2] += 1
    assert unigemm.verify(problem, d).failed == 1
