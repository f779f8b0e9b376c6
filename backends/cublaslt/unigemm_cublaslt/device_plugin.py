"""The plugin that finds CUDA devices."""

from collections.abc import Sequence

from unigemm import Refusal, hookimpl
from unigemm.device import Device
from unigemm_cublaslt import INSTALL


@hookimpl
def unigemm_devices() -> Sequence[Device] | Refusal:
    try:
        from unigemm_cublaslt.device import find_devices
    except ImportError as error:
        return Refusal(f"cuda-bindings cannot be imported: {error}", INSTALL)
    return find_devices()
