"""Moves arrays between devices and libraries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unigemm.arrays import describe, library_of
from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.errors import Unsupported
from unigemm.host_memory import download, host_view
from unigemm.layout import ArraySpec
from unigemm.plugins import find_device


def to_numpy(array: Any) -> NDArray[Any]:
    """`array` as a NumPy array, with an ml_dtypes dtype where NumPy has none. A CPU array shares its memory."""
    if isinstance(array, np.ndarray):
        return array
    array = array.detach() if hasattr(array, "detach") else array
    pointer, spec, device, writable = describe(array, "the array", DTYPES)
    if device.kind == "cpu":
        view = host_view(pointer, spec, array)
        view.flags.writeable = writable
        return view
    with device.current():
        return download(pointer, spec, device, idle_stream(library_of(array, "the array"), device, "copy to the host"))


def idle_stream(library: Library, device: Device, action: str) -> int:
    """The library's current stream, for an `action` that waits for it and so cannot be captured."""
    stream = library.stream_reader(device)()
    if device.capturing(stream):
        raise Unsupported(f"cannot {action} during graph capture; do it before the capture starts")
    return stream


def upload(host: NDArray[Any], library: Library, device: Device, layout: ArraySpec | None = None) -> Any:
    """A copy of `host` in `library` on `device`.

    It is row-major, or column-major as `host` is, or has `layout`, in which case `host` must have the same strides.
    """
    if layout is None:
        column_major = host.ndim > 1 and describe(host, "the array", DTYPES).spec.column_major
        host = np.ascontiguousarray(host.mT).mT if column_major else np.asarray(host, order="C")
        layout = ArraySpec.dense(host.dtype.name, host.shape, column_major=column_major)
    array, pointer = library.empty(layout, device, "the copy")
    low, high = layout.span
    if high > low:
        with device.current():
            device.upload(pointer + low, host.ctypes.data + low, high - low, idle_stream(library, device, "upload"))
    return array


def destination(library: Library, device: object) -> tuple[Library, Device]:
    """Where an array of `library` goes when it is moved to the device of that name."""
    target = device if isinstance(device, Device) else find_device(library.device_name(device))
    return library.owner(target), target


def move(array: Any, device: object) -> Any:
    """`array` on `device`, or itself if it is there. torch stays torch; others become the device's own kind."""
    owner, target = destination(library_of(array, "the array"), device)
    if describe(array, "the array", DTYPES).device is target:
        return array
    return upload(to_numpy(array), owner, target)
