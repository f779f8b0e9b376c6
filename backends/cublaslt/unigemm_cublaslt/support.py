"""Which calls cuBLASLt computes as unigemm defines them, and how long it takes. Its heuristic decides the rest."""

import math

from unigemm import GemmSpec, Refusal
from unigemm.blas import BlasCall
from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FP8, WIDE_FLOATS
from unigemm.layout import FULL_ALIGNMENT, MOST_PITCH_BYTES, ceil_div

_LAUNCH_US = 3.0
_UNALIGNED_SLOWDOWN = 4.0  # over the floor, as measured on an H100
# Its kernels for unaligned matrices do not load ahead, and split only a k beyond about this.
_UNALIGNED_US_PER_K, _UNSPLIT_K = 0.008, 1024
# With few rows or columns they split a shorter k, which bounds its time. With very few, it has kernels for vectors.
_FEW_LINES, _SPLIT_US, _VECTOR_LINES = 64, 3.3, 4
# In native float32 on an H100: the time to start, that of each term of k, and the most of both, since it then splits k.
_FLOAT32_START_US, _FLOAT32_US_PER_K, _FLOAT32_SPLIT_US = 2.1, 0.017, 5.0
# k costs little with a vector, or with at most so many rows by a layer of more than so many columns.
_FLOAT32_FEW_ROWS, _FLOAT32_WIDE_LAYER = 16, 512
# With scales by row or by block, on an H100: a tile's own time, that of each step of k, and what a full GPU adds to it.
_SCALED_TILE, _TILE_US, _STEP_US, _SCALED_MEMORY_SLOWDOWN = 128, 1.2, 0.28, 1.1
_LOADED_STEP_US = {"fast": 0.025, "rows": 0.1, "blocks": 0.11}
_TF32_SHARE = 0.5  # of the float16 rate


def refusal(spec: GemmSpec, call: BlasCall, hardware: Hardware) -> Refusal | None:
    """Why cuBLASLt must not be asked for `call`, if there is a reason."""
    a, b, d = spec.a.dtype, spec.b.dtype, spec.d.dtype
    added = {array.dtype for array in (spec.c, spec.bias) if array}
    if any(m.ld * DTYPES[m.dtype].numpy.itemsize >= MOST_PITCH_BYTES for m in (call.a, call.b, call.c, call.d) if m):
        return Refusal("its kernels read out of bounds when rows or columns are 2 GiB apart")
    if spec.activation == "silu":
        return Refusal("it has no silu epilogue")
    if a in FP8 or b in FP8:
        if not (a in hardware.fp8 and b in hardware.fp8):
            return Refusal(f"it does not multiply {a} by {b} on {hardware.arch}")
        if d not in (*WIDE_FLOATS[:3], *hardware.fp8):
            return Refusal(f"it gives no {d} result for fp8")
        if not (len(added) <= 1 and added <= {"float16", "bfloat16"} if d in FP8 else added <= {d, "bfloat16"}):
            return Refusal(f"it does not add {' and '.join(sorted(added))} to a {d} result")
        if spec.c and d not in FP8 and spec.c.dtype != d:
            return Refusal(f"it adds only a {d} c to a {d} result")
        if d in FP8 and call.a_scale and call.a_scale.mode != "scalar":
            return Refusal("it gives fp8 results only with one scale for each operand")
    elif a != b:
        return Refusal(f"it does not multiply {a} by {b}")
    elif a == "int8":
        # Its int32 arithmetic wraps around where ours saturates.
        if spec.accumulator != "int32" or d != "int32" or call.alpha != 1 or added or spec.activation:
            return Refusal("it gives int8 products only as plain int32 sums that cannot overflow")
    elif d not in (a, spec.accumulator) or DTYPES[a].bits < 64 == DTYPES[d].bits:
        return Refusal(f"it gives no {d} result for {a}")
    elif added - {d}:
        return Refusal(f"it adds only {d} to a {d} result")
    if spec.activation == "gelu_tanh" and d == "float64":
        return Refusal("its GELU is right to only ten digits")
    return None


def uses_tf32(spec: GemmSpec) -> bool:
    """Whether float32 may go through the tensor cores."""
    return spec.precision == "fast" and spec.a.dtype == "float32"


def _scaled_us(spec: GemmSpec, hardware: Hardware) -> float:
    """Scales by row or by block are mostly served in waves of square tiles, with a launch for each matrix."""
    filled = ceil_div(spec.m, _SCALED_TILE) * ceil_div(spec.n, _SCALED_TILE) / hardware.units
    waves = math.ceil(filled)
    kind = "blocks" if spec.scales_vary_along_k else "fast" if spec.precision == "fast" else "rows"
    # Below one wave this is a best case: it sometimes has smaller tiles, and its rivals are rated as hopefully.
    step_us = _STEP_US * (filled**0.75 if filled < 1 else waves)
    matrix_us = waves * _TILE_US + ceil_div(spec.k, _SCALED_TILE) * (step_us + filled * _LOADED_STEP_US[kind])
    memory_us = _SCALED_MEMORY_SLOWDOWN * spec.traffic_bytes / hardware.bytes_per_us
    return spec.batch * _LAUNCH_US + max(spec.batch * matrix_us, memory_us)


def _launch_us(spec: GemmSpec, hardware: Hardware) -> float:
    """What a product takes beyond its arithmetic and traffic."""
    if spec.a.dtype != "float32" or uses_tf32(spec) or hardware.arch != "sm_90":
        return _LAUNCH_US
    few_rows = spec.m <= _FLOAT32_FEW_ROWS and spec.n > _FLOAT32_WIDE_LAYER and spec.b.column_major
    if few_rows or min(spec.m, spec.n) == 1:
        return _FLOAT32_START_US
    return min(_FLOAT32_START_US + _FLOAT32_US_PER_K * spec.k, _FLOAT32_SPLIT_US)


def estimate_us(spec: GemmSpec, call: BlasCall, hardware: Hardware) -> float:
    """The time of the heuristic's first choice."""
    if call.a_scale and call.a_scale.mode != "scalar":
        return _scaled_us(spec, hardware)
    time = hardware.ideal_us(spec)
    if uses_tf32(spec):
        time = min(time, hardware.ideal_us(spec, "float16") / _TF32_SHARE)
    aligned = all(
        count * DTYPES[matrix.dtype].numpy.itemsize % FULL_ALIGNMENT == 0 and matrix.alignment == FULL_ALIGNMENT
        for matrix in (call.a, call.b, call.c or call.d, call.d)
        for count in (matrix.rows, matrix.ld, matrix.batch_stride)
    )
    along_k = call.a.transposed and not call.b.transposed
    if (not aligned and (spec.a.itemsize <= 2 or uses_tf32(spec))) or (spec.a.dtype == "int8" and not along_k):
        time *= _UNALIGNED_SLOWDOWN
        lines, k_us = min(spec.m, spec.n), _UNALIGNED_US_PER_K * min(spec.k, _UNSPLIT_K)
        if not aligned and lines > _VECTOR_LINES:
            time = time + k_us if lines > _FEW_LINES else max(time, min(k_us, _SPLIT_US))
    return _launch_us(spec, hardware) + time
