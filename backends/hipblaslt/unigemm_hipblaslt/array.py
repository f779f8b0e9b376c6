"""An array on an AMD GPU, for those who have neither torch nor CuPy."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import numpy as np
from rocm.bindings import hip

from unigemm.arrays import register
from unigemm.arrays.dlpack import DEVICE_TYPES, make_capsule
from unigemm.arrays.library import Allocator, Described, Library, element_layout
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.execution import run_step
from unigemm.host_memory import host_view
from unigemm.layout import ArraySpec, OperandSpec, Shape, alignment_of, broadcasts
from unigemm.overlap import share_memory
from unigemm.plugins import transforms_for
from unigemm.transfer import move
from unigemm_hipblaslt.calls import beside_any_capture, call
from unigemm_hipblaslt.device import HipDevice

_NO_SYNCHRONIZATION = -1  # as a DLPack consumer's stream


class _CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[Device, int] = {}


_current = _CurrentStreams()
# Memory that was dropped while its stream was being captured, where freeing it would become part of the graph.
_dropped_in_capture: deque[tuple[HipDevice, int, int]] = deque()


class _Memory:
    """An allocation from HIP's stream-ordered pool, which goes back on the stream that it was taken on."""

    def __init__(self, nbytes: int, device: HipDevice) -> None:
        self.stream = _current.by_device.get(device, 0)
        with device.current():
            if device.capturing(self.stream):
                # Every replay writes to it, and nothing here learns when the graph ends, so it is never freed.
                with beside_any_capture():
                    self.pointer = int(call(hip.hipMalloc, max(nbytes, 1)))
                return
            self.pointer = int(call(hip.hipMallocAsync, max(nbytes, 1), self.stream))
        weakref.finalize(self, _free, device, self.pointer, self.stream).atexit = False


def _free(device: HipDevice, pointer: int, stream: int) -> None:
    with device.current():
        if device.capturing(stream):
            _dropped_in_capture.append((device, pointer, stream))
        else:
            call(hip.hipFreeAsync, pointer, stream)


def _gives_a_view(index: object) -> bool:
    is_integer = isinstance(index, int | np.integer) and not isinstance(index, bool)
    return is_integer or index is None or index is ... or isinstance(index, slice)


class HipArray:
    """A strided array in the memory of an AMD GPU. It has views, assignment and DLPack, and no arithmetic.

    `asarray` and `GemmProblem.to` make one, and `unigemm.to_numpy` reads it.
    """

    __slots__ = ("__weakref__", "_described", "_memory")

    def __init__(self, memory: _Memory, described: Described) -> None:
        self._memory, self._described = memory, described

    @property
    def shape(self) -> Shape:
        return self._described.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self._described.spec.dtype].numpy

    @property
    def device(self) -> str:
        return self._described.device.name

    @property
    def T(self) -> "HipArray":
        """The view with the axes reversed."""
        return self._view(np.transpose)

    @property
    def mT(self) -> "HipArray":
        """The view with the last two axes swapped."""
        return self._view(np.matrix_transpose)

    def reshape(self, *shape: Any) -> "HipArray":
        """The view of another shape, if the strides allow one."""
        return self._view(lambda array: array.reshape(*shape, copy=False))

    def __getitem__(self, index: Any) -> "HipArray":
        """The view that NumPy gives for integers, slices, None and an ellipsis."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(map(_gives_a_view, parts)):
            raise InvalidProblem(f"a HipArray is indexed with {index!r}; use integers and slices, or unigemm.to_numpy")
        # With an ellipsis NumPy always gives a view, and never reads an element.
        return self._view(lambda array: array[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrites a view, on the current stream. `value` is broadcast, and rounded as the result of a product is."""
        written = self[index]
        pointer, target, device, _ = written._described
        if not isinstance(value, HipArray):
            value = move(np.asarray(value), device)
        origin, source, place, _ = value._described
        if place is not device or not broadcasts(source.shape, target.shape):
            raise InvalidProblem(f"{value} cannot be written to {written}; give an array there that broadcasts to it")
        if share_memory(origin, source, pointer, target):
            raise InvalidProblem(f"{value} overlaps the view that it is written to; write a copy")
        shape = (1,) * (2 - len(target.shape)) + target.shape
        step = transforms_for(device).convert(OperandSpec(source.broadcast_to(shape)), target.broadcast_to(shape))
        run_step("an assignment", step, [origin, 0, 0, pointer], LIBRARY, device)

    def _view(self, change: Callable[[Any], Any]) -> "HipArray":
        """NumPy works out the new layout, on an array over the device's addresses that is never read."""
        pointer, spec, device, _ = self._described
        view = change(host_view(pointer, spec))
        pointer = view.ctypes.data if view.size else pointer
        spec = element_layout("the view", spec.dtype, view.shape, view.strides, spec.itemsize, pointer)
        return HipArray(self._memory, Described(pointer, spec, device))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"a HipArray is shared only as it is, on {self.device}; unigemm.to_numpy copies it")
        device = cast(HipDevice, self._described.device)
        if stream != _NO_SYNCHRONIZATION:
            with device.current():
                for producer in {self._memory.stream, _current.by_device.get(device, 0)}:
                    device.order(producer, stream or 0)
        return make_capsule(self._described, self, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES["hip"], self._described.device.index

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"a HipArray is on {self.device}; unigemm.to_numpy copies it to the host")

    def __repr__(self) -> str:
        return f"HipArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


class HipLibrary(Library):
    """The adapter for HipArray."""

    def read(self, array: HipArray, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        pointers[slot], spec, device, _ = array._described
        return HipArray, spec, device

    def describe(self, array: HipArray, name: str) -> Described:
        return array._described

    def allocator(self, dtype: str, shape: Shape, device: Device) -> Allocator:
        spec = ArraySpec.dense(dtype, shape)
        nbytes = spec.span[1]

        def allocate() -> tuple[Any, int]:
            _free_dropped()
            memory = _Memory(nbytes, cast(HipDevice, device))
            return HipArray(memory, Described(memory.pointer, spec, device)), memory.pointer

        return allocate

    def view(self, memory: HipArray, spec: ArraySpec, offset: int) -> HipArray:
        pointer = memory._described.pointer + offset
        spec = spec._replace(alignment=alignment_of(pointer))
        return HipArray(memory._memory, Described(pointer, spec, memory._described.device))

    def stream_reader(self, device: Device) -> Callable[[], int]:
        return lambda: _current.by_device.get(device, 0)

    @contextmanager
    def using(self, stream: int, device: Device) -> Iterator[None]:
        outer = _current.by_device
        _current.by_device = outer | {device: stream}
        try:
            yield
        finally:
            _current.by_device = outer


def _free_dropped() -> None:
    for _ in range(len(_dropped_in_capture)):
        try:
            dropped = _dropped_in_capture.popleft()
        except IndexError:  # another thread took it
            return
        _free(*dropped)


def asarray(array: Any, device: str = "hip:0") -> Any:
    """`array` on an AMD GPU. A NumPy array becomes a HipArray."""
    return move(array, device)


LIBRARY = HipLibrary()
register(HipArray, LIBRARY)
