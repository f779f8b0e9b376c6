"""A whole backend for unigemm: plain float32 and float64 products, as one dot product for each element."""

from collections.abc import Sequence

import numpy as np

import unigemm
from unigemm.device import Device
from unigemm.host_memory import host_view
from unigemm.spec import A, B, D


@unigemm.hookimpl
def unigemm_offers(spec: unigemm.GemmSpec, device: Device) -> list[unigemm.Offer] | unigemm.Refusal:
    if device.kind != "cpu":
        return unigemm.Refusal("it runs only on the CPU")
    # Offer only what the kernel does. unigemm converts other dtypes for it, and applies scales and epilogues itself.
    if spec.arrays.keys() != {"a", "b", "d"} or spec.activation or spec.alpha != 1 or spec.out_factor != 1:
        return unigemm.Refusal("it has no scales and no epilogue")
    if not spec.a.dtype == spec.b.dtype == spec.d.dtype == spec.accumulator:
        return unigemm.Refusal("it takes only float32 or float64 throughout")

    def launch(pointers: Sequence[int], stream: int) -> None:
        a, b, d = host_view(pointers[A], spec.a), host_view(pointers[B], spec.b), host_view(pointers[D], spec.d)
        with np.errstate(all="ignore"):
            np.vecdot(a[..., :, None, :], b.mT[..., None, :, :], out=d)

    # The lowest estimate wins. This one starts lower than the reference backend's and grows faster.
    return [unigemm.Offer("dot products", 1 + 5 * device.hardware.ideal_us(spec), lambda: launch)]
