"""Rewrites, through a mock of a vendor library that takes few specs as they are."""

import host_blas
import numpy as np
import pytest
from oracle import assert_right
from random_specs import random_spec

import unigemm
from unigemm import GemmSpec
from unigemm.device import HOST

OCP, FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")


@pytest.fixture
def vendor(install, monkeypatch):
    """Installs the mock, with the given fp8 types."""

    def make(fp8):
        rates = dict(HOST.hardware.flops_per_us) | {"float32": 1e4, "float64": 1e3} | dict.fromkeys(fp8, 1e6)
        monkeypatch.setattr(HOST, "hardware", HOST.hardware._replace(flops_per_us=rates))
        install(host_blas, "mock")

    return make


@pytest.mark.parametrize("seed", range(1000, 1400))
def test_every_spec_can_be_lowered(vendor, seed):
    vendor([OCP, OCP, FNUZ, ()][seed % 4])
    problem = random_spec(seed).random("cpu", seed)
    assert_right(problem, unigemm.run(problem, backend="mock", verify=True), lowered=True)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("m=8 n=16 k=32 a=float16", ()),
        ("m=8 n=16 k=32 a=float16:1,8 b=float16:24,1 d=float16:1,16", ()),
        ("m=8 n=16 k=32 batch=3 a=float16:512,32,1 b=float16:0,16,1", ()),
        ("m=8 n=16 k=32 batch=3 a=float16 b=float16:0,16,1", ("fold the batch into m",)),
        ("m=8 n=16 k=32 a=float16 activation=silu", ("finish d from float32 sums",)),
        ("m=64 n=64 k=64 a=float8_e4m3fn b=float8_e4m3fn:64,1", ("copy b to aligned columns",)),
        ("m=64 n=64 k=128 a=float8_e4m3fn b=int4", ("convert b to float8_e4m3fn",)),
        ("m=64 n=64 k=64 a=float8_e4m3fn a_block=[1,-1]", ("lay out b_scale as 1x64 float32",)),
        (
            "m=8 n=16 k=31 a=float16",
            ("copy a to aligned rows, padded to 8x32", "copy b to aligned columns, padded to 32x16"),
        ),
    ],
)
def test_plan_shows_the_rewrites(vendor, text, steps):
    vendor(OCP)
    problem = GemmSpec.parse(text).random()
    plan = unigemm.plan(problem, backend="mock")
    assert plan.steps == steps
    assert_right(problem, plan())


def test_e4m3fn_keeps_its_whole_range_on_fnuz_hardware(vendor):
    vendor(FNUZ)
    values = np.arange(256, dtype=np.uint8).view("float8_e4m3fn")
    plan = unigemm.plan(
        unigemm.GemmProblem(np.tile(values[:, None], 256), np.eye(256).astype(values.dtype)), backend="mock"
    )
    assert "convert a to float8_e4m3fnuz" in plan.steps
    np.testing.assert_array_equal(plan()[:, 0], values.astype(np.float32))


def test_a_copy_keeps_infinity(vendor):
    vendor(OCP)
    a = np.ones((256, 256), "float8_e5m2").T
    plan = unigemm.plan(unigemm.GemmProblem(a, np.ones((256, 256), "float8_e4m3fn").T), backend="mock")
    a[0, 0] = np.inf
    assert plan.steps == ("copy a to aligned rows",)
    assert np.isposinf(plan()[0]).all()


def test_weights_that_overflow_float16_do_not_fail_the_kernel(vendor):
    vendor(OCP)
    weights = unigemm.Quantized(np.full((256, 16), 100, "int8"), np.full((2, 16), 1000, "float32"), block=(128, 1))
    problem = unigemm.GemmProblem(np.full((64, 256), 1e-3, "float16"), weights, out_dtype="float32")
    assert unigemm.verify(problem, unigemm.run(problem, backend="mock")).verdict == "suspect"


def test_a_route_whose_scratch_cannot_fit_is_passed_over():
    chosen = unigemm.explain(GemmSpec(65536, 262144, 4096, a="bfloat16", activation="silu"), arch="sm_90").chosen
    assert (chosen.backend, chosen.steps) == ("triton", ())
