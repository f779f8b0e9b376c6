"""Every tile of the portable kernel, for each way that an operand is widened. Triton compiles each differently."""

import numpy as np
import pytest
from oracle import assert_right

import unigemm
from unigemm import GemmSpec
from unigemm.plugins import find_device, transforms_for
from unigemm_triton import tiles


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


@pytest.fixture(params=tiles._FLOAT32_TILES, ids=lambda tile: tile.name)
def float32_tile(request, hopper, monkeypatch):
    """The name of a small float32 tile, which is then offered at every size."""
    monkeypatch.setattr(tiles, "choose", lambda spec, hardware: request.param)
    return request.param.name


@pytest.mark.parametrize(
    "spec",
    [
        "m=1 n=1 k=1 a=float32",
        "m=37 n=52 k=1100 a=float32",
        "m=37 n=51 k=301 a=float32:1,37 b=float32:51,1 d=bfloat16",
        "m=5 n=35 k=263 batch=3 a=float32 bias=float32 c=float32 beta=0.5 activation=relu",
    ],
)
def test_small_float32_tile(gpu, float32_tile, spec):
    problem = gpu.random(GemmSpec.parse(spec))
    assert_right(problem, unigemm.run(problem, algo=float32_tile, verify=False))


def test_small_float32_tile_keeps_every_bit(gpu, float32_tile):
    rng = np.random.default_rng(0)
    a = np.ldexp(rng.uniform(-1, 1, (37, 300)), rng.integers(-140, 128, (37, 300))).astype("float32")
    problem = unigemm.GemmProblem(gpu.array(a, "float32"), gpu.array(np.eye(300), "float32").T)
    np.testing.assert_array_equal(unigemm.to_numpy(unigemm.run(problem, algo=float32_tile, verify=False)), a)
