"""One problem on each backend, beside torch, on whichever device is here."""

import pytest

from unigemm import GemmSpec
from unigemm.benching.measuring import Method, measure
from unigemm.blas import with_vendor_scales
from unigemm.plugins import find_device

FP8 = "a=float8_e4m3fn d=bfloat16"


@pytest.mark.parametrize(
    ("rest", "kernel"),
    [
        ("m=1 a=float32", "mm"),
        ("m=1 a=bfloat16 bias=bfloat16", "addmm"),
        ("m=32 batch=2 bias=float32 activation=gelu_tanh", "baddbmm, gelu_tanh"),
        ("m=32 c=float32 beta=2 alpha=3 activation=relu", "addmm, relu"),
        ("m=32 a=int8", "_int_mm"),
        (f"m=1 {FP8} a_block=[-1,-1] b_block=[-1,-1]", "_scaled_mm"),
        ("m=32 a=float16 b=int4", ""),
    ],
)
def test_torch_computes_the_same_problem(place, rest, kernel):
    if not hasattr(place, "torch"):
        pytest.skip("the arrays are not torch's")
    (measured,) = measure(
        Method(["torch"], 3), GemmSpec.parse(f"n=32 k=64 {rest}"), find_device(place.device)
    ).measurements
    assert (measured.status, measured.kernel) == ("passed" if kernel else "unsupported", kernel), measured.reason


@pytest.mark.parametrize("blocks", ["a_block=[1,-1] b_block=[-1,1]", "a_block=[1,128] b_block=[128,128]"])
def test_scaled_products_are_right_or_refused(place, blocks):
    spec = with_vendor_scales(GemmSpec.parse(f"m=16 n=256 k=512 {FP8} {blocks}"))
    backends = [place.vendor_backend] + ["torch"] * hasattr(place, "torch")
    for measured in measure(Method(backends, 3), spec, find_device(place.device)).measurements:
        allowed = ("passed",) if measured.backend in ("reference", "cublaslt") else ("passed", "unsupported")
        assert measured.status in allowed, measured
        assert bool(measured.device_us) == (measured.status == "passed" and not place.hardware.simulated)
