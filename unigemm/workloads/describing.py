"""Short words for a spec, for the cells of a table."""

from unigemm.layout import WHOLE, OperandSpec
from unigemm.spec import GemmSpec

_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float4_e2m1fn": "fp4"}


def short_dtype(dtype: str) -> str:
    return _SHORT.get(dtype, dtype.removeprefix("float8_").removesuffix("fn"))


def sizes(spec: GemmSpec) -> str:
    """As 16x4096x4096, after any batch."""
    return f"{spec.batch} of " * (spec.batch != 1) + f"{spec.m}x{spec.n}x{spec.k}"


def _operand(operand: OperandSpec, block: tuple[int, int]) -> str:
    """`block` is that of the operand as [rows, k]."""
    name = short_dtype(operand.values.dtype)
    if not operand.scale or block == WHOLE:
        return name
    return f"{name}/{block[1]}" if block[1] > 0 else f"{name}/row"


def _signature(a: str, b: str, d: str) -> str:
    return (a if a == b else f"{a} x {b}") + f" to {d}" * (not a == b == d)


def dtypes(spec: GemmSpec) -> str:
    """As "bf16", or "e4m3 x int4 to bf16"."""
    return _signature(*(short_dtype(array.dtype) for array in (spec.a, spec.b, spec.d)))


def weights(spec: GemmSpec) -> str:
    """As "int4/128"."""
    return _operand(spec.right, spec.right.T.block)


def types(spec: GemmSpec) -> str:
    """As "bf16", or "e4m3/row x int4/128 to bf16", where a scale covers a row, or 128 values along k."""
    return _signature(_operand(spec.left, spec.a_block), weights(spec), short_dtype(spec.d.dtype))


def details(spec: GemmSpec) -> str:
    """What else tells it from a plain linear layer."""
    layouts = [
        "a by columns" * (spec.a.column_major and min(spec.m, spec.k) > 1),
        "b by rows" * (not spec.b.column_major and min(spec.n, spec.k) > 1),
    ]
    epilogue = [f"alpha {spec.alpha:g}" * (spec.alpha != 1), "c" * bool(spec.c), "bias" * bool(spec.bias)]
    precision = spec.precision * (spec.precision != "full")
    groups = spec.offsets and f"{spec.groups} groups"
    return ", ".join(filter(None, [groups, *layouts, *epilogue, spec.activation, precision]))


def summary(spec: GemmSpec) -> str:
    """Sizes, types and details in one phrase."""
    return " ".join(filter(None, [sizes(spec), types(spec), details(spec) and f"({details(spec)})"]))
