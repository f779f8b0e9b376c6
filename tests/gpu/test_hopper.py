"""The Hopper int4 kernel and its packing."""

import ml_dtypes
import numpy as np
import pytest
from hopper_cases import FORMATS, FP8, every_block, int4_spec, native_plan, schedules_of
from oracle import assert_right, expected, host

import unigemm
from unigemm import GemmProblem, GemmSpec, Quantized
from unigemm_triton.hopper import offers
from unigemm_triton.hopper.support import PACKING

BF16 = ml_dtypes.bfloat16


@pytest.fixture(autouse=True)
def hardware(hopper, monkeypatch):
    """Every schedule is offered, so that `algo=` can pin any."""
    monkeypatch.setattr(offers, "_MOST_OFFERS", None)
    return hopper


@pytest.mark.parametrize(("a", "name"), [(a, name) for a in (FP8, "bfloat16") for name in every_block(a)])
def test_block(gpu, hardware, a, name):
    """On its ragged product, then at each width of instruction, with so many columns that m is not divided."""
    ragged, (variant, *_) = every_block(a)[name]
    if name not in [schedule.variant.name for schedule in schedules_of(ragged, hardware)]:
        pytest.skip("this GPU has no use for the block")
    n = variant.block_tiles * 16 * (hardware.units * 3 // 4 // variant.split) - 8
    widths = range(variant.narrowest, variant.tokens + 1, variant.grain) if variant.narrowest < variant.tokens else ()
    for spec in ragged, *(int4_spec(width - 3, n, 1000, a) for width in widths):
        problem = gpu.random(spec, init="exact")
        np.testing.assert_array_equal(host(native_plan(problem, name)()), host(expected(problem)[0].astype(BF16)))


@pytest.mark.parametrize(
    ("m", "n", "algo"),
    [(5, 1001, "hopper mma 16x64 by 4x2"), (29, 1001, "hopper wgmma 32x64 by 2x2"), (1000, 4088, None)],
)
@pytest.mark.parametrize("name", FORMATS)
def test_formats(gpu, name, m, n, algo):
    problem = gpu.random(int4_spec(m, n, 1100, **FORMATS[name]))
    result = native_plan(problem, algo)()
    assert_right(problem, result)
    assert unigemm.verify(problem, result)


@pytest.mark.parametrize("k", [100, 256])
def test_folding_rounds_each_weight_once(gpu, k):
    """Each code meets scales of both signs, of any size from column to column, and up to 512 apart within one."""
    rng, n = np.random.default_rng(0), 200
    grid = -(-k // 64), n
    scale = rng.choice([-1, 1], grid) * 2.0 ** (rng.uniform(-9, 0, grid) + rng.integers(-60, 60, n))
    scale[:, 3], scale[0, 5] = 0, 0
    scale, codes = scale.astype(BF16), rng.integers(-8, 8, (k, n), "int8")
    weights = Quantized(gpu.array(codes), gpu.array(scale), block=(64, 1), dtype="int4")
    tokens = gpu.array(np.eye(256), ml_dtypes.float8_e4m3fn)[:, :k]
    result = native_plan(
        GemmProblem(tokens, weights, out_dtype="float32", precision="fast"), "hopper wgmma 256x128 folded"
    )()
    fraction, exponent = np.frexp(codes * np.repeat(scale.astype(float), 64, 0)[:k])
    np.testing.assert_array_equal(host(result)[:k], np.ldexp(np.round(16 * fraction) / 16, exponent))


@pytest.mark.parametrize("algo", ["hopper mma 16x16 by 8x1", "hopper wgmma 16x64 by 2x1"])
@pytest.mark.parametrize("a", [FP8, "float16", "bfloat16"])
@pytest.mark.parametrize(("dtype", "zeros"), [("int4", False), ("int4", True), ("uint4", False), ("uint4", True)])
def test_every_code_and_zero_point_is_exact(gpu, dtype, zeros, a, algo):
    offset = 8 * (dtype == "int4")
    codes = np.repeat(np.arange(16)[:, None], 34, 1) - offset
    points = np.arange(34)[None, :] // 2 - offset if zeros else np.zeros((1, 34), int)
    zero = gpu.array(points, "int8") if zeros else None
    weights = Quantized(gpu.array(codes, "int8"), gpu.array(np.ones((1, 34)), "float32"), zero, dtype=dtype)
    problem = GemmProblem(gpu.array(np.eye(16), getattr(ml_dtypes, a, a)), weights, out_dtype="float32")
    np.testing.assert_array_equal(host(native_plan(problem, algo)()), codes - points)


@pytest.mark.parametrize("block", [(32, 1), (96, 1), (128, 1), (256, 24), (-1, 1), (64, -1), (-1, -1)])
@pytest.mark.parametrize(("zeros", "batch"), [(False, ()), (True, (3,))])
def test_packing_keeps_everything(gpu, block, zeros, batch):
    rng, k, n = np.random.default_rng(0), 300, 83
    grid = [1 if extent < 0 else -(-size // extent) for size, extent in zip((k, n), block, strict=True)]
    codes, scale = rng.integers(-8, 8, (*batch, k, n), "int8"), rng.standard_normal((*batch, *grid)).astype("float16")
    zero = rng.integers(-8, 9, scale.shape, "int8") if zeros else None
    given = [None if array is None else gpu.array(array) for array in (codes, scale, zero)]
    weights = Quantized(*given, block=block, dtype="int4")
    problem = GemmProblem(gpu.array(rng.standard_normal((3, 304)), "float16")[:, :k], weights)
    assert problem.spec.packing == PACKING
    np.testing.assert_array_equal(host(weights.values), codes)
    np.testing.assert_array_equal(host(weights.scale), scale)
    assert weights.zero is None if zero is None else np.array_equal(host(weights.zero), zero)
    assert_right(problem, native_plan(problem)())


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 17, 40), (33, 15, 129), (257, 8, 16)])
def test_tiny(gpu, m, n, k):
    problem = gpu.random(int4_spec(m, n, k, bias="float32"))
    assert_right(problem, native_plan(problem)())


@pytest.mark.parametrize(("m", "n"), [(5, 1001), (101, 456), (1100, 3064)])
def test_only_the_result_is_written_and_a_nan_stays_in_its_row(gpu, m, n):
    weights = gpu.random(int4_spec(1, n, 300)).b
    tokens = np.random.default_rng(0).standard_normal((m + 1, 304))
    tokens[2, 7] = tokens[m] = tokens[:, 300:] = np.nan
    canvas = gpu.array(np.full((m + 2, n + 16), 7), BF16)
    native_plan(GemmProblem(gpu.array(tokens, BF16)[:m, :300], weights, out=canvas[1 : m + 1, 8 : n + 8]))()
    written = host(canvas)
    np.testing.assert_array_equal(np.isnan(written).sum(1), n * (np.arange(m + 2) == 3))
    written[1 : m + 1, 8 : n + 8] = 7
    assert (written == 7).all()


@pytest.mark.parametrize("text", ["a=bfloat16 c=bfloat16", "a=float16@2", "a=int8 d=float32", "a=float32"])
def test_rewrites(gpu, text):
    problem = gpu.random(GemmSpec.parse(f"m=16 n=1024 k=1024 b=int4 b_block=[128,1] {text}"))
    assert unigemm.plan(problem).steps
    assert_right(problem, unigemm.run(problem))


def test_a_plan_follows_its_operands(gpu):
    problems = [gpu.random(int4_spec(1100, 3064, 256), seed) for seed in (0, 1)]
    plan = native_plan(problems[0])
    results = [plan(a=problem.a, b=problem.b) for problem in problems]
    for problem, result in zip(problems, results, strict=True):
        assert_right(problem, result)


def test_weights_stay_portable_where_the_kernel_does_not_compile(gpu, monkeypatch):
    monkeypatch.setattr(offers, "kernels_compile", lambda device: False)
    problem = gpu.random(int4_spec(16, 256, 512))
    plan = unigemm.plan(problem, backend="triton")
    assert plan.kernel.startswith("portable") and not plan.steps
    assert_right(problem, plan())
