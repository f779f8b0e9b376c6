"""The one table of element types."""

import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unigemm.errors import InvalidProblem


class Dtype(NamedTuple):
    """What an element type can hold."""

    numpy: np.dtype[Any]
    bits: int
    integer: bool
    digits: int  # of the significand, the hidden one included
    lowest: float
    highest: float
    tiniest: float  # the smallest value above zero
    has_infinity: bool


def _float(scalar: Any, *, has_infinity: bool = True) -> Dtype:
    info = ml_dtypes.finfo(scalar)
    limits = float(info.min), float(info.max), float(info.smallest_subnormal)
    return Dtype(np.dtype(scalar), info.bits, False, info.nmant + 1, *limits, has_infinity)


def _integer(scalar: Any) -> Dtype:
    info = ml_dtypes.iinfo(scalar)
    # A 4-bit code less its zero point reaches 16, signed or not.
    digits = 4 if info.bits == 4 else int(info.max).bit_length()
    return Dtype(np.dtype(scalar), info.bits, True, digits, info.min, info.max, 1, False)


WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FOUR_BIT = ("int4", "uint4", "float4_e2m1fn")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
OPERANDS = (*WIDE_FLOATS, *FP8, "int8")
RESULTS = (*OPERANDS, "int32")

DTYPES: dict[str, Dtype] = {
    **{name: _float(np.dtype(name).type) for name in WIDE_FLOATS},
    **{name: _float(np.dtype(name).type, has_infinity=name == "float8_e5m2") for name in (*FP8, "float4_e2m1fn")},
    **{name: _integer(np.dtype(name).type) for name in (*INTEGERS, "int4", "uint4")},
}


def dtype_name(dtype: object, operand: str, allowed: Collection[str]) -> str:
    """The NumPy name of a dtype given by name or as any library's object, which must be among `allowed`."""
    if isinstance(dtype, np.dtype):
        name = dtype.name
    else:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in allowed:
        raise InvalidProblem(f"{operand} has dtype {name}, which is not supported there; use {', '.join(allowed)}")
    return name


def is_number(value: object) -> bool:
    """Whether `value` is a real scalar. Those of ml_dtypes do not say so themselves."""
    return isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype.name in DTYPES)


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    to, of = DTYPES[wide], DTYPES[narrow]
    if to.integer and not of.integer:
        return False
    in_range = to.lowest <= of.lowest and to.highest >= of.highest and to.tiniest <= of.tiniest
    return in_range and to.digits >= of.digits and to.has_infinity >= of.has_infinity


def saturates(name: str) -> bool:
    """Whether results beyond the type's range become its largest value, rather than infinity."""
    return name not in WIDE_FLOATS


def default_result(a: str, b: str, c: str | None, *, plain: bool, origin: str | None = None) -> str:
    """The result dtype when none is asked for.

    `plain` says that there is no scaling and no epilogue; `origin` is the dtype that `a` was quantized from.
    """
    if plain and a == b == "int8" and c in (None, "int32"):
        return "int32"
    floats = [name for name in (a, b, c) if name in WIDE_FLOATS]
    if not floats:
        return origin or "float32"
    return next(wide for wide in WIDE_FLOATS if all(holds(wide, name) for name in floats if name))


def symmetric_top(name: str) -> float:
    """What symmetric quantization maps the largest magnitude to. uint4 counts from a zero point of 8."""
    return float(DTYPES["int4" if name == "uint4" else name].highest)


def least_scale(name: str) -> float:
    """The smallest scale that quantization gives in this dtype: above 0, and normal as a float32."""
    return max(DTYPES[name].tiniest, 2.0**-126)
