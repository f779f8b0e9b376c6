"""Every tile of the portable kernel, for each way that an operand is widened. Triton compiles each differently."""

import pytest
from oracle import assert_right

import unigemm
from unigemm import GemmSpec
from unigemm.plugins import find_device, transforms_for


@pytest.fixture(autouse=True)
def portable_weights(gpu, monkeypatch):
    monkeypatch.setattr(transforms_for(find_device(gpu.device)), "packing", lambda weights: None)


@pytest.mark.parametrize("group", [32, 64, -1])
@pytest.mark.parametrize(("m", "n"), [(9, 80), (32, 80), (40, 80), (64, 2200), (520, 3400)])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[(a, "uint4") for a in ("float8_e4m3fn", "int8", "bfloat16", "float32")],
        *[("float16", b) for b in ("float4_e2m1fn", "int8")],
        ("float8_e4m3fn", "float8_e5m2"),
    ],
)
def test_tile(gpu, a, b, m, n, group):
    zero, precision = "int8" if b == "uint4" and group != 64 else None, "fast" if a == "float32" else "full"
    spec = GemmSpec(m, n, 320, a=a, b=b, b_block=(group, 1), b_zero=zero, d="float32", precision=precision)
    problem = gpu.random(spec, init="exact")
    plan = unigemm.plan(problem, backend="triton", verify=False)
    result = plan()
    assert_right(problem, result)
    assert unigemm.verify(problem, result).relative_error < (1e-3 if precision == "fast" else 1e-7)
