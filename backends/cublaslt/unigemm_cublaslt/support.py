"""Which calls cuBLASLt computes as unigemm defines them, and how long it takes. Its heuristic decides the rest."""

from unigemm import GemmSpec, Refusal
from unigemm.blas import BlasCall
from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FP8, WIDE_FLOATS
from unigemm.layout import FULL_ALIGNMENT, MOST_PITCH_BYTES

_LAUNCH_US = 3.0
# How much longer than the floor, as measured on an H100.
_SLOWDOWN = {"unaligned": 4.0, "vector": 1.35, "1x128": 1.5, "128x128": 1.5}
# Its kernels for unaligned matrices do not load ahead, and split only a k beyond about this.
_UNALIGNED_US_PER_K, _UNSPLIT_K = 0.008, 1024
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


def estimate_us(spec: GemmSpec, call: BlasCall, hardware: Hardware) -> float:
    """The time of the heuristic's first choice."""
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
        time *= _SLOWDOWN["unaligned"]
        time += _UNALIGNED_US_PER_K * min(spec.k, _UNSPLIT_K) if min(spec.m, spec.n) > 64 else 0
    launches = call.batch if call.needs_loop else 1
    return launches * _LAUNCH_US + time * _SLOWDOWN.get(call.a_scale.mode if call.a_scale else "", 1)
