"""The streamed kernel: few tokens by 16-bit or fp8 weights, and grouped products."""

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_right, expected, host
from streamed_cases import FORMATS, KINDS, every_block, schedules_of, streamed_spec

import unigemm
from unigemm import GemmProblem, GemmSpec, KernelWarning
from unigemm.guards import GuardedResult
from unigemm.plugins import find_device
from unigemm_triton.hopper.streamed import offers

BF16 = ml_dtypes.bfloat16


@pytest.fixture(autouse=True)
def _every_schedule(hopper, monkeypatch):
    """So that `algo=` can pin any."""
    monkeypatch.setattr(offers, "_MOST_OFFERS", None)


def streamed_plan(problem, algo=None):
    algo = algo or schedules_of(problem.spec, find_device(problem.device).hardware)[0].variant.name
    plan = unigemm.plan(problem, backend="triton", algo=algo, verify=False)
    assert not plan.steps
    return plan


def guarded_result(gpu, problem, algo=None):
    """The result, which must have been written whole, and nothing around it."""
    guarded = GuardedResult(problem.spec.d, find_device(gpu.device), gpu.library)
    guarded.poison()
    result = streamed_plan(problem.replace(out=guarded.array), algo)()
    assert guarded.fault() is None
    return result


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in every_block(kind)])
def test_block(gpu, hopper, kind, name):
    spec, schedule = every_block(kind)[name]
    if schedule.variant not in [schedule.variant for schedule in schedules_of(spec, hopper)]:
        pytest.skip("this GPU has no use for the block")
    problem = gpu.random(spec, init="exact")
    result = guarded_result(gpu, problem, schedule.variant.name)
    np.testing.assert_array_equal(host(result), host(expected(problem)[0].astype(BF16)))


@pytest.mark.parametrize(("m", "n", "groups"), [(5, 1001, None), (101, 203, None), (700, 200, 3), (70, 77, 40)])
@pytest.mark.parametrize("name", FORMATS)
def test_formats(gpu, name, m, n, groups):
    problem = gpu.random(streamed_spec(m, n, 1152, groups=groups, **FORMATS[name]))
    result = guarded_result(gpu, problem)
    assert_right(problem, result)
    assert unigemm.verify(problem, result)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 300, 1), (3, 17, 40), (33, 3, 129), (128, 8, 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_tiny(gpu, kind, m, n, k):
    problem = gpu.random(streamed_spec(m, n, k, **KINDS[kind]))
    assert_right(problem, guarded_result(gpu, problem))


def test_fp8_sums_are_promoted(gpu):
    """In the tensor cores' own 14 bits, the ones would be lost beside the first term."""
    a, b = np.ones((2, 4, 4096))
    a[:, :128] = b[:, :128] = 0
    a[:, 0] = b[:, 0] = 448
    a, b = (gpu.array(x, ml_dtypes.float8_e4m3fn) for x in (a, b))
    result = streamed_plan(GemmProblem(a, b.T, out_dtype="float32"), "streamed 16x64x512")()
    assert (host(result) == 448**2 + 4096 - 128).all()


@pytest.mark.parametrize("row_major", [False, True])
@pytest.mark.parametrize("m", [5, 101])
def test_special_values_stay_in_their_row_or_column(gpu, m, row_major):
    n, k, rng = 300, 300, np.random.default_rng(0)
    a, b = np.full((m + 1, 304), np.nan), np.full((304, 304), np.nan)
    a[:m, :k], b[:k, :n] = rng.integers(1, 3, (m, k)), rng.integers(1, 3, (k, n))
    a[2, 7], b[k - 1, 31], b[0, 33] = np.nan, np.inf, -np.inf
    weights = gpu.array(b, BF16) if row_major else gpu.array(b.T.copy(), BF16).T
    result = streamed_plan(GemmProblem(gpu.array(a, BF16)[:m, :k], weights[:k, :n]))()
    np.testing.assert_array_equal(host(result), host((a[:m, :k, None] * b[:k, :n]).sum(1).astype(BF16)))


@pytest.mark.parametrize("row_major", [False, True])
def test_a_group_sees_no_others_weights_and_no_rows_beyond_the_last(gpu, row_major):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (50, 128)).astype(float), rng.integers(-2, 3, (3, 128, 40)).astype(float)
    a[37:] = b[1] = np.nan
    weights = gpu.array(b, BF16) if row_major else gpu.array(b.mT.copy(), BF16).mT
    bias = gpu.array([[1] * 40, [np.nan] * 40, [3] * 40], BF16)
    problem = GemmProblem(gpu.array(a, BF16), weights, bias=bias, offsets=gpu.array([4, 4, 37], "int32"))
    exact = np.concatenate([a[:4] @ b[0] + 1, a[4:37] @ b[2] + 3, np.zeros((13, 40))])
    np.testing.assert_array_equal(host(streamed_plan(problem)()), host(exact.astype(BF16)))


@pytest.mark.parametrize(
    "layouts",
    ["b=bfloat16:32768,1,256", "b=bfloat16:0,1,256", "b=bfloat16:0,64,1", "d=bfloat16:67,1@2 bias=float32:0,0,2"],
)
def test_experts_with_gaps_or_shared(gpu, layouts):
    problem = gpu.random(GemmSpec.parse(f"m=90 n=64 k=256 groups=3 a=bfloat16 {layouts}"))
    assert_right(problem, guarded_result(gpu, problem))


@pytest.mark.parametrize("groups", [1, 31, 32, 33, 64, 300])
@pytest.mark.parametrize("k", [64, 4096])
def test_any_offsets_are_limited_to_the_rows(gpu, groups, k):
    m, rng = 600, np.random.default_rng(groups)
    problem = gpu.random(streamed_spec(m, 24, k, groups=groups, bias="bfloat16"))
    rising = np.sort(rng.integers(0, m, groups))
    wild = rng.integers(-(2**31), 2**31, groups)
    for ends in rising, rising + rng.integers(-50, 50, groups), rising * 3, wild, rising * 0, -rising, rising * 0 + m:
        limited = problem.replace(offsets=gpu.array(np.maximum.accumulate(ends.clip(0, m)), "int32"))
        assert_right(limited, guarded_result(gpu, problem.replace(offsets=gpu.array(ends, "int32"))))


@pytest.mark.parametrize(("m", "n", "groups"), [(1, 4096, None), (16, 512, None), (100, 2048, None), (900, 512, 9)])
@pytest.mark.parametrize("kind", KINDS)
def test_results_repeat_bit_for_bit(gpu, kind, m, n, groups):
    plan = streamed_plan(gpu.random(streamed_spec(m, n, 2048, groups=groups, **KINDS[kind])))
    first = host(plan())
    results, replay = gpu.capture(lambda: [plan() for _ in range(24)])
    replay()
    gpu.synchronize()
    assert all(np.array_equal(host(result), first) for result in results)


@pytest.mark.parametrize("written", ["tokens", "weights", "row-major weights", "experts"])
def test_chain_of_10000_products_that_read_what_the_last_one_wrote(gpu, written):
    """Each product moves lines one place round a cycle, so a single stale read shows in the last result."""
    size, length, in_graph, replays = 128, 4096, 100, 100
    rng = np.random.default_rng(0)
    start = rng.integers(-99, 100, (size, size if written == "weights" else length))
    buffers = [gpu.array(start, BF16) for _ in range(2)]
    moves = gpu.array(np.roll(np.eye(length if written == "tokens" else size), 1, 1), BF16)
    offsets = gpu.array([size], "int32")

    def product(source, out):
        if written == "tokens":
            return GemmProblem(source, moves, out=out)
        if written == "experts":
            return GemmProblem(moves, source[None], offsets=offsets, out=out)
        return GemmProblem(moves, source.T if written == "weights" else source, out=out)

    plans = [streamed_plan(product(*pair)) for pair in (buffers, buffers[::-1])]
    _, replay = gpu.capture(lambda: [plans[turn % 2]() for turn in range(in_graph)])
    for _ in range(replays):
        replay()
    gpu.synchronize()
    count = in_graph * replays
    shifts = {"tokens": (0, count), "weights": (-count // 2, -count // 2)}.get(written, (-count, 0))
    np.testing.assert_array_equal(host(buffers[0]), np.roll(start, shifts, (0, 1)))


def test_other_kernels_serve_after_one_warning_where_this_one_does_not_compile(gpu, install, monkeypatch):
    def refuse(spec, schedule):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr("unigemm_triton.hopper.streamed.calls.product_call", refuse)
    monkeypatch.setattr(offers, "_usable", offers.Usable())
    problems = [gpu.random(streamed_spec(m, 4096, 1024)) for m in (1, 16)]
    with pytest.warns(KernelWarning, match="no such instruction") as warnings:
        results = [unigemm.run(problem) for problem in problems]
    assert len(warnings) == 1
    for problem, result in zip(problems, results, strict=True):
        assert_right(problem, result)
