"""The Hopper dense kernel: scaled fp8, and float32 in parts."""

import ml_dtypes
import numpy as np
import pytest
from dense_cases import FLOAT32_SPECS, FP8_SPECS, THREE, TWO, variants
from oracle import assert_right, expected, host

import unigemm
from unigemm import GemmProblem, GemmSpec, KernelWarning
from unigemm_triton.hopper.dense import offers, panels

pytestmark = pytest.mark.usefixtures("hopper")
both_splits = pytest.mark.parametrize("algo", [THREE, TWO])


def pinned(problem, algo):
    plan = unigemm.plan(problem, backend="triton", algo=algo, verify=False)
    assert not plan.steps
    return plan


def by_columns(gpu, b):
    return gpu.array(np.ascontiguousarray(b.swapaxes(-1, -2)), "float32").swapaxes(-1, -2)


def product(gpu, a, b, algo):
    """`a @ b` in float32, on the host."""
    problem = GemmProblem(gpu.array(a, "float32"), by_columns(gpu, b), precision="normwise")
    return unigemm.to_numpy(pinned(problem, algo)())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def sequential(a, b):
    """Native float32: one fused multiplication and addition for each term."""
    total = np.zeros((len(a), b.shape[1]), "float32")
    for column, row in zip(a.T.astype("float64"), b.astype("float64"), strict=True):
        total = (total + np.outer(column, row)).astype("float32")
    return total


def error_in_norm(result, a, b):
    exact = a.astype("float64") @ b.astype("float64")
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["rows", "blocks", "blocks in columns", "row-major blocks"])
@pytest.mark.parametrize("algo", variants(FP8_SPECS["rows"]))
def test_fp8_variant_is_exact_and_repeats(gpu, name, algo):
    problem = gpu.random(FP8_SPECS[name], init="exact")
    plan, want = pinned(problem, algo), host(expected(problem)[0].astype(ml_dtypes.bfloat16))
    for _ in range(3):
        np.testing.assert_array_equal(host(plan()), want)


@pytest.mark.parametrize("name", FP8_SPECS)
def test_fp8_formats(gpu, name):
    problem = gpu.random(FP8_SPECS[name])
    result = pinned(problem, "hopper dense fp8 192x128 paired")()
    assert_right(problem, result)
    assert unigemm.verify(problem, result)


@both_splits
@pytest.mark.parametrize("name", FLOAT32_SPECS)
def test_float32_layouts(gpu, name, algo):
    problem = gpu.random(FLOAT32_SPECS[name].replace(precision="normwise"))
    plan = pinned(problem, algo)
    result = plan()
    assert_right(problem, result)
    assert unigemm.verify(problem, result)
    np.testing.assert_array_equal(host(plan()), host(result))


@pytest.mark.parametrize("name", FLOAT32_SPECS)
def test_native_arithmetic_takes_each_layout(gpu, name):
    problem = gpu.random(FLOAT32_SPECS[name])
    problem.b[..., -1, -1] = 1e-40
    assert_right(problem, pinned(problem, THREE)())


@pytest.mark.parametrize(("lowest", "highest"), [(-60, 48), (-149, 128)], ids=["in parts", "native"])
def test_the_identity_changes_no_bit(gpu, lowest, highest):
    rng, identity = np.random.default_rng(0), np.eye(512)
    significands = rng.integers(2**23, 2**24, (512, 512)) * rng.choice([-1, 1], (512, 512))
    significands[::7], significands[1::7] = 2**24 - 1, 2**23 + 2**15 + 2**7 - 1  # which round upwards, and hardly down
    x = np.ldexp(significands, rng.integers(lowest, highest, (512, 512)) - 23).astype("float32")
    for a, b in (x, identity), (identity, x):
        np.testing.assert_array_equal(product(gpu, a, b, THREE).view("int32"), x.view("int32"))


def spread(rng, shape, octaves):
    return np.exp2(rng.integers(-octaves, octaves + 1, shape)).astype("float32")


# Operands that the parts serve, made from normal ones.
USUAL = {
    "normal": lambda a, b, rng: (a, b),
    "positive": lambda a, b, rng: (abs(a), abs(b)),
    "constant": lambda a, b, rng: (np.full_like(a, np.pi / 4), np.full_like(b, 4 / 3)),
    "sparse": lambda a, b, rng: (np.maximum(a - 1, 0) * (np.arange(len(a)) % 9 > 0)[:, None], b),
    "uneven lines": lambda a, b, rng: (a * spread(rng, (len(a), 1), 30), b * spread(rng, b.shape[1], 30)),
}


@both_splits
@pytest.mark.parametrize("kind", USUAL)
def test_usual_data_errs_less_than_native_sums(gpu, kind, algo):
    a, b = USUAL[kind](normal(128, 1024), normal(1024, 128, seed=1), np.random.default_rng(2))
    assert error_in_norm(product(gpu, a, b, algo), a, b) < 0.7 * error_in_norm(sequential(a, b), a, b)


@both_splits
@pytest.mark.parametrize("octaves", [8, 15, 17, 25, 40, 70])
def test_terms_that_are_small_in_one_operand_and_large_in_the_other(gpu, octaves, algo):
    """No scale for a line can serve them all. Magnitudes from 1 to 2 leave no element smaller than intended."""
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape) for shape in [(128, 1024), (1024, 128)])
    sizes = np.exp2(octaves * (np.arange(1024) % 2 * 2 - 1))
    a, b = (a * sizes).astype("float32"), (b / sizes[:, None]).astype("float32")
    assert error_in_norm(product(gpu, a, b, algo), a, b) <= 1.01 * error_in_norm(sequential(a, b), a, b)


@both_splits
@pytest.mark.parametrize(("a_exponent", "b_exponent"), [(-140, 100), (-70, -70), (-55, -55), (60, 55), (125, -120)])
def test_extreme_exponents_keep_the_bound_of_native_sums(gpu, a_exponent, b_exponent, algo):
    a, b = np.ldexp(abs(normal(128, 512)), a_exponent), np.ldexp(abs(normal(512, 128, seed=1)), b_exponent)
    exact = a.astype("float64") @ b.astype("float64")
    assert (abs(product(gpu, a, b, algo) - exact) <= 512 * (2.0**-24 * exact + 2.0**-150)).all()


@both_splits
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3.4e38])
@pytest.mark.parametrize("operand", [0, 1])
def test_special_values_spread_as_in_native_sums(gpu, operand, special, algo):
    a, b = operands = np.rint(normal(128, 512)), np.rint(normal(512, 128, seed=1))
    operands[operand][-1, -1] = special
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(product(gpu, a, b, algo), sequential(a, b))


@both_splits
def test_a_graph_decides_anew_at_each_replay(gpu, algo):
    a, b = normal(128, 1024), normal(1024, 128, seed=1)
    problem = GemmProblem(gpu.array(a), by_columns(gpu, b), precision="normwise")
    plan = pinned(problem, algo)
    in_parts = host(plan())
    result, replay = gpu.capture(plan)
    for corner in np.inf, float(a[0, 0]):
        problem.a[0, 0] = corner
        gpu.synchronize()
        replay()
        gpu.synchronize()
        assert np.isinf(host(result)[0]).all() == np.isinf(corner)
        assert np.array_equal(host(result)[1:], in_parts[1:]) != np.isinf(corner)


@both_splits
@pytest.mark.parametrize("subnormal", [False, True])
@pytest.mark.parametrize("shape", [(600, 640), (7, 100, 144)])
def test_panels(gpu, monkeypatch, shape, subnormal, algo):
    """With `c` in place, a panel that both kernels wrote would show."""
    monkeypatch.setattr(panels, "MOST_BYTES", 2 << 20)
    *batch, m, n = shape
    a = normal(*batch, m, 576)
    a[..., -1, -1] = 1e-40 if subnormal else 1
    c, bias = gpu.array(normal(*shape, seed=1)), gpu.array(normal(n, seed=2))
    b = by_columns(gpu, normal(*batch, 576, n, seed=3))
    problem = GemmProblem(gpu.array(a), b, c=c, bias=bias, out=c, precision="normwise")
    plan, want = pinned(problem, algo), expected(problem)
    assert plan.scratch_bytes <= 2 << 20
    assert_right(problem, plan(), want)


@pytest.mark.parametrize("n", [131, 136])
@pytest.mark.parametrize(
    ("operands", "result", "algo"),
    [("float8_e4m3fn", "bfloat16", "hopper dense fp8 192x128 paired"), ("float32", "float32", THREE)],
)
def test_only_the_result_is_written_and_only_the_operands_are_read(gpu, operands, result, algo, n):
    def framed(rows, cols, inside, outside, dtype):
        values = np.full((rows + 2, 304), outside, "float32")
        values[1:-1, 16 : 16 + cols] = inside
        whole = gpu.array(values, getattr(ml_dtypes, dtype, dtype))
        return whole, whole[1:-1, 16 : 16 + cols]

    a, b = (framed(lines, 200, 1, np.nan, operands)[1] for lines in (201, n))
    canvas, out = framed(201, n, 0, 7, result)
    pinned(GemmProblem(a, b.T, out=out), algo)()
    np.testing.assert_array_equal(host(canvas), host(framed(201, n, 200, 7, result)[0]))


def test_it_is_the_default_for_large_products(gpu):
    problem = gpu.random(GemmSpec(2048, 2048, 1024))
    assert unigemm.plan(problem).kernel.startswith("hopper dense 3 x bf16")
    assert_right(problem, unigemm.run(problem))


def test_another_kernel_serves_if_it_cannot_be_built(gpu, install, monkeypatch):
    def refuse(spec, variant, device):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr("unigemm_triton.hopper.dense.calls.calls_for", refuse)
    monkeypatch.setattr(offers, "_usable", offers.Usable())
    problem = gpu.random(GemmSpec(2048, 2048, 1024))
    with pytest.warns(KernelWarning, match="no such instruction") as caught:
        result = unigemm.run(problem)
    assert len(caught) == 1
    assert unigemm.plan(gpu.random(GemmSpec(4096, 1024, 512))).backend == "cublaslt"  # with no second warning
    assert_right(problem, result)
