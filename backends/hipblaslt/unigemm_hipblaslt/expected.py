"""What hipBLASLt's heuristic is expected to refuse, for a card that is not here to ask.

For gfx90a and gfx1201 this is what the hipBLASLt of ROCm 7.1 answers. The other cards are taken to be like gfx1201.
"""

from unigemm import Refusal
from unigemm.blas import BlasCall


def expected_refusal(call: BlasCall, arch: str) -> Refusal | None:
    if call.d.dtype == "float64" and (call.bias or call.activation):
        return Refusal("it has no epilogue for float64")
    if arch == "gfx90a" and (call.a.dtype, call.d.dtype) == ("bfloat16", "float32"):
        return Refusal(f"it gives no float32 result for bfloat16 on {arch}")
    if call.a_scale and call.a_scale.mode == "vector":
        e4m3 = "e4m3" in call.a.dtype and "e4m3" in call.b.dtype
        if not (e4m3 and call.a.transposed and not call.b.transposed and call.d.dtype == "bfloat16"):
            return Refusal("it takes row and column scales only for e4m3 that is contiguous along k, to bfloat16")
    return None
