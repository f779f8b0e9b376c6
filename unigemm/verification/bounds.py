"""How far a correct kernel's sums may be from the exact ones. docs/numerics.md gives the reasoning."""

import math
from typing import NamedTuple

from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.spec import GemmSpec

_FLOAT32_ULP = 2.0**-23
_FP8_ULP = 2.0**-13  # fp8 matrix units keep about 14 bits of a running sum
_FP8_RUN = 128  # terms between promotions to float32
_TF32_ULP = 2.0**-10
# Scaling, adding c and the bias, and dequantizing each round once more.
EXTRA_ROUNDINGS = 8


class SumError(NamedTuple):
    """Coefficients of the error of one sum of terms t."""

    worst: float  # times sum(|t|): no order of summation exceeds it
    usual: float  # times sqrt(sum(t**2)) + |sum(t)|: far beyond what independent roundings reach
    underflow: float  # absolute, for products too small for the accumulator
    a_underflow: float = 0.0  # times sum(|b|), for subnormals of a that are rounded to a narrower type
    b_underflow: float = 0.0  # times sum(|a|), likewise
    largest_b: float = math.inf  # beyond which such rounding overflows


def sum_error(spec: GemmSpec, *, tensor_cores: bool) -> SumError:
    """The error that `spec.precision` allows, on a device with or without matrix units."""
    k, a, fast = spec.k, spec.a.dtype, spec.precision == "fast"
    if spec.accumulator == "int32":
        return SumError(0.0, 0.0, 0.0)
    accumulator = DTYPES[spec.accumulator]
    ulp = 2.0 ** (1 - accumulator.digits)
    worst, usual = (k + EXTRA_ROUNDINGS) * ulp, (2 * math.sqrt(k) + EXTRA_ROUNDINGS) * ulp
    underflow, a_underflow, b_underflow = k * accumulator.tiniest / ulp, 0.0, 0.0
    if spec.accumulator == "float64":
        return SumError(worst, usual, underflow)

    if tensor_cores:
        if fast or "float32" not in (a, spec.b.dtype):
            usual += k * _FLOAT32_ULP / 8  # they truncate, so their error grows with k itself
        if a in FP8 and spec.b.dtype in (*FP8, *FOUR_BIT):
            worst += (k if fast else min(k, _FP8_RUN)) * _FP8_ULP
            usual += max(12, 2 * math.sqrt(k) * fast) * _FP8_ULP
        if fast:
            worst, usual = worst + 2 * _TF32_ULP, usual + 4 * _TF32_ULP
            a_underflow = b_underflow = accumulator.tiniest / ulp
    rounds_weights = a in ("float16", "bfloat16") or (fast and a in FP8 and spec.b.dtype in FOUR_BIT)
    largest_b = math.inf
    if rounds_weights and (spec.b_scale or not spec.right.exact_codes):
        largest_b = DTYPES[a].highest if a not in FP8 else math.inf
        half_ulp = 2.0 ** -DTYPES[a].digits
        worst, usual = worst + half_ulp, usual + 3 * half_ulp
        b_underflow += DTYPES[a].tiniest / 2 if a not in FP8 else 0.0
    return SumError(worst, usual, underflow, a_underflow, b_underflow, largest_b)
