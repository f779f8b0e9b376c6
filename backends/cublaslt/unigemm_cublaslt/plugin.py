"""The plugin that offers cuBLASLt's kernels."""

import functools
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from unigemm import GemmSpec, Offer, Refusal, hookimpl
from unigemm.absent import AbsentDevice
from unigemm.blas import blas_call
from unigemm.device import Device
from unigemm.hookspec import Availability
from unigemm_cublaslt import INSTALL
from unigemm_cublaslt.expected import expected_refusal
from unigemm_cublaslt.support import estimate_us, refusal


@functools.cache
def _library_version() -> str | Refusal:
    try:
        number = import_module("nvmath.bindings.cublasLt").get_version()
    except ImportError as error:
        return Refusal(f"nvmath-python cannot be imported: {error}", INSTALL)
    except Exception as error:  # nvmath has several error types of its own for a library that does not load
        return Refusal(f"cuBLASLt cannot be loaded: {error}", INSTALL)
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@hookimpl
def unigemm_offers(spec: GemmSpec, device: Device, algo: str | None) -> Sequence[Offer] | Refusal:
    if device.kind != "cuda":
        return Refusal("it runs only on NVIDIA GPUs")
    if not isinstance(device, AbsentDevice) and isinstance(loaded := _library_version(), Refusal):
        return loaded
    call = blas_call(spec)
    if isinstance(call, Refusal):
        return call
    if refused := refusal(spec, call, device.hardware):
        return refused
    time_us = estimate_us(spec, call, device.hardware)
    if isinstance(device, AbsentDevice):
        return expected_refusal(call, device.hardware.arch) or [device.library_offer(time_us)]
    from unigemm_cublaslt.matmul import Matmul

    return Matmul(spec, call, device).offers(time_us, algo)


def all_algorithms(spec: GemmSpec, device: Device) -> Iterator[str | None]:
    from unigemm_cublaslt.matmul import Matmul

    call = blas_call(spec)
    return iter(()) if isinstance(call, Refusal) else Matmul(spec, call, device).all_algorithms()


def availability(devices: Sequence[Device]) -> Availability:
    if find_spec("nvmath") and not any(device.kind == "cuda" for device in devices):
        return Availability({"nvmath-python": version("nvmath-python")}, Refusal("there is no CUDA device"))
    loaded = _library_version()
    if isinstance(loaded, Refusal):
        return Availability(missing=loaded)
    return Availability({"cuBLASLt": loaded, "nvmath-python": version("nvmath-python")})
