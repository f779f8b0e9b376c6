"""Grouped and batched products on the Hopper int4 kernel."""

import ml_dtypes
import numpy as np
import pytest
from hopper_cases import FORMATS, FP8, int4_spec, native_plan, stacked_spec
from oracle import assert_right, expected, host

import unigemm
from unigemm import GemmProblem

pytestmark = pytest.mark.usefixtures("hopper")

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("name", ["fp8 group 32 zeros", "fp8 group 64", "fp8 columns fast", "fp16 zeros"])
def test_formats(gpu, name):
    problem = gpu.random(int4_spec(700, 201, 300, groups=5, **FORMATS[name]))
    assert_right(problem, native_plan(problem)())


@pytest.mark.parametrize("a", [FP8, "bfloat16"])
@pytest.mark.parametrize("empty", [30, 300])
def test_groups_of_every_height_and_rows_beyond_them(gpu, a, empty):
    """There are more groups than a warp has lanes, and more items than blocks. Many empty ones bring low blocks."""
    sizes = [0, 1, 16, 17, 31, 32, 33, 0, 0, 64, 65, 96, 97, 128, 129, 160, 161, 192, 193, 385, *[0] * empty, *[2] * 20]
    problem = gpu.random(int4_spec(sum(sizes) + 200, 600, 130, a, groups=len(sizes), bias="bfloat16"), init="exact")
    out = gpu.array(np.full(problem.spec.d.shape, np.nan), BF16)
    problem = problem.replace(offsets=gpu.array(np.cumsum(sizes), "int32"), out=out)
    np.testing.assert_array_equal(host(native_plan(problem)()), host(expected(problem)[0].astype(BF16)))
    assert not host(out)[sum(sizes) :].any()


@pytest.mark.parametrize("ends", [[-5, 3, 9], [30, 10, 35], [7, 2**31 - 1, 0], [-(2**31)] * 3], ids=str)
def test_bad_offsets_are_clamped_and_only_the_result_is_written(gpu, ends):
    problem = gpu.random(int4_spec(40, 72, 256, "bfloat16", groups=3, bias="bfloat16"))
    canvas = gpu.array(np.full((42, 88), 7), BF16)
    result = native_plan(problem.replace(offsets=gpu.array(ends, "int32"), out=canvas[1:41, 8:80]))()
    assert_right(problem.replace(offsets=gpu.array(np.maximum.accumulate(np.clip(ends, 0, 40)), "int32")), result)
    written = host(canvas)
    written[1:41, 8:80] = 7
    assert (written == 7).all()


def test_a_nan_stays_in_its_row(gpu):
    weights = gpu.random(int4_spec(1, 72, 256, "bfloat16", groups=3)).b
    tokens = np.random.default_rng(0).standard_normal((20, 256))
    tokens[5, 0] = tokens[18:] = np.nan
    problem = GemmProblem(gpu.array(tokens, BF16), weights, offsets=gpu.array([5, 6, 18], "int32"))
    np.testing.assert_array_equal(np.isnan(host(native_plan(problem)())).sum(1), 72 * (np.arange(20) == 5))


@pytest.mark.parametrize(("batch", "m"), [((3,), 1), ((3,), 13), ((7,), 200), ((40,), 70)])
def test_batches(gpu, batch, m):
    problem = gpu.random(stacked_spec(batch, m, 456, 300, bias="bfloat16"))
    assert_right(problem, native_plan(problem)())


def test_each_matrix_of_a_batch_folds_its_own_scales(gpu):
    problem = gpu.random(stacked_spec((3,), 500, 2800, 1024, precision="fast"))
    plan = native_plan(problem)
    assert plan.kernel.endswith("folded")
    assert unigemm.verify(problem, plan())


@pytest.mark.parametrize("shape", [(13, 256), (2, 1, 13, 256), (2, 3, 13, 256)])
def test_a_batch_that_broadcasts(gpu, shape):
    weights = gpu.random(stacked_spec((3,), 1, 72, 256)).b
    problem = GemmProblem(gpu.array(np.random.default_rng(0).standard_normal(shape), BF16), weights)
    assert_right(problem, native_plan(problem)())
