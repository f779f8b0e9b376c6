"""The plugin that finds HIP devices."""

from collections.abc import Sequence

from unigemm import Refusal, hookimpl
from unigemm.device import Device, Hardware
from unigemm_hipblaslt import INSTALL, INSTALL_ROCM
from unigemm_hipblaslt.hardware import TYPICAL_CARDS


@hookimpl
def unigemm_devices() -> Sequence[Device] | Refusal:
    try:
        from rocm.bindings import hip
    except ImportError as error:
        return Refusal(f"hip-python cannot be imported: {error}", INSTALL)
    if not hip.has_symbol("hipGetDeviceCount"):
        return Refusal("hip-python finds no HIP runtime", INSTALL_ROCM)
    status, count = hip.hipGetDeviceCount()
    if status or not count:
        return Refusal(f"ROCm finds no AMD GPU: {status.name}", "it needs the amdgpu driver, and access to /dev/kfd")
    from unigemm_hipblaslt.device import HipDevice

    return [HipDevice(index) for index in range(count)]


def architectures() -> Sequence[Hardware]:
    return TYPICAL_CARDS
