"""The reference backend: every problem, on the CPU, through NumPy's BLAS."""

from collections.abc import Sequence

import numpy as np

from unigemm import GemmSpec, Offer, Refusal, hookimpl
from unigemm.device import HOST, Device
from unigemm.hookspec import Availability, Transforms
from unigemm_reference.product import GroupedProduct, Product
from unigemm_reference.transforms import HostTransforms

TAKES_OFFSETS = True

_CPU_ONLY = Refusal("it runs only on the CPU")


@hookimpl
def unigemm_offers(spec: GemmSpec, device: Device) -> Sequence[Offer] | Refusal:
    if device.kind != "cpu":
        return _CPU_ONLY
    product = GroupedProduct(spec) if spec.offsets else Product(spec)
    return [Offer(product.name, device.hardware.ideal_us(spec) + 3, lambda: product.launch)]


@hookimpl
def unigemm_transforms(device: Device) -> Transforms | Refusal:
    return HostTransforms() if device.kind == "cpu" else _CPU_ONLY


def availability(devices: Sequence[Device]) -> Availability:
    return Availability({"numpy": np.__version__}, None if HOST in devices else _CPU_ONLY)
