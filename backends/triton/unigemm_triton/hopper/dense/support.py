"""Which products the dense kernel takes as they are."""

import math
import re

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import FULL_ALIGNMENT, OperandSpec
from unigemm_triton.hopper.dense.variants import BOX_ROW_BYTES, WIDTH, Formats
from unigemm_triton.hopper.support import (
    FLOATS,
    LARGEST_INDEX,
    OPERANDS,
    as_one_matrix,
    holds_floats,
    stacks,
    suits_copy_engine,
    suits_staging,
)

_PART_TYPES = {2: "f16", 3: "bf16"}
# The k from which each way of splitting is as accurate as it must be. Native sums of fewer terms err less.
_LEAST_K = {2: 512, 3: 128}
_MOST_SPLIT_K = 1 << 18  # beyond which one block's parts outgrow the workspace


def _takes_fp8(lines: OperandSpec, shared_lines: int, hardware: Hardware) -> bool:
    """Of a, or of the transpose of b. A scale that varies along k must cover `shared_lines` lines."""
    values, scale, zero, (across, along), _ = lines
    if values.dtype not in hardware.fp8 or zero or not (stacks(values) and suits_copy_engine(as_one_matrix(values))):
        return False
    in_steps = along < 0 or (along % BOX_ROW_BYTES == 0 and (across < 0 or across % shared_lines == 0))
    return scale is None or (scale.dtype == "float32" and scale.alignment >= scale.itemsize and in_steps)


def _takes_epilogue(spec: GemmSpec) -> bool:
    floats = all(map(holds_floats, (spec.c, spec.bias, spec.d)))
    return floats and spec.d.strides[-1] == 1 and spec.out_scale is None and spec.out_factor == 1


def _part_counts(spec: GemmSpec, hardware: Hardware) -> list[int]:
    if _takes_fp8(spec.left, 1, hardware) and _takes_fp8(spec.right.T, WIDTH, hardware):
        return [1]
    if any(side.values.dtype != "float32" or side.scale or side.zero for side in (spec.left, spec.right)):
        return []
    if re.search(r"\bH20\b", hardware.model):  # its tensor cores are only about three times as quick as native float32
        return []
    allowed = (3,) if spec.precision == "full" else (2, 3)
    return [parts for parts in allowed if _LEAST_K[parts] <= spec.k <= _MOST_SPLIT_K]


def _scales_in_columns(spec: GemmSpec) -> bool:
    """Whether each step's scales of a are a run of whole, aligned vectors."""
    scale = spec.a_scale
    if scale is None or spec.a_block != (1, BOX_ROW_BYTES):
        return False
    return scale.column_major and scale.vectorizable and spec.m * scale.itemsize % FULL_ALIGNMENT == 0


def _formats(spec: GemmSpec, parts: int) -> Formats:
    d = spec.d
    a, b = (_PART_TYPES.get(parts) or OPERANDS[values.dtype] for values in (spec.a, spec.b))
    a_block, b_block = ((1, -1) if parts == 2 else side.scale and side.block for side in (spec.left, spec.right.T))
    c, bias = (array and FLOATS[array.dtype] for array in (spec.c, spec.bias))
    staged = parts == 1 and suits_staging(d)
    paired = math.gcd(spec.n, *d.strides[:-1], d.alignment // d.itemsize) % 2 == 0 and not staged
    copied = _scales_in_columns(spec)
    return Formats(a, b, parts, a_block, b_block, copied, c, bias, spec.activation, FLOATS[d.dtype], paired, staged)


def formats_for(spec: GemmSpec, hardware: Hardware) -> list[Formats]:
    """What the kernel must be compiled for, for each way in which it can take `spec`."""
    sizes = spec.batch * spec.m, spec.batch * spec.n, spec.k
    plain = len(spec.batch_shape) <= 1 and not spec.offsets and all(0 < size < LARGEST_INDEX for size in sizes)
    if hardware.arch != "sm_90" or not plain or not _takes_epilogue(spec):
        return []
    return [_formats(spec, parts) for parts in _part_counts(spec, hardware)]
