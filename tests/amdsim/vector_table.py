"""What each vector arithmetic instruction computes, on arrays that hold one value for each lane.

A signature names the types of the results and the sources. `mask` is one bit for each lane, and `old` is the
destination's value before the instruction. Opcodes on one row are the names that different generations use.
"""

import operator

import ml_dtypes
import numpy as np

from .operands import by_opcode


def fma(a, b, c):
    wide = np.longdouble if a.dtype == np.float64 else np.float64
    return a.astype(wide) * b + c


def _wide(a):
    return a.astype(np.int64)


def _with_carry(total):
    return total, total >> 32 != 0


def _low24(a):
    """The low 24 bits, extended as the type's sign asks."""
    return a << 8 >> 8


def _field(a, first, width):
    first, width = first & 31, width & 31
    sign = (a.dtype.kind == "i") * (1 << _wide(width) >> 1)
    return (_wide(a) >> first & (1 << _wide(width)) - 1 ^ sign) - sign


def _to_integer(dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.clip(np.nan_to_num(a.astype(np.float64)), limits.min, limits.max)


def _leading_zeros(a):
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(np.float64))[1])


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of an odd byte, 12 gives 0x00 and the rest 0xFF."""
    data = np.stack([low, high], axis=1).view(np.uint8)
    constants = np.broadcast_to(np.uint8([0x00, 0xFF]), (len(data), 2))
    choices = np.hstack([data, (data[:, 1::2] >> 7) * np.uint8(0xFF), constants])
    index = np.minimum(np.ascontiguousarray(selectors).view(np.uint8).reshape(-1, 4), 13)
    return np.take_along_axis(choices, index, axis=1).view(np.uint32)[:, 0]


def _pack(dtype):
    return lambda low, high: np.stack([low, high], axis=1).astype(dtype).view(np.uint32)[:, 0]


def _dot_of_pairs(a, b, c):
    return (a.view(np.float16).astype(np.float64) * b.view(np.float16)).reshape(-1, 2).sum(axis=1) + c


def _median(a, b, c):
    """With a NaN among them, the hardware gives the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def _in_class(a, classes):
    """Bits 0 to 9 ask for: signalling NaN, quiet NaN, then -inf, -normal, -subnormal, -0 and their mirror images."""
    info, size = np.finfo(a.dtype), np.abs(a)
    rank = (size > 0).astype(np.uint32) + (size >= info.smallest_normal) + np.isinf(a)
    quiet = a.view(f"u{a.itemsize}") >> info.nmant - 1 & 1
    return classes >> np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - rank, 6 + rank)) & 1 != 0


def _integers(bits):
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    return {
        f"{u} <- {u}": {f"v_mov_{b}": np.copy, f"v_not_{b}": operator.inv},
        f"{u} <- {u} {u}": {
            f"v_add_{u} v_add_nc_{u}": operator.add,
            f"v_sub_{u} v_sub_nc_{u}": operator.sub,
            f"v_subrev_{u} v_subrev_nc_{u}": lambda a, b: b - a,
            f"v_mul_lo_{u}": operator.mul,
            f"v_and_{b}": operator.and_,
            f"v_or_{b}": operator.or_,
            f"v_xor_{b}": operator.xor,
            f"v_xnor_{b}": lambda a, b: ~(a ^ b),
            f"v_lshlrev_{b}": lambda count, a: a << (count & bits - 1),
            f"v_lshrrev_{b}": lambda count, a: a >> (count & bits - 1),
        },
        f"{i} <- {i} {i}": {
            f"v_add_{i} v_add_nc_{i}": operator.add,
            f"v_sub_{i} v_sub_nc_{i}": operator.sub,
            f"v_ashrrev_{i}": lambda count, a: a >> (count & bits - 1),
        },
    }


def _orderings(t):
    return {
        f"{t} <- {t} {t}": {f"v_min_{t} v_min_num_{t}": np.fmin, f"v_max_{t} v_max_num_{t}": np.fmax},
        f"{t} <- {t} {t} {t}": {
            f"v_min3_{t} v_min3_num_{t}": lambda a, b, c: np.fmin(np.fmin(a, b), c),
            f"v_max3_{t} v_max3_num_{t}": lambda a, b, c: np.fmax(np.fmax(a, b), c),
            f"v_minmax_{t} v_minmax_num_{t}": lambda a, b, c: np.fmax(np.fmin(a, b), c),
            f"v_maxmin_{t} v_maxmin_num_{t}": lambda a, b, c: np.fmin(np.fmax(a, b), c),
            f"v_med3_{t} v_med3_num_{t}": _median,
        },
    }


def _floats(t):
    return {
        f"{t} <- {t}": {
            f"v_rcp_{t} v_rcp_iflag_{t}": np.reciprocal,
            f"v_exp_{t}": np.exp2,
            f"v_log_{t}": np.log2,
            f"v_rndne_{t}": np.rint,
            f"v_trunc_{t}": np.trunc,
            f"v_floor_{t}": np.floor,
            f"v_ceil_{t}": np.ceil,
        },
        f"{t} <- {t} {t}": {
            f"v_add_{t}": operator.add,
            f"v_sub_{t}": operator.sub,
            f"v_subrev_{t}": lambda a, b: b - a,
            f"v_mul_{t}": operator.mul,
            f"v_minimum_{t}": np.minimum,
            f"v_maximum_{t}": np.maximum,
        },
        f"{t} <- {t} i32": {f"v_ldexp_{t}": np.ldexp},
        f"{t} <- {t} {t} old": {f"v_fmac_{t}": fma},
        f"{t} <- {t} {t} {t}": {
            f"v_fma_{t} v_fmaak_{t} v_fmamk_{t}": fma,
            f"v_minimum3_{t}": lambda a, b, c: np.minimum(np.minimum(a, b), c),
            f"v_maximum3_{t}": lambda a, b, c: np.maximum(np.maximum(a, b), c),
            # The compiler's division sequence ends here with the correctly rounded quotient, so the scaling in
            # its earlier steps is not modelled.
            f"v_div_fixup_{t}": lambda estimate, denominator, numerator: numerator / denominator,
            f"v_div_fmas_{t}": fma,
        },
        f"{t} mask <- {t} {t} {t}": {f"v_div_scale_{t}": lambda a, b, c: (a.copy(), np.zeros(len(a), bool))},
        f"mask <- {t} u32": {f"v_cmp_class_{t}": _in_class},
    }


def _comparisons(t):
    tests = {"eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
    if t.startswith("f"):
        tests |= {"lg": lambda a, b: (a < b) | (a > b)}
        tests |= {f"n{name}": lambda a, b, test=test: ~test(a, b) for name, test in tests.items()}
        tests |= {"o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}
    else:
        tests |= {"ne": operator.ne}
    return {f"mask <- {t} {t}": {f"v_cmp_{name}_{t}": test for name, test in tests.items()}}


INTEGER = {
    "u32 <- u32": {
        "v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32": np.copy,
        "v_bfrev_b32": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
        "v_ffbh_u32 v_clz_i32_u32": _leading_zeros,
    },
    "u32 <- i32": {"v_ffbh_i32 v_cls_i32": lambda a: _leading_zeros(np.maximum(a, ~a))},
    "u32 <- u32 u32": {
        "v_mul_hi_u32": lambda a, b: a.astype(np.uint64) * b >> 32,
        "v_mul_u32_u24": lambda a, b: _low24(a) * _low24(b),
        "v_mul_hi_u32_u24": lambda a, b: _wide(_low24(a)) * _low24(b) >> 32,
    },
    "i32 <- i32 i32": {
        "v_mul_hi_i32": lambda a, b: _wide(a) * b >> 32,
        "v_mul_i32_i24": lambda a, b: _low24(a) * _low24(b),
        "v_mul_hi_i32_i24": lambda a, b: _wide(_low24(a)) * _low24(b) >> 32,
    },
    "u32 <- u32 u32 u32": {
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_or3_b32": lambda a, b, c: a | b | c,
        "v_xor3_b32": lambda a, b, c: a ^ b ^ c,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_add_lshl_u32": lambda a, b, count: a + b << (count & 31),
        "v_lshl_add_u32": lambda a, count, c: (a << (count & 31)) + c,
        "v_lshl_or_b32": lambda a, count, c: a << (count & 31) | c,
        "v_mad_u32_u24": lambda a, b, c: _low24(a) * _low24(b) + c,
        "v_bfe_u32": _field,
        "v_bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "v_alignbit_b32": lambda high, low, count: (high.astype(np.uint64) << 32 | low) >> (count & 31),
        "v_perm_b32": _permute_bytes,
    },
    "i32 <- i32 i32 i32": {"v_bfe_i32": _field, "v_mad_i32_i24": lambda a, b, c: _low24(a) * _low24(b) + c},
    "u16 <- u16 u16 u16": {"v_mad_u16 v_mad_legacy_u16": lambda a, b, c: a * b + c},
    "u32 mask <- u32 u32": {
        "v_add_co_u32": lambda a, b: _with_carry(_wide(a) + b),
        "v_sub_co_u32": lambda a, b: _with_carry(_wide(a) - b),
        "v_subrev_co_u32": lambda a, b: _with_carry(_wide(b) - a),
    },
    "u32 mask <- u32 u32 mask": {
        "v_addc_co_u32 v_add_co_ci_u32": lambda a, b, carry: _with_carry(_wide(a) + b + carry),
        "v_subb_co_u32 v_sub_co_ci_u32": lambda a, b, borrow: _with_carry(_wide(a) - b - borrow),
        "v_subbrev_co_u32 v_subrev_co_ci_u32": lambda a, b, borrow: _with_carry(_wide(b) - a - borrow),
    },
    "u64 <- u64": {"v_mov_b64": np.copy},
    "u64 <- u32 u64": {
        "v_lshlrev_b64": lambda count, a: a << (count & 63),
        "v_lshrrev_b64": lambda count, a: a >> (count & 63),
    },
    "i64 <- i32 i64": {"v_ashrrev_i64": lambda count, a: a >> (count & 63)},
    "u64 <- u64 u32 u64": {"v_lshl_add_u64": lambda a, count, c: (a << (count & 7)) + c},
    "u64 mask <- u32 u32 u64": {
        "v_mad_u64_u32 v_mad_co_u64_u32": lambda a, b, c: (total := a.astype(np.uint64) * b + c, total < c),
    },
    # The mask is bit 64 of the sum, which is its sign.
    "i64 mask <- i32 i32 i64": {
        "v_mad_i64_i32 v_mad_co_i64_i32": lambda a, b, c: (_wide(a) * b + c, fma(a.astype(np.float64), b, c) < 0),
    },
    # Typed as floats because these take the modifiers for sign and absolute value.
    "f32 <- f32 f32 mask": {"v_cndmask_b32": lambda a, b, mask: np.where(mask, b, a)},
    "f16 <- f16 f16 mask": {"v_cndmask_b16": lambda a, b, mask: np.where(mask, b, a)},
}

NUMBERS = ("f16", "f32", "f64", "i16", "u16", "i32", "u32")
# The result is cast to its type when it is written, so most conversions have nothing to compute.
CONVERSIONS = {
    f"{to} <- {source}": {
        f"v_cvt_{to}_{source}": np.copy if to[0] == "f" else _to_integer(f"{to[0]}{int(to[1:]) // 8}")
    }
    for to in NUMBERS
    for source in NUMBERS
    if "f" in to + source
}
# Unlike the fused forms, these round the product.
UNFUSED = {
    "f32 <- f32 f32 old": {"v_mac_f32": lambda a, b, c: a * b + c},
    "f32 <- f32 f32 f32": {"v_mad_f32 v_madmk_f32 v_madak_f32": lambda a, b, c: a * b + c},
}
PACKING = {
    "f32 <- u32 u32 f32": {"v_dot2_f32_f16": _dot_of_pairs},
    "f32 <- u32 u32 old": {"v_dot2c_f32_f16": _dot_of_pairs},
    "f32 <- u32": {f"v_cvt_f32_ubyte{i}": lambda a, i=i: a >> 8 * i & 0xFF for i in range(4)},
    "f32 <- i32": {"v_cvt_off_f32_i4": lambda a: (a << 28 >> 28) / 16},
    "u32 <- f16 f16": {"v_pack_b32_f16": _pack(np.float16)},
    "u32 <- f32 f32": {"v_cvt_pk_bf16_f32": _pack(ml_dtypes.bfloat16)},
}

OPERATIONS = by_opcode(
    INTEGER,
    CONVERSIONS,
    UNFUSED,
    PACKING,
    *map(_integers, (16, 32)),
    *map(_floats, ("f16", "f32", "f64")),
    *map(_orderings, NUMBERS),
    *map(_comparisons, (*NUMBERS, "i64", "u64")),
)
