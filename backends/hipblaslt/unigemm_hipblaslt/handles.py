"""hipBLASLt's handles. Each stream has its own, since two streams on one handle can deadlock."""

import functools
import threading
from typing import Any, NamedTuple, cast

from rocm.bindings import hip, hipblaslt

from unigemm.device import Device
from unigemm.errors import BackendError, Unsupported
from unigemm_hipblaslt.calls import call
from unigemm_hipblaslt.device import HipDevice

_HANDLE_BYTES = 32 << 20  # a little more than a handle allocates


class Handle(NamedTuple):
    raw: Any
    lock: threading.Lock


def _create() -> Handle:
    """hipblasLtCreate ends the process if it cannot allocate and clear its memory, so the same is tried first."""
    try:
        trial = call(hip.hipMalloc, _HANDLE_BYTES)
        try:
            call(hip.hipMemset, trial, 0, 1)
        finally:
            call(hip.hipFree, trial)
    except BackendError as error:
        remedy = f"it needs {_HANDLE_BYTES >> 20} MiB free, and a first product before any graph capture"
        raise type(error)(f"hipBLASLt cannot start, since {error}; {remedy}") from error
    return Handle(call(hipblaslt.hipblasLtCreate), threading.Lock())


class Handles:
    """The handles of one device, which must be current. They are never destroyed: a graph may use their memory."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._by_stream: dict[int, Handle] = {}
        # For streams that are first seen during capture, when no handle can be made.
        self._spares: list[Handle] = []
        cast(HipDevice, device).stream_end_listeners.append(self._take_back)

    def for_stream(self, stream: int) -> Handle:
        return self._by_stream.get(stream) or self._assign(stream)

    def _assign(self, stream: int) -> Handle:
        with self._lock:
            if stream not in self._by_stream:
                while len(self._spares) < 2 and not self._device.capturing(stream):
                    self._spares.append(_create())
                if not self._spares:
                    raise Unsupported(
                        f"stream {stream:#x} is being captured and has no hipBLASLt handle yet; "
                        "run the product once on that stream before the capture"
                    )
                self._by_stream[stream] = self._spares.pop()
            return self._by_stream[stream]

    def _take_back(self, stream: int) -> None:
        with self._lock:
            if stream in self._by_stream:
                self._spares.append(self._by_stream.pop(stream))


_first_use = threading.Lock()
_handles_of = functools.cache(Handles)


def handles_of(device: Device) -> Handles:
    with _first_use:
        return _handles_of(device)


def library_version(device: Device) -> str:
    with device.current():
        number = call(hipblaslt.hipblasLtGetVersion, handles_of(device).for_stream(0).raw)
    return f"{number // 100000}.{number // 100 % 1000}.{number % 100}"
