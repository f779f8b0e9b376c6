"""Seeded problems on hipBLASLt's own kernels, through the public interface."""

import itertools
import random

import pytest
from amd.small_specs import small_spec
from oracle import assert_right

import unigemm
from unigemm import GemmSpec

pytestmark = pytest.mark.hipblaslt

WITH_FP8 = pytest.mark.arch("gfx942", "gfx950", "gfx1201")


@pytest.fixture
def solve(card, launched, count_problem, request):
    """Runs a problem of ragged, seeded sizes, checks every element, and gives the rewrites that it took."""
    rng = random.Random(request.node.name + card.hardware.arch)

    def solve(spec, algo=None):
        if not isinstance(spec, GemmSpec):
            m, n, k = rng.randint(2, 70), rng.randint(2, 70), rng.randint(2, 140)
            fp8 = dict(zip(("e4m3", "e5m2"), card.hardware.fp8 or ("float8_e4m3fn", "float8_e5m2"), strict=True))
            spec = GemmSpec.parse(f"m={m} n={n} k={k} " + spec.format(**fp8))
        problem = card.random(spec, rng.getrandbits(32))
        plan = unigemm.plan(problem, backend="hipblaslt", algo=algo, verify=True)
        assert_right(problem, plan(), lowered=bool(plan.steps))
        assert launched() is None or any(kernel.name.startswith("Cijk_A") for kernel in launched())
        count_problem("hipblaslt")
        return [step.split(",")[0] for step in plan.steps]

    return solve


@pytest.mark.parametrize(("a", "b", "d"), list(itertools.product(("rows", "columns"), repeat=3)))
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8"])
def test_every_transpose_and_leading_dimension(solve, dtype, a, b, d):
    strides = {"rows": "143,1", "columns": "1,151"}
    result = "int32" if dtype == "int8" else dtype
    assert solve(f"a={dtype}:{strides[a]} b={dtype}:{strides[b]} d={result}:{strides[d]}") == []


@pytest.mark.parametrize(
    "text",
    [
        "batch=3 a=float16",
        "batch=3 a=float16:10007,141,1 b=float16:0,1,140",
        "batch=3 a=bfloat16:0,140,1 b=bfloat16 bias=bfloat16",
        "batch=2 a=float32 b=float32:0,70,1 c=float32:0,70,1 d=float32:5000,70,1",
        "batch=2 a=float64:0,1,70",
        "batch=3 a=int8:10007,140,1 b=int8:0,1,144",
        "batch=[2,2] a=float16",
    ],
)
def test_batches_and_broadcasts(solve, text):
    assert solve(text) == []


def test_a_batch_with_shared_weights_becomes_one_product(solve):
    assert solve("batch=3 a=float16 b=float16:0,1,140") == ["fold the batch into m"]


@pytest.mark.parametrize(
    "text",
    [
        "a=float64 c=float64 alpha=2 beta=-3",
        "a=float32 c=float32 alpha=0.3 beta=3 bias=float32",
        "a=float32 bias=float32 activation=gelu_tanh",
        "a=float32 activation=silu",
        "a=float32 precision=fast",
        "a=float16@2 b=float16@2 d=float16@2",
        "a=float16 c=float16 alpha=0.5 beta=-1 bias=float16 activation=gelu_tanh",
        "a=float16 bias=float32 activation=silu",
        "a=float16 d=float32 c=float32 out_scale=0.5",
        "a=float16 d=float32 bias=float16",
        "a=bfloat16 bias=bfloat16 activation=silu",
        "a=bfloat16 bias=float32 c=bfloat16 activation=gelu_tanh",
    ],
)
def test_fused_epilogues(solve, text):
    assert solve(text) == []


@WITH_FP8
@pytest.mark.parametrize(
    "text",
    [
        "a={e4m3} d=bfloat16",
        "a={e4m3}:1,70 b={e4m3}:70,1 d=float16",
        "a={e4m3} b={e5m2} d=float32",
        "a={e5m2} b={e4m3} a_scale=float32 d=float16",
        "a={e4m3} b_scale=float32 d=float32 bias=bfloat16",
        "a={e4m3} a_scale=float32 b_scale=float32 d=float16 bias=float16 activation=gelu_tanh",
        "a={e4m3} a_scale=float32 b_scale=float32 d=bfloat16 c=bfloat16 beta=0.5 precision=fast",
        "a={e4m3} a_scale=float32 b_scale=float32 out_scale=float32 d={e4m3}",
        "a={e4m3} out_scale=float32 d={e5m2} bias=float32 activation=silu",
        "a={e4m3} batch=2 a_scale=float32:0,0,0 b_scale=float32:0,0,0 d=bfloat16",
        "a={e4m3} a_block=[1,-1] b_block=[-1,1] d=bfloat16",
        "a={e4m3} a_block=[1,-1] b_block=[-1,1] d=bfloat16 bias=bfloat16 c=bfloat16",
    ],
)
def test_fp8_and_its_scales(solve, text):
    assert solve(text) == []


@WITH_FP8
def test_a_batch_with_row_and_column_scales_runs_a_matrix_at_a_time(solve, card):
    """The kernel is pinned, since at this size one launch and a rewrite are estimated to cost less."""
    spec = GemmSpec(20, 36, 70, batch=3, a=card.hardware.fp8[0], a_block=(1, -1), b_block=(-1, 1), d="bfloat16")
    (answer,) = (answer for answer in unigemm.explain(spec).answers if answer.backend == "hipblaslt")
    assert solve(spec, algo=answer.offered[0]) == []


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("a=float16:300,2", "copy a to aligned rows"),
        ("a=float16 b=bfloat16", "convert a to float32"),
        ("a=float16 activation=relu bias=float16", "finish d from float32 sums"),
        ("a=float16 c=float32 d=float16", "finish d from float32 sums"),
        ("a=float64 bias=float64 activation=gelu_tanh", "finish d from float64 sums"),
        ("a=int8 a_block=[1,-1] b_block=[-1,1] d=bfloat16", "finish d from int32 sums"),
        ("a=int8 c=int32", "finish d from int32 sums"),
        ("a=float16 b=uint4 b_block=[32,1] b_zero=int8 b_scale=float16", "dequantize b to float16"),
        ("a={e4m3} a_block=[1,-1] b_block=[-1,1] d=float16", "finish d from float32 sums"),
        ("a={e4m3} a_block=[1,32] b_block=[32,32] d=bfloat16", "dequantize a to float32"),
    ],
)
def test_what_the_library_lacks_is_lowered(solve, text, step):
    assert step in solve(text)


@pytest.mark.parametrize("text", ["d=float16", "d=bfloat16 a_block=[1,-1] b_block=[-1,1]", "d=float32 bias=float32"])
def test_4_bit_weights_are_widened_exactly(solve, card, text):
    wide = card.hardware.fp8[0] if card.hardware.fp8 else "float16"
    assert f"convert b to {wide}" in solve("a={e4m3} b=int4 " + text)


@pytest.mark.parametrize("number", range(40))
def test_random_problem(solve, card, number):
    solve(small_spec(number, card))
