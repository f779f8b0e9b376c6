"""NumPy's view of memory that is given by a pointer and a layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.layout import ArraySpec

Fetch = Callable[[int, ArraySpec], NDArray[Any]]

# One copy costs about as long as moving this many more bytes.
_COPY_OVERHEAD_BYTES = 1 << 16


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def host_view(pointer: int, spec: ArraySpec, owner: object = None) -> NDArray[Any]:
    """The array at `pointer`, without a copy. It keeps `owner` alive."""
    dtype = DTYPES[spec.dtype].numpy
    if not spec.size:
        return np.empty(spec.shape, dtype)
    itemsize = dtype.itemsize
    strides = tuple([stride * itemsize for stride in spec.strides])
    interface = {"data": (pointer, False), "shape": spec.shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(_Memory(interface, owner)).view(dtype)


def fetcher(device: Device, stream: int) -> Fetch:
    """A call that gives NumPy an array of `device`: a view on the CPU, else a copy. The device must be current."""
    if device.kind == "cpu":
        return host_view
    return lambda pointer, spec: download(pointer, spec, device, stream)


def download(pointer: int, spec: ArraySpec, device: Device, stream: int) -> NDArray[Any]:
    """A host copy of an array, made without any kernel. It skips the gaps along the axis of the longest stride."""
    if not spec.size or not spec.shape:
        spec = spec.with_axis(-1)
        return download(pointer, spec, device, stream)[..., 0] if spec.size else host_view(0, spec)[..., 0]
    axis = max(range(len(spec.shape)), key=lambda axis: abs(spec.strides[axis]))
    count, pitch = spec.shape[axis], spec.strides[axis] * spec.itemsize
    run = spec._replace(shape=(*spec.shape[:axis], 1, *spec.shape[axis + 1 :]))
    low, high = run.span
    if pitch < 0:
        flipped = spec._replace(strides=(*spec.strides[:axis], -spec.strides[axis], *spec.strides[axis + 1 :]))
        return np.flip(download(pointer + (count - 1) * pitch, flipped, device, stream), axis)
    if count > 1 and high - low > 4 * run.nbytes + _COPY_OVERHEAD_BYTES:
        run = ArraySpec.strided(run.dtype, run.shape, run.strides)
        return np.concatenate([download(pointer + i * pitch, run, device, stream) for i in range(count)], axis)
    if high - low >= pitch:
        (low, high), count, strides = spec.span, 1, spec.strides
    else:
        strides = (*spec.strides[:axis], (high - low) // spec.itemsize, *spec.strides[axis + 1 :])
    memory = np.empty(count * (high - low), np.uint8)
    device.download(memory.ctypes.data, pointer + low, high - low, count, pitch, stream)
    return host_view(memory.ctypes.data - low, spec._replace(strides=strides), memory)
