"""CuPy arrays, on CUDA and on ROCm."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cupy

from unigemm.arrays.library import Allocator, Described, Library, Watch, element_layout
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.layout import ArraySpec, Shape
from unigemm.plugins import find_device

_GPU_KIND = "hip" if cupy.cuda.runtime.is_hip else "cuda"


def _carrier(dtype: str) -> Any:
    """CuPy makes arrays of the ml_dtypes types only as views of integers."""
    element = DTYPES[dtype].numpy
    return element if element.isbuiltin == 1 else f"u{element.itemsize}"


class _ForeignStream:
    """A stream handle, in the protocol that CuPy takes streams by."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CupyLibrary(Library):
    def read(self, array: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        memory = array.data
        pointers[slot] = pointer = memory.ptr
        return array.dtype, array.shape, array.strides, memory.device_id, pointer & 15

    def watch(self, arrays: Mapping[int, Any]) -> Watch:
        shapes = [(slot, array.shape) for slot, array in arrays.items()]  # all that CuPy lets change in place

        def changed(held: list[Any], pointers: list[int]) -> bool:
            for slot, shape in shapes:  # noqa: SIM110 (`any` costs three times as much)
                if held[slot].shape != shape:
                    return True
            return False

        return changed

    def describe(self, array: Any, name: str) -> Described:
        pointer = array.data.ptr
        spec = element_layout(name, array.dtype.name, array.shape, array.strides, array.itemsize, pointer)
        return Described(pointer, spec, find_device(f"{_GPU_KIND}:{array.data.device_id}"))

    def allocator(self, dtype: str, shape: Shape, device: Device) -> Allocator:
        element, carrier, index = DTYPES[dtype].numpy, _carrier(dtype), device.index
        make = functools.partial(cupy.ndarray, shape, carrier)
        current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

        def allocate() -> tuple[Any, int]:
            if current_device() == index:
                array = make()
            else:
                with cupy.cuda.Device(index):
                    array = make()
            # CuPy's pool knows nothing of graphs, and would hand out memory that each replay overwrites.
            stream = current_stream(index).ptr
            if stream and device.capturing(stream):
                device.keep_for_graph(array, stream)
            return array if carrier is element else array.view(element), array.data.ptr

        return allocate

    def view(self, memory: Any, spec: ArraySpec, offset: int) -> Any:
        strides = tuple(abs(stride) * spec.itemsize for stride in spec.strides)
        forward = cupy.ndarray(spec.shape, _carrier(spec.dtype), memory.data + (offset + spec.span[0]), strides)
        flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in spec.strides)
        return forward[(*flips, ...)].view(DTYPES[spec.dtype].numpy)

    def stream_reader(self, device: Device) -> Callable[[], int]:
        current, index = cupy.cuda.get_current_stream, device.index
        return lambda: current(index).ptr

    @contextmanager
    def using(self, stream: int, device: Device) -> Iterator[None]:
        streams = cupy.cuda.Stream
        with cupy.cuda.Device(device.index), streams.from_external(_ForeignStream(stream)) if stream else streams.null:
            yield

    def serves(self, device: Device) -> bool:
        return device.kind == _GPU_KIND


LIBRARY = CupyLibrary()
