"""Which calls hipBLASLt computes as unigemm defines them, and how long it takes. Its heuristic decides the rest."""

from unigemm import GemmSpec, Refusal
from unigemm.blas import BlasCall
from unigemm.device import Hardware
from unigemm.dtypes import FP8
from unigemm_hipblaslt.pieces import REACH_BYTES

_LAUNCH_US = 3.0
_TF32_ARCHITECTURES = ("gfx942", "gfx950")
_TF32_SHARE = 0.5  # of the float16 rate


def refusal(spec: GemmSpec, call: BlasCall, hardware: Hardware) -> Refusal | None:
    """Why hipBLASLt must not be asked for `call`, if there is a reason."""
    a, b, d = spec.a.dtype, spec.b.dtype, spec.d.dtype
    if a in FP8 or b in FP8:
        if not (a in hardware.fp8 and b in hardware.fp8):
            return Refusal(f"it does not multiply {a} by {b} on {hardware.arch}")
        if d not in ("float16", "bfloat16", "float32", *hardware.fp8):
            return Refusal(f"it gives no {d} result for fp8")
    elif a != b:
        return Refusal(f"it does not multiply {a} by {b}")
    elif a == "int8":
        # Its int32 arithmetic wraps around where ours saturates.
        if spec.accumulator != "int32" or d != "int32" or call.alpha != 1 or spec.c or spec.bias or spec.activation:
            return Refusal("it gives int8 products only as plain int32 sums that cannot overflow")
    elif d not in (a, "float32") or (a == "float64" != d):
        return Refusal(f"it gives no {d} result for {a}")
    if spec.c and spec.c.dtype != d:
        return Refusal(f"it adds only a {d} c to a {d} result")
    if call.d.rows * spec.d.itemsize > REACH_BYTES:  # `pieces` cuts only between lines
        return Refusal("it may drop stores where one contiguous line of the result exceeds 2 GiB")
    if spec.activation == "relu":
        return Refusal("its ReLU turns NaN into 0")
    # The heuristic accepts a bias of any type, and the kernel then reads it as one of these.
    narrow_bias = a if a not in FP8 else "bfloat16" if d in ("bfloat16", "float32") else "float16"
    if call.bias and call.bias.dtype not in ("float32", narrow_bias):
        return Refusal(f"it adds no {call.bias.dtype} bias to a {d} result of {a}")
    if call.bias and call.bias.batch_stride:
        return Refusal("it adds one bias to the whole batch")
    if call.a_scale and call.a_scale.mode not in ("scalar", "vector"):
        return Refusal("it takes no scales that vary along k")
    return None


def compute_types(spec: GemmSpec, hardware: Hardware) -> tuple[str, ...]:
    """The ways in which the products may be summed, the fastest first."""
    if spec.precision == "fast" and spec.a.dtype == "float32" and hardware.arch in _TF32_ARCHITECTURES:
        return "tf32", spec.accumulator
    return (spec.accumulator,)


def estimate_us(spec: GemmSpec, call: BlasCall, compute: str, hardware: Hardware) -> float:
    """The floor that the card's nominal rates set. Nothing here was measured."""
    time = hardware.ideal_us(spec)
    if compute == "tf32":
        time = min(time, hardware.ideal_us(spec, "float16") / _TF32_SHARE)
    return (call.batch if call.needs_loop else 1) * _LAUNCH_US + time
