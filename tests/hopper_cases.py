"""Specs for the tests of the Hopper int4 kernel."""

import functools

import unigemm
from unigemm import GemmSpec
from unigemm.layout import ArraySpec
from unigemm_cublaslt.hardware import TYPICAL_CARDS
from unigemm_triton.hopper.choice import schedules
from unigemm_triton.hopper.support import formats_for, record_for

FP8 = "float8_e4m3fn"
H100 = next(card for card in TYPICAL_CARDS if card.arch == "sm_90")


def int4_spec(m, n, k, a=FP8, group=128, **changes):
    """A linear layer's product, with aligned rows of `a` whatever k is."""
    row_scales = {"a_block": (1, -1)} if a.startswith("float8") else {}
    usual = {"b": "int4", "b_block": group and (group, 1), "b_scale": group and "bfloat16", "d": "bfloat16"}
    return GemmSpec(m, n, k, a=f"{a}:{-(-k // 16) * 16},1", **(row_scales | usual | changes))


def stacked_spec(batch, m, n, k, a=FP8, **changes):
    """A batch in which each product has its own weights."""
    spec = int4_spec(m, n, k, a, **changes)
    own = {role: ArraySpec.dense(array.dtype, (*batch, *array.shape)) for role, array in spec.arrays.items()}
    own |= {"a": ArraySpec.dense(a, (*batch, m, k), pad=16), "b": ArraySpec.packed(spec.b.dtype, (*batch, k, n))}
    return spec.replace(**own | {"bias": spec.bias and spec.bias.broadcast_to((*batch, 1, n))})


def schedules_of(spec, hardware=H100):
    return schedules(spec, formats_for(spec, record_for(spec.right, hardware)), hardware)


def native_plan(problem, algo=None):
    plan = unigemm.plan(problem, backend="triton", algo=algo, verify=False)
    assert plan.kernel.startswith("hopper") and not plan.steps
    return plan


@functools.cache
def every_block(a):
    """A ragged spec and a schedule for each shape of block. The largest has blocks that go through several items."""
    found = {}
    for m, n in (13, 456), (29, 456), (101, 456), (1100, 3064):
        spec = int4_spec(m, n, 1100, a)
        found |= {each.variant.name: (spec, each) for each in schedules_of(spec)}
    return found


# Between them they reach every branch that the number formats choose in the kernel.
FORMATS = {
    "fp8 group 32 zeros": {"group": 32, "b": "uint4", "b_zero": "int8", "b_scale": "float16", "d": "float32"},
    "fp8 group 64": {"group": 64, "b_scale": "float32", "bias": "bfloat16", "activation": "gelu_tanh", "alpha": 0.5},
    "fp8 columns": {"group": -1, "b_scale": "float32", "d": "float16", "bias": "float32", "activation": "relu"},
    "fp8 folded": {"precision": "fast"},
    "e5m2 folded group 32": {
        "a": "float8_e5m2",
        "group": 32,
        "b_scale": "float32",
        "precision": "fast",
        "d": "float32",
    },
    "fp8 columns fast": {"group": -1, "precision": "fast", "a_block": (-1, -1)},
    "e5m2 unsigned": {"a": "float8_e5m2", "group": None, "b": "uint4", "a_block": None, "d": "float32"},
    "fp16 zeros": {"a": "float16", "b_zero": "int8", "b_scale": "float16", "d": "float16", "bias": "float16"},
    "fp16 other scales": {"a": "float16", "group": 256, "activation": "silu", "d": "float32"},
    "bf16 group 32 zeros": {"a": "bfloat16", "group": 32, "b": "uint4", "b_zero": "int8"},
    "bf16 other scales": {"a": "bfloat16", "group": 64, "b_scale": "float32", "d": "float32"},
    "bf16 columns": {"a": "bfloat16", "group": -1},
}
