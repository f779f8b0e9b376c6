"""Conversions between number formats, each exact or rounded once to nearest even.

A narrow float that the GPU has no instructions for arrives as uint8, and is converted with integer arithmetic.
"""

from typing import Any

import triton.language as tl

from unigemm_triton.kernels import jit


@tl.core.builtin  # type: ignore[untyped-decorator]
def _compiling_for_amd(_semantic: Any = None) -> tl.constexpr:
    """Triton's own `target_info` asks the GPU that is present, and there may be none."""
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@jit
def _decode_small_float(codes: tl.tensor, WIDTH: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """Moves the fields to where a float32 has them, then corrects the bias. That is right for subnormals too."""
    bits = codes.to(tl.uint32)
    magnitude = bits & ((1 << (WIDTH - 1)) - 1)
    moved = (magnitude << (23 - MANTISSA)) | (bits >> (WIDTH - 1) << 31)
    return moved.to(tl.float32, bitcast=True) * (2.0 ** (127 - BIAS))


@jit
def _encode_small_float(
    x: tl.tensor, WIDTH: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    # Adding a power of two whose last place is the target's makes the hardware do the rounding.
    rounder = ((exponent + 23 - MANTISSA) << 23).to(tl.float32, bitcast=True)
    steps = (magnitude + rounder).to(tl.int32, bitcast=True) - rounder.to(tl.int32, bitcast=True)
    sign = (x.to(tl.int32, bitcast=True) >> 31) & (1 << (WIDTH - 1))
    return (((exponent - (128 - BIAS)) << MANTISSA) + steps) | sign


@jit
def decode(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The values of stored elements of the unigemm dtype DTYPE, in some type that Triton can compute with."""
    if stored.dtype != tl.uint8 or DTYPE == "uint8":
        return stored
    elif DTYPE == "float4_e2m1fn":
        return _decode_small_float(stored, 4, 1, 1)
    elif DTYPE == "float8_e4m3fn":
        return tl.where((stored & 127) == 127, float("nan"), _decode_small_float(stored, 8, 3, 7))
    elif DTYPE == "float8_e5m2":
        return (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif DTYPE == "float8_e4m3fnuz":
        return tl.where(stored == 128, float("nan"), _decode_small_float(stored, 8, 3, 8))
    else:
        tl.static_assert(DTYPE == "float8_e5m2fnuz")
        return tl.where(stored == 128, float("nan"), _decode_small_float(stored, 8, 2, 16))


@jit
def widen(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`x` in the Triton type TYPE. Triton converts fp8 only to and from a few others, float32 among them."""
    if x.dtype == TYPE:
        return x
    elif TYPE.is_fp8() or (x.dtype.is_fp8() and TYPE != tl.float16):
        return x.to(tl.float32).to(TYPE)
    else:
        return x.to(TYPE)


@jit
def round_to_integer(x: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    """The nearest whole number within the limits, still as a float. NaN becomes 0."""
    limited = tl.where(x < LOWEST, LOWEST, tl.where(x > HIGHEST, HIGHEST, tl.where(x == x, x, 0)))
    ROUNDER: tl.constexpr = 1.5 * 2.0**x.dtype.fp_mantissa_width
    return (limited + ROUNDER) - ROUNDER


@jit
def _to_float32_odd(x: tl.tensor) -> tl.tensor:
    """Rounds float64 to odd, so that a second rounding to a narrower type is as good as a single one."""
    if x.dtype == tl.float64:
        narrow = x.to(tl.float32)
        back = narrow.to(tl.float64)
        bits = narrow.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
        return (bits | (back != x).to(tl.int32)).to(tl.float32, bitcast=True)
    else:
        return x


@jit
def _encode_without_negative_zero(codes: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, 128, tl.where(codes == 128, 0, codes))


@jit
def encode(x: tl.tensor, DTYPE: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """float32 or float64 as elements of the unigemm dtype DTYPE, in the Triton type STORED. Narrow types saturate."""
    if DTYPE == "float64" or DTYPE == "float32":
        result = x
    elif DTYPE == "int32":
        result = round_to_integer(x.to(tl.float64), -2147483648.0, 2147483647.0)
    elif DTYPE == "int8":
        result = round_to_integer(x, -128.0, 127.0)
    else:
        x = _to_float32_odd(x)
        if DTYPE == "float16" and _compiling_for_amd():
            # There, a kernel that converts to fp8 runs in a mode in which a finite overflow stops at 65504.
            result = tl.where(tl.abs(x) >= 65520.0, x * float("inf"), x)
        elif STORED.is_floating():
            result = x
        elif DTYPE == "float4_e2m1fn":
            result = _encode_small_float(tl.where(x == x, x, 0), 4, 1, 1, 6.0)
        elif DTYPE == "float8_e4m3fn":
            result = tl.where(x != x, 127, _encode_small_float(x, 8, 3, 7, 448.0))
        elif DTYPE == "float8_e5m2":
            result = tl.where(x != x, 127, _encode_small_float(x, 8, 2, 15, 57344.0))
        elif DTYPE == "float8_e4m3fnuz":
            result = _encode_without_negative_zero(_encode_small_float(x, 8, 3, 8, 240.0), x)
        else:
            tl.static_assert(DTYPE == "float8_e5m2fnuz")
            result = _encode_without_negative_zero(_encode_small_float(x, 8, 2, 16, 57344.0), x)
    return result.to(STORED)
