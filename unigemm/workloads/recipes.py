"""The types of a linear layer, for sources that give only its sizes."""

from typing import Any

from unigemm.blas import with_vendor_scales
from unigemm.dtypes import FP8, WIDE_FLOATS
from unigemm.layout import WHOLE, Block
from unigemm.spec import GemmSpec
from unigemm.workloads.text import one_of

Recipe = dict[str, Any]  # arguments of a GemmSpec

DEFAULT_DTYPE = "bfloat16"
E4M3 = "float8_e4m3fn"
PER_ROW: Block = (1, -1)
PER_COLUMN: Block = (-1, 1)

# Every name by which a person, PyTorch or hipblaslt-bench calls a type.
DTYPE_NAMES = {
    spelling: dtype
    for dtype, spellings in {
        "float64": "fp64 f64 f64_r double",
        "float32": "fp32 f32 f32_r float",
        "float16": "fp16 f16 f16_r half",
        "bfloat16": "bf16 bf16_r",
        E4M3: "fp8 f8_r e4m3",
        "float8_e5m2": "bf8_r e5m2",
        "float8_e4m3fnuz": "f8_fnuz_r",
        "float8_e5m2fnuz": "bf8_fnuz_r",
        "int8": "i8 i8_r",
        "int32": "i32 i32_r",
        "int4": "",
        "uint4": "",
        "float4_e2m1fn": "f4_r",
    }.items()
    for spelling in (dtype, *spellings.split())
}


def scaled(dtype: str, wide: str, a_block: Block = WHOLE, b_block: Block = WHOLE) -> Recipe:
    """Both operands in 8 bits."""
    return {"a": dtype, "a_block": a_block, "b": dtype, "b_block": b_block, "d": wide}


def weights_only(dtype: str, wide: str, block: Block, *, zero: bool = False) -> Recipe:
    """Narrow weights, with activations and scales in `wide`."""
    weights = {"b": "uint4", "b_zero": "uint8"} if zero else {"b": dtype}
    return {"a": wide, **weights, "b_block": block, "b_scale": wide, "d": wide}


def named_recipe(name: str, wide: str = DEFAULT_DTYPE) -> Recipe:
    """What `--dtype` means."""
    recipes: dict[str, Recipe] = {dtype: {"a": dtype} for dtype in (*WIDE_FLOATS, "int8")}
    recipes |= {dtype: scaled(dtype, wide) for dtype in FP8}
    recipes["int4"] = recipes["w4a16"] = weights_only("int4", wide, (128, 1))
    recipes["w4a8"] = recipes["int4"] | {"a": E4M3, "a_block": PER_ROW}
    plain = DTYPE_NAMES.get(name.lower().removeprefix("torch."), name)
    return one_of("dtype", plain, recipes)


def linear(m: int, n: int, k: int, recipe: Recipe, **more: Any) -> GemmSpec:
    """`m` tokens through a layer whose weight is [n, k]."""
    return with_vendor_scales(GemmSpec(m, n, k, **recipe | more))
