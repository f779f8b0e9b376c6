"""Specs for the tests of the streamed kernel."""

from hopper_cases import FP8, H100

from unigemm import GemmSpec
from unigemm.layout import round_up
from unigemm_triton.hopper.streamed.schedule import schedules
from unigemm_triton.hopper.streamed.support import formats_for

SCALED = {"a": FP8, "a_block": (1, -1), "b_block": (-1, 1), "d": "bfloat16"}
KINDS = {"bf16": {}, "bf16 row-major": {"row_major": True}, "fp8": SCALED}
# Between them they reach every branch that the number formats choose in the kernel.
FORMATS = {
    "fp16 epilogue": {"a": "float16", "bias": "float16", "activation": "gelu_tanh", "alpha": 0.5},
    "fp16 row-major to float32": {"a": "float16", "row_major": True, "d": "float32", "bias": "bfloat16"},
    "fp8 narrow scales": SCALED
    | {"b": "float8_e5m2", "a_scale": "float16", "b_scale": "bfloat16", "activation": "silu"},
    "fp8 lines": SCALED | {"bias": "float32", "activation": "relu", "d": "float16"},
    "fp8 tensors": {"a": "float8_e5m2", "b": FP8, "a_scale": "float32", "b_scale": "float32", "d": "float32"},
}


def streamed_spec(m, n, k, a="bfloat16", b=None, row_major=False, groups=None, **changes):
    """A linear layer's product, whose operands have aligned lines whatever the sizes are."""
    pitch = round_up(n if row_major else k, 16)
    strides = [pitch * (k if row_major else n)] * bool(groups) + ([pitch, 1] if row_major else [1, pitch])
    weights = f"{b or a}:{','.join(map(str, strides))}"
    return GemmSpec(m, n, k, a=f"{a}:{round_up(k, 16)},1", b=weights, groups=groups, **changes)


def schedules_of(spec, hardware=H100):
    return schedules(spec, formats_for(spec), hardware)


def every_block(kind):
    """A ragged spec and a schedule for each shape of block. Those with k whole go through several items."""
    specs = [streamed_spec(m, 453, 4200, **KINDS[kind]) for m in (13, 29, 101)]
    specs += [streamed_spec(m, 17003, 300, **KINDS[kind]) for m in (13, 29, 101)]
    blocks = {schedule.variant.name: (spec, schedule) for spec in specs for schedule in schedules_of(spec)}
    grouped = streamed_spec(1500, 1000, 384, groups=20, **KINDS[kind])
    return blocks | {f"grouped {schedule.variant.name}": (grouped, schedule) for schedule in schedules_of(grouped)}
