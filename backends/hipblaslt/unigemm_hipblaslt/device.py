"""HIP devices: memory, streams, events and the launch of compiled kernels."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rocm.bindings import hip

from unigemm.arrays.library import Library
from unigemm.device import Device, KernelImage
from unigemm.errors import BackendError
from unigemm_hipblaslt.calls import beside_any_capture, call
from unigemm_hipblaslt.hardware import describe_card

_COPY = hip.hipMemcpyKind
_MAX_PITCH = 2**31 - 1


def _text(field: str | bytes) -> str:
    return field if isinstance(field, str) else field.partition(b"\0")[0].decode()


class HipDevice(Device):
    """One AMD GPU."""

    def __init__(self, index: int) -> None:
        card = call(hip.hipGetDeviceProperties, index)
        arch = _text(card.gcnArchName).partition(":")[0]  # features follow, as in gfx942:sramecc+:xnack-
        sizes = card.multiProcessorCount, card.totalGlobalMem, card.sharedMemPerBlock
        super().__init__(index, describe_card(_text(card.name) or arch, arch, *sizes))
        # Modules are never unloaded, since a captured graph may use them at any later time.
        self._functions: dict[tuple[bytes, str], Any] = {}
        self._loading = threading.Lock()
        # Told when a stream from `new_stream` has finished its work and is about to be destroyed.
        self.stream_end_listeners: list[Callable[[int], None]] = []

    @property
    def library(self) -> Library:
        from unigemm_hipblaslt.array import LIBRARY

        return LIBRARY

    def enter(self) -> object:
        previous = call(hip.hipGetDevice)
        if previous == self.index:
            return None
        call(hip.hipSetDevice, self.index)
        return previous

    def leave(self, previous: object) -> None:
        call(hip.hipSetDevice, previous)

    def download(self, host: int, pointer: int, width: int, height: int, pitch: int, stream: int) -> None:
        kind = _COPY.hipMemcpyDeviceToHost
        if height == 1 or pitch > _MAX_PITCH:
            for run in range(height):
                call(hip.hipMemcpyAsync, host + run * width, pointer + run * pitch, width, kind, stream)
        else:
            call(hip.hipMemcpy2DAsync, host, width, pointer, pitch, width, height, kind, stream)
        self.synchronize(stream)

    def upload(self, pointer: int, host: int, nbytes: int, stream: int) -> None:
        call(hip.hipMemcpyAsync, pointer, host, nbytes, _COPY.hipMemcpyHostToDevice, stream)
        self.synchronize(stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        call(hip.hipMemcpyAsync, target, source, nbytes, _COPY.hipMemcpyDeviceToDevice, stream)

    def synchronize(self, stream: int) -> None:
        call(hip.hipStreamSynchronize, stream)

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        with _event() as start, _event() as stop:
            call(hip.hipEventRecord, start, stream)
            work()
            call(hip.hipEventRecord, stop, stream)
            call(hip.hipEventSynchronize, stop)
            return float(call(hip.hipEventElapsedTime, start, stop)) * 1e3

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now on the stream `first`."""
        if first != then:
            with _event() as event:
                call(hip.hipEventRecord, event, first)
                call(hip.hipStreamWaitEvent, then, event, 0)

    def capturing(self, stream: int) -> bool:
        # The default stream cannot be captured, and asking about it is an error while another stream is.
        try:
            return bool(stream and call(hip.hipStreamIsCapturing, stream))
        except ValueError as error:  # after a failure, hip-python makes an enum of the answer that was never written
            raise BackendError(f"stream {stream:#x} is not a stream of {self}; pass one that is alive") from error

    @contextmanager
    def graph_memory(self, nbytes: int, stream: int) -> Iterator[int]:
        pointer = int(call(hip.hipMallocAsync, nbytes, stream))
        try:
            yield pointer
        finally:
            call(hip.hipFreeAsync, pointer, stream)

    @contextmanager
    def new_stream(self) -> Iterator[int]:
        with self.current():
            stream = int(call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking))
        try:
            yield stream
        finally:
            self.synchronize(stream)
            for listener in self.stream_end_listeners:
                listener(stream)
            call(hip.hipStreamDestroy, stream)

    @contextmanager
    def graph_of(self, work: Callable[[], object], stream: int) -> Iterator[Callable[[], None]]:
        with self.current(), ExitStack() as made:
            call(hip.hipStreamBeginCapture, stream, hip.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal)
            try:
                work()
            finally:
                graph = call(hip.hipStreamEndCapture, stream)
                made.callback(call, hip.hipGraphDestroy, graph)
            executable = call(hip.hipGraphInstantiateWithFlags, graph, 0)
            made.callback(call, hip.hipGraphExecDestroy, executable)
            yield lambda: call(hip.hipGraphLaunch, executable, stream)

    def launcher(self, image: KernelImage, blocks: int, parameters: int) -> Callable[[int], None]:
        with self._loading, beside_any_capture():
            key = image.binary, image.name
            if key not in self._functions:
                module = call(hip.hipModuleLoadData, image.binary)
                self._functions[key] = call(hip.hipModuleGetFunction, module, image.name.encode())
        fixed = self._functions[key], blocks, 1, 1, image.threads, 1, 1, image.shared_bytes

        def launch(stream: int) -> None:
            call(hip.hipModuleLaunchKernel, *fixed, stream, parameters, None)

        return launch


@contextmanager
def _event() -> Iterator[Any]:
    event = call(hip.hipEventCreate)
    try:
        yield event
    finally:
        call(hip.hipEventDestroy, event)
