"""NumPy arrays."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unigemm.arrays.library import Allocator, Described, Library, Watch, check_fits, element_layout
from unigemm.device import HOST, Device
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.layout import ArraySpec, Shape
from unigemm.spec import D


def is_plain(array: NDArray[Any]) -> bool:
    """Whether a dtype name and strides in elements describe the array: not so for a swapped one, or a record field."""
    return array.dtype.isnative and (array.flags.aligned or not any(s % array.itemsize for s in array.strides))


def plain_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy for which `is_plain` holds."""
    check_fits(array.nbytes, HOST, "a copy of an array whose bytes are swapped or whose strides split its elements")
    return np.array(array, dtype=array.dtype.newbyteorder("="))


class _StandIn(np.ndarray[Any, Any]):
    """A plain copy of an input that is not plain. Each launch makes a new one."""


class NumpyLibrary(Library):
    def read(self, array: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        kind: object = type(array)
        if slot != D and not is_plain(array) and not hasattr(array, "mask"):
            kind = _StandIn
            array = held[slot] = plain_copy(array).view(_StandIn)
        pointers[slot] = pointer = array.ctypes.data
        return kind, array.dtype, array.shape, array.strides, pointer & 15, array.flags.writeable

    def watch(self, arrays: Mapping[int, Any]) -> Watch:
        if any(isinstance(array, _StandIn) for array in arrays.values()):
            return lambda held, pointers: True

        def layout(array: Any) -> object:
            return array.shape, array.strides, array.dtype, array.flags.writeable

        layouts = {slot: layout(array) for slot, array in arrays.items()}
        return lambda held, pointers: any(layout(held[slot]) != known for slot, known in layouts.items())

    def describe(self, array: Any, name: str) -> Described:
        if hasattr(array, "mask"):
            raise InvalidProblem(f"{name} is a masked array, and its mask would be lost; pass {name}.filled(0)")
        if not array.dtype.isnative:
            raise InvalidProblem(f"{name} has swapped bytes ({array.dtype.str}); convert it with astype")
        pointer = array.ctypes.data
        spec = element_layout(name, array.dtype.name, array.shape, array.strides, array.itemsize or 1, pointer)
        return Described(pointer, spec, HOST, array.flags.writeable)

    def allocator(self, dtype: str, shape: Shape, device: Device) -> Allocator:
        element = DTYPES[dtype].numpy

        def allocate() -> tuple[Any, int]:
            array = np.empty(shape, element)
            return array, array.ctypes.data

        return allocate

    def view(self, memory: Any, spec: ArraySpec, offset: int) -> Any:
        strides = [stride * spec.itemsize for stride in spec.strides]
        return np.ndarray(spec.shape, DTYPES[spec.dtype].numpy, memory, offset, strides)


LIBRARY = NumpyLibrary()
