"""The plugin that finds CUDA devices."""

from collections.abc import Sequence

from unigemm import Refusal, hookimpl
from unigemm.device import Device, Hardware
from unigemm_cublaslt import INSTALL
from unigemm_cublaslt.hardware import TYPICAL_CARDS


@hookimpl
def unigemm_devices() -> Sequence[Device] | Refusal:
    try:
        from unigemm_cublaslt.device import find_devices
    except ImportError as error:
        return Refusal(f"cuda-bindings cannot be imported: {error}", INSTALL)
    return find_devices()


def architectures() -> Sequence[Hardware]:
    return TYPICAL_CARDS
