"""Which weights get the Hopper packing, and which products its kernel takes as they are."""

import math

from unigemm import GemmSpec, Refusal
from unigemm.device import Hardware
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, OperandSpec, broadcasts, ceil_div
from unigemm_triton.hopper.variants import STEP, TILE_COLUMNS, Formats, Output, Record

PACKING = "hopper"
FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
OPERANDS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float16": "f16", "bfloat16": "bf16"}
_LEAST_GROUP = 32  # one fp8 instruction sums this much of k
LARGEST_INDEX = 2**31 - 2**20  # the kernel's are 32-bit, and a block reaches past the end


def record_for(weights: OperandSpec, hardware: Hardware) -> Record | None:
    """The format of these weights in the packing, or None if they stay portable."""
    values, scale, zero, (rows, _), _ = weights
    group = STEP if rows < 0 or not (scale or zero) else math.gcd(rows, STEP)
    suits = (
        hardware.arch == "sm_90"
        and values.dtype in ("int4", "uint4")
        and values.size > 0
        and max(values.shape[-2:]) < LARGEST_INDEX
        and all(broadcasts(grid.distinct_shape[:-2], values.distinct_shape[:-2]) for grid in (scale, zero) if grid)
        and group >= _LEAST_GROUP
        and (scale is None or scale.dtype in FLOATS)
        and weights.exact_codes
    )
    if not suits:
        return None
    fixed_zero = None if zero else 8 * (values.dtype == "int4")
    return Record(FLOATS[scale.dtype if scale else "bfloat16"], group, fixed_zero, rows < 0 or scale is None)


def packed_bytes(n: int, k: int, record: Record) -> int:
    """The size of a [k, n] matrix in the packing."""
    return ceil_div(n, TILE_COLUMNS) * (ceil_div(k, STEP) * record.nbytes + TILE_COLUMNS * record.folds)


def matrix_count(weights: OperandSpec) -> int:
    """How many matrices are stored."""
    return math.prod(weights.values.distinct_shape[:-2])


def as_one_matrix(array: ArraySpec) -> ArraySpec:
    """The matrix whose rows are those of a whole batch, and any between them. `stacks` says whether there is one."""
    (*batch, rows, cols), (*outer, pitch, step) = array.shape, array.strides
    pitch = pitch if rows > 1 else math.gcd(*outer)
    rows += sum((size - 1) * (stride // pitch) for size, stride in zip(batch, outer, strict=True) if pitch)
    return ArraySpec(array.dtype, (rows, cols), (pitch, step), array.alignment)


def stacks(array: ArraySpec) -> bool:
    """Whether each matrix of a batch starts a whole number of rows after the first."""
    whole = as_one_matrix(array)
    pitch = whole.strides[0]
    steps_by_rows = all(stride > 0 < pitch and stride % pitch == 0 for stride in array.strides[:-2] if stride)
    return steps_by_rows and whole.shape[0] < LARGEST_INDEX


def has_contiguous_rows(array: ArraySpec) -> bool:
    return (array.strides[-1] == 1 or array.shape[-1] == 1) and array.alignment >= array.itemsize


def suits_copy_engine(array: ArraySpec) -> bool:
    """Whether a matrix has contiguous rows that start fully aligned and in order."""
    (rows, cols), pitch = array.shape, array.strides[0]
    in_order = rows == 1 or (cols <= pitch < LARGEST_INDEX and pitch * array.itemsize % FULL_ALIGNMENT == 0)
    return has_contiguous_rows(array) and array.alignment == FULL_ALIGNMENT and in_order


def holds_floats(array: ArraySpec | None) -> bool:
    """Whether an epilogue can read or write the array, if there is one."""
    return array is None or (array.dtype in FLOATS and array.alignment >= array.itemsize)


def suits_staging(d: ArraySpec) -> bool:
    """Whether a result can go out through shared memory, in the whole 16-bit vectors that the copy engine writes."""
    return len(d.shape) == 2 and d.itemsize == 2 and 2 * d.shape[1] % FULL_ALIGNMENT == 0 and suits_copy_engine(d)


def _token_scale(spec: GemmSpec) -> str | Refusal | None:
    scale = spec.a_scale
    if scale is None:
        return None
    if scale.dtype == "float32" and scale.alignment >= scale.itemsize:
        if not any(scale.strides[-2:]):
            return "tensor" if spec.m > 1 else "row"  # one row then shares the kernel of a few
        if spec.a_block == (1, -1) and scale.strides[-2] == 1:
            return "row"
    return Refusal("the Hopper kernel scales a by one float32, or by one for each row")


def formats_for(spec: GemmSpec, record: Record) -> Formats | Refusal:
    """What the kernel must be compiled for, or why it cannot take `spec`."""
    d, bias = spec.d, spec.bias
    if not 0 < spec.batch * spec.m < LARGEST_INDEX:
        return Refusal("the Hopper kernel takes 1 to about 2**31 rows")
    if spec.offsets and (spec.offsets.dtype != "int32" or not has_contiguous_rows(spec.offsets)):
        return Refusal("the Hopper kernel needs offsets as contiguous int32")
    if spec.a.dtype not in OPERANDS or spec.a_zero:
        return Refusal(f"the Hopper kernel takes {', '.join(OPERANDS)} activations without zero points")
    if not (stacks(spec.a) and suits_copy_engine(as_one_matrix(spec.a))):
        return Refusal("the Hopper kernel needs the rows of a contiguous and aligned to 16 bytes")
    if spec.c or spec.out_scale or spec.out_factor != 1:
        return Refusal("the Hopper kernel fuses neither c nor out_scale")
    if not all(array.dtype in FLOATS and has_contiguous_rows(array) for array in (d, bias) if array):
        return Refusal(f"the Hopper kernel needs d and bias in contiguous rows of {', '.join(FLOATS)}")
    if abs(d.strides[-2]) * d.itemsize > LARGEST_INDEX:
        return Refusal("the Hopper kernel needs the rows of d less than 2 GiB apart")
    token_scale = _token_scale(spec)
    if isinstance(token_scale, Refusal):
        return token_scale
    paired = math.gcd(spec.n, *d.strides[:-1]) % 2 == d.alignment % (2 * d.itemsize) == 0
    output = Output(FLOATS[d.dtype], token_scale, bias and FLOATS[bias.dtype], spec.activation, paired)
    fast = spec.precision == "fast" and spec.a.itemsize == 1 and (record.by_column or record.folds)
    return Formats(a=OPERANDS[spec.a.dtype], record=record, output=output, fast=fast)
