"""Which products the kernel takes as they are."""

from unigemm import GemmSpec
from unigemm.layout import ArraySpec, OperandSpec
from unigemm_triton.hopper.streamed.variants import Formats
from unigemm_triton.hopper.support import (
    FLOATS,
    LARGEST_INDEX,
    OPERANDS,
    as_one_matrix,
    has_contiguous_rows,
    holds_floats,
    stacks,
    suits_copy_engine,
    suits_staging,
)

_DEEPEST_GROUPED_STAGE = 128  # in 16-bit values


def weight_lines(spec: GemmSpec, row_major: bool) -> ArraySpec:
    """The weights, with the axis that is to be contiguous last."""
    return spec.b if row_major else spec.b.T


def _takes_weights(spec: GemmSpec, row_major: bool) -> bool:
    lines = weight_lines(spec, row_major)
    # The tensor cores transpose only 16-bit values. A stage beyond k would hold the next group's, perhaps a NaN.
    if row_major and (lines.itemsize == 1 or (spec.offsets and spec.k % _DEEPEST_GROUPED_STAGE)):
        return False
    return stacks(lines) and suits_copy_engine(as_one_matrix(lines))


def _scales_whole_rows(operand: OperandSpec) -> bool:
    return not operand.zero and holds_floats(operand.scale) and operand.block in ((1, -1), (-1, -1))


def formats_for(spec: GemmSpec) -> Formats | None:
    """What the kernel must be compiled for, if it can take `spec`."""
    a, b, d, offsets = spec.a, spec.b, spec.d, spec.offsets
    suits = (
        not spec.batch_shape
        and all(0 < size < LARGEST_INDEX for size in (spec.m, spec.n, spec.k))
        and {a.dtype, b.dtype} <= OPERANDS.keys()
        and (a.dtype == b.dtype or a.itemsize == b.itemsize == 1)
        and suits_copy_engine(a)
        and _scales_whole_rows(spec.left)
        and _scales_whole_rows(spec.right.T)
        and not (spec.c or spec.out_scale or spec.out_factor != 1)
        and holds_floats(spec.bias)
        and d.dtype in FLOATS
        and has_contiguous_rows(d)
        and (not offsets or (spec.groups and offsets.dtype == "int32" and has_contiguous_rows(offsets)))
    )
    row_major = next((choice for choice in (False, True) if suits and _takes_weights(spec, choice)), None)
    if row_major is None:
        return None
    token_scale, column_scale, bias = (x and FLOATS[x.dtype] for x in (spec.a_scale, spec.b_scale, spec.bias))
    return Formats(
        a=OPERANDS[a.dtype],
        b=OPERANDS[b.dtype],
        d=FLOATS[d.dtype],
        token_scale=token_scale,
        column_scale=column_scale,
        bias=bias,
        activation=spec.activation,
        row_major=row_major,
        grouped=bool(offsets),
        staged=bool(offsets) and suits_staging(d),
    )
