"""unigemm's own kernels on an AMD card: the fused fp8 x int4 product, and the steps that lowering uses."""

import re

import numpy as np
import pytest
from amd.small_specs import small_spec
from oracle import assert_right, dequantized, host

import unigemm
from unigemm import GemmSpec
from unigemm.dtypes import FP8
from unigemm.plugins import find_device

WITH_FP8 = pytest.mark.arch("gfx942", "gfx950", "gfx1201")
INSTINCT_WITH_FP8 = pytest.mark.arch("gfx942", "gfx950")


def matrix_instructions(kernels):
    return {opcode for kernel in kernels for opcode in kernel.opcodes if re.match("v_(mfma|wmma)", opcode)}


@pytest.fixture
def solve(card, count_problem):
    def solve(spec, seed=0):
        problem = card.random(spec, seed)
        plan = unigemm.plan(problem, backend="triton", verify=True)
        assert_right(problem, plan(), lowered=bool(plan.steps))
        count_problem("triton")
        return plan

    return solve


@WITH_FP8
@pytest.mark.parametrize("activations", ["native", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "text",
    [
        "m=1 n=64 k=256 b=int4 d=float16",
        "m=16 n=130 k=384 b=int4 a_block=[1,-1] b_block=[128,1] d=bfloat16",
        "m=33 n=47 k=301 b=int4 a_scale=float32 b_block=[-1,1] d=float32 bias=float32 activation=silu",
        "m=67 n=65 k=200 b=uint4 b_block=[32,1] b_scale=float16 b_zero=int8 d=float16 c=float16",
        "m=5 n=33 k=130 batch=2 b=int4 b_block=[64,1] d=bfloat16 activation=relu",
    ],
)
def test_fp8_by_int4_is_fused_on_fp8_instructions(solve, card, launched, text, activations):
    a = card.hardware.fp8[0] if activations == "native" else activations
    plan = solve(GemmSpec.parse(f"a={a} {text}"))
    assert plan.kernel.startswith(f"portable {card.hardware.fp8[0]} ")
    assert not [step for step in plan.steps if " b " in step]
    if launched() is not None:
        used = matrix_instructions(launched())
        assert used
        assert all(opcode.endswith(("_fp8_fp8", "_f8f6f4")) for opcode in used)


@INSTINCT_WITH_FP8
@pytest.mark.parametrize(
    ("text", "tile"),
    [
        ("m=270 n=140 k=400 b_block=[-1,1]", "256x128x128"),
        ("m=140 n=150 k=400 a_block=[1,-1] b_block=[128,1]", "128x128x128"),
        ("m=32 n=40 k=1100 b_block=[128,1]", "32x32x128 by 4"),
    ],
)
def test_the_tiles_of_large_problems(solve, card, monkeypatch, text, tile):
    """A card of one compute unit gives a small problem the tile that a large one would get."""
    monkeypatch.setattr(find_device(card.device), "hardware", card.hardware._replace(units=1))
    plan = solve(GemmSpec.parse(f"a={card.hardware.fp8[0]} b=int4 d=float16 {text}"))
    assert plan.kernel.endswith(tile)


@pytest.mark.parametrize(
    ("text", "instruction"),
    [
        ("a=float16 b=uint4 b_block=[64,1] b_zero=int8 b_scale=float16", r"\d_?f16"),
        ("a=bfloat16 b=float4_e2m1fn b_block=[32,1]", "bf16"),
        ("a=int8 b=int4 a_block=[1,-1] b_block=[64,1] d=float32", "iu?8"),
        ("a=bfloat16 b=bfloat16:70,1 bias=bfloat16", "bf16"),
    ],
)
def test_other_products_use_their_matrix_instructions(solve, launched, text, instruction):
    solve(GemmSpec.parse(f"m=19 n=70 k=200 {text}"))
    if launched() is not None:
        (used,) = matrix_instructions(launched())
        assert re.search(instruction, used)


@WITH_FP8
@pytest.mark.parametrize("order", [1, -1])
def test_two_different_fp8_types_are_told_apart(solve, card, order):
    a, b = card.hardware.fp8[::order]
    solve(GemmSpec(19, 40, 96, a=a, b=b, b_block=(32, 1)))


@INSTINCT_WITH_FP8
@pytest.mark.parametrize("number", range(40))
def test_random_problem(solve, card, number):
    solve(small_spec(number, card), number)


@pytest.mark.parametrize("backend", ["triton", pytest.param("hipblaslt", marks=pytest.mark.hipblaslt)])
@pytest.mark.parametrize("b", ["int4", "float8_e4m3fn"])
def test_float16_overflows_to_infinity(card, b, backend):
    """A kernel that converts to fp8 runs in a mode in which the hardware would stop at 65504."""
    a = card.array(np.full((2, 128), [[448], [-448]]), "float8_e4m3fn")
    codes = np.full((128, 3), 7)
    weights = unigemm.Quantized(card.array(codes, "int8"), dtype=b) if b == "int4" else card.array(codes, b)
    result = unigemm.matmul(a, weights, out_dtype="float16", backend=backend, verify=False)
    assert host(result).tolist() == [[np.inf] * 3, [-np.inf] * 3]


@pytest.mark.parametrize("backend", ["triton", pytest.param("hipblaslt", marks=pytest.mark.hipblaslt)])
@pytest.mark.parametrize("b", ["same", "int4"])
@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_byte_keeps_its_value_on_every_card(card, dtype, b, backend):
    """Among them are NaN, infinity, negative zero, and the e4m3fn values above e4m3fnuz's largest."""
    values = np.arange(256, dtype=np.uint8).view(dtype)[:, None]
    one = card.array([[1]], dtype) if b == "same" else unigemm.Quantized(card.array([[1]], "int8"), dtype=b)
    result = unigemm.matmul(card.array(values), one, out_dtype="float32", backend=backend, verify=False)
    np.testing.assert_array_equal(host(result), host(values))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {"block": (1, -1)}) for dtype in FP8),
        ("float8_e4m3fn", {}),
        ("int8", {"block": (1, 32), "symmetric": False}),
        ("int4", {"block": (32, 1)}),
    ],
)
def test_quantizing_gives_what_the_cpu_gives(card, dtype, options):
    x = np.random.default_rng(0).standard_normal((67, 45)).astype("bfloat16")
    there, here = (unigemm.quantize(array, dtype, **options) for array in (card.array(x), x))
    np.testing.assert_array_equal(dequantized(there), dequantized(here))
    np.testing.assert_array_equal(host(there.dequantize()), host(here.dequantize()))
