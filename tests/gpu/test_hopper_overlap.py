"""Hopper's int4 products start before the previous kernel has ended. Nothing may show it but the time."""

import ml_dtypes
import numpy as np
import pytest
from hopper_cases import FP8, int4_spec
from oracle import assert_right, host

import unigemm
from unigemm import GemmProblem, Quantized

pytestmark = pytest.mark.usefixtures("hopper")

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("m", [1, 16, 128, 1100])
@pytest.mark.parametrize("a", [FP8, "bfloat16"])
def test_chain_of_10000_dependent_products(gpu, a, m):
    """Each product moves the columns one place round a cycle, so a single stale read shows in the last result."""
    size, in_graph, replays = 4096, 100, 100
    rng = np.random.default_rng(0)
    cycle = rng.permutation(size)
    codes = np.zeros((size, size), "int8")
    codes[cycle, np.roll(cycle, -1)] = 1
    weights = Quantized(gpu.array(codes), gpu.array(np.ones((size // 128, size)), BF16), block=(128, 1), dtype="int4")
    start = rng.integers(-15, 16, (m, size))
    buffers = [gpu.array(start, BF16) for _ in range(2)]

    def step(turn):
        x = buffers[turn % 2]
        problem = GemmProblem(unigemm.quantize(x, a, scale=1.0) if a == FP8 else x, weights, out=buffers[1 - turn % 2])
        unigemm.run(problem, backend="triton", verify=False)

    for turn in range(in_graph):
        step(turn)
    _, replay = gpu.capture(lambda: [step(turn) for turn in range(in_graph)])
    for _ in range(replays):
        replay()
    gpu.synchronize()
    np.testing.assert_array_equal(host(buffers[0])[:, cycle], np.roll(start[:, cycle], in_graph * (replays + 1), 1))


@pytest.mark.parametrize(("m", "n"), [(1, 4096), (16, 4096), (16, 14336), (64, 512), (128, 4096), (1100, 3072)])
@pytest.mark.parametrize("a", [FP8, "bfloat16"])
def test_results_repeat_bit_for_bit(gpu, a, m, n):
    problem = gpu.random(int4_spec(m, n, 8192, a))
    plan = unigemm.plan(problem, backend="triton")
    first = host(plan())
    results, replay = gpu.capture(lambda: [plan() for _ in range(8 if m > 128 else 64)])
    replay()
    gpu.synchronize()
    assert all(np.array_equal(host(result), first) for result in results)


def test_weights_made_just_before_the_call_are_not_read_early(gpu):
    rng = np.random.default_rng(0)
    x = gpu.array(rng.standard_normal((4, 2048)), BF16)
    for source in [gpu.array(rng.standard_normal((2048, 2048)), BF16) for _ in range(3)]:
        gpu.delay()
        problem = GemmProblem(x, unigemm.quantize(source, "int4", block=(128, 1)))
        assert_right(problem, unigemm.run(problem, backend="triton", verify=False))
