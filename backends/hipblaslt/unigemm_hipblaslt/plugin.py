"""The plugin that offers hipBLASLt's kernels."""

import functools
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from unigemm import GemmSpec, Offer, Refusal, hookimpl
from unigemm.absent import AbsentDevice
from unigemm.blas import blas_call
from unigemm.device import Device
from unigemm.hookspec import Availability
from unigemm_hipblaslt import INSTALL, INSTALL_ROCM
from unigemm_hipblaslt.expected import expected_refusal
from unigemm_hipblaslt.support import compute_types, estimate_us, refusal


@functools.cache
def _missing() -> Refusal | None:
    try:
        binding = import_module("rocm.bindings.hipblaslt")
    except ImportError as error:
        return Refusal(f"hip-python's binding of hipBLASLt cannot be imported: {error}", INSTALL)
    # The binding imports without ROCm, and then raises at its first call.
    return None if binding.has_symbol("hipblasLtCreate") else Refusal("hip-python finds no hipBLASLt", INSTALL_ROCM)


@hookimpl
def unigemm_offers(spec: GemmSpec, device: Device) -> Sequence[Offer] | Refusal:
    if device.kind != "hip":
        return Refusal("it runs only on AMD GPUs")
    if not isinstance(device, AbsentDevice) and (missing := _missing()):
        return missing
    call = blas_call(spec)
    if isinstance(call, Refusal):
        return call
    if refused := refusal(spec, call, device.hardware):
        return refused
    estimates = {way: estimate_us(spec, call, way, device.hardware) for way in compute_types(spec, device.hardware)}
    if isinstance(device, AbsentDevice):
        return expected_refusal(call, device.hardware.arch) or [device.library_offer(min(estimates.values()))]
    from unigemm_hipblaslt.offers import library_offers

    for compute, time_us in estimates.items():
        if offers := library_offers(call, compute, device, time_us):
            return offers
    return Refusal(f"this build has no kernel on {device.hardware.arch} for this layout, these types and this epilogue")


def availability(devices: Sequence[Device]) -> Availability:
    if missing := _missing():
        return Availability(missing=missing)
    versions = {"hip-python": version("hip-python")}
    device = next((device for device in devices if device.kind == "hip"), None)
    if device is None:
        # Even its version needs a handle, and making one with no GPU ends the process.
        return Availability(versions, Refusal("there is no HIP device"))
    from unigemm_hipblaslt.handles import library_version

    return Availability({"hipBLASLt": library_version(device), **versions})
