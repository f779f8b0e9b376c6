"""Specs for the tests of the Hopper dense kernel."""

from hopper_cases import FP8, H100

from unigemm import GemmSpec
from unigemm_triton.hopper.dense.support import formats_for
from unigemm_triton.hopper.dense.variants import variants_of

THREE, TWO = "hopper dense 3 x bf16 128x128 paired", "hopper dense 2 x f16 128x128 paired"
ROWS = {"a": FP8, "a_block": (1, -1), "b_block": (-1, 1), "d": "bfloat16"}
BLOCKS = {"a": FP8, "a_block": (1, 128), "b_block": (128, 128), "d": "bfloat16"}

# Between them they reach every branch that the formats choose in the kernels. Each is ragged along m, n and k.
FP8_SPECS = {
    "rows": GemmSpec(1700, 2056, 400, **ROWS),
    "blocks": GemmSpec(1699, 2056, 400, **BLOCKS, a_scale="float32:1,1700"),
    "blocks in columns": GemmSpec(3500, 2056, 1168, **BLOCKS, a_scale="float32:1,3504"),
    "batch in columns": GemmSpec(100, 140, 272, batch=5, **BLOCKS, a_scale="float32:300,1,100"),
    "row-major blocks": GemmSpec(3500, 2056, 1168, **BLOCKS),
    "spaced scales": GemmSpec(333, 136, 656, **BLOCKS, a_scale="float32:13,2@4"),
    "long k": GemmSpec(200, 136, 8400, **BLOCKS),
    "odd n": GemmSpec(70, 131, 1040, **ROWS | {"d": "float16:136,1"}, bias="float16", activation="relu"),
    "unaligned d": GemmSpec(333, 259, 144, **BLOCKS, a_scale="float32:1,333", c="float16", alpha=0.5, beta=-2),
    "e5m2": GemmSpec(200, 130, 48, a="float8_e5m2", b=FP8, a_scale="float32", d="float32", bias="bfloat16"),
    "long blocks": GemmSpec(300, 520, 784, **BLOCKS | {"a_block": (64, 256), "b_block": (-1, 1)}, activation="silu"),
    "blocks of b": GemmSpec(300, 520, 784, **BLOCKS | {"a_block": (1, -1), "b_block": (384, 256)}, c="bfloat16"),
    "batch": GemmSpec(100, 140, 272, batch=5, **BLOCKS, bias="float32", activation="gelu_tanh"),
    "shared a": GemmSpec(100, 140, 272, batch=3, **ROWS | {"a": f"{FP8}:0,272,1", "b": FP8}),
}
FLOAT32_SPECS = {
    "plain": GemmSpec(1700, 2050, 530),
    "transposed": GemmSpec(301, 259, 577, a="float32:1,301", b="float32:259,1", bias="float32", activation="silu"),
    "strided": GemmSpec(130, 70, 2100, a="float32:4201,2@4", c="float32:1,130", alpha=0.3, beta=2, d="bfloat16"),
    "batch": GemmSpec(100, 140, 520, batch=5),
    "shared a": GemmSpec(100, 140, 520, batch=3, a="float32:0,520,1"),
}


def variants(spec, hardware=H100):
    """Those that take `spec`, by name."""
    return {variant.name: variant for formats in formats_for(spec, hardware) for variant in variants_of(formats)}
