"""Watches the memory around a product: a poisoned result between guard bands, and inputs that must not change."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from unigemm.arrays import describe
from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.host_memory import download, fetcher, host_view
from unigemm.host_numbers import Array, cuts
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, round_up
from unigemm.problem import GemmProblem

_GUARD_BYTES = 4096
_CHUNK_BYTES = 1 << 26


def _poison(dtype: str) -> int:
    """A byte that makes NaN, or for integers a value that no case gives."""
    return 0xA5 if DTYPES[dtype].integer else 0x80 if dtype.endswith("fnuz") else 0xFF


def poison_ends(layout: ArraySpec, pointer: int, device: Device, stream: int) -> None:
    """Spoils the first and the last element, since a result's memory often holds the right values from last time."""
    element = np.full(layout.itemsize, _poison(layout.dtype), np.uint8)
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    with device.current():
        for offset in (0, last * layout.itemsize):
            device.upload(pointer + offset, element.ctypes.data, element.nbytes, stream)


def _chunks(device: Device, pointer: int, nbytes: int) -> Iterator[Array]:
    with device.current():
        fetch = fetcher(device, 0)
        for cut in cuts(nbytes, _CHUNK_BYTES):
            yield fetch(pointer + cut.start, ArraySpec.dense("uint8", (cut.stop - cut.start,)))


def _checksum(device: Device, pointer: int, nbytes: int) -> list[int]:
    return [zlib.crc32(chunk.data) for chunk in _chunks(device, pointer, nbytes)]


def input_checksums(problem: GemmProblem) -> dict[str, list[int]]:
    """A checksum of the memory of each input, by role."""
    checksums = {}
    for role, array in zip(problem.spec.roles, problem._held, strict=True):
        if role != "d" and hasattr(array, "shape"):
            pointer, layout, device, _ = describe(array, role, DTYPES)
            checksums[role] = _checksum(device, pointer + layout.span[0], layout.span[1] - layout.span[0])
    return checksums


class GuardedResult:
    """An `out` of a given layout, in memory that reaches beyond it on both sides. All work is on the default stream."""

    def __init__(self, layout: ArraySpec, device: Device, library: Library | None = None) -> None:
        library = library or device.library
        self.layout, self.device, self.byte = layout, device, _poison(layout.dtype)
        low, high = layout.span
        self.offset = _GUARD_BYTES - low + (low + layout.alignment) % FULL_ALIGNMENT
        self.nbytes = round_up(self.offset + high + _GUARD_BYTES, FULL_ALIGNMENT)
        memory, self.start = library.allocate("uint8", (self.nbytes,), device, "the guarded result")
        self.array: Any = library.view(memory, layout, self.offset)
        self.pointer = self.start + self.offset

    def poison(self, c_pointer: int | None = None) -> None:
        """Fills it all with poison, and then the result's own elements from a dense `c`, if there is one."""
        filled = min(self.nbytes, 1 << 20)
        pattern = np.full(filled, self.byte, np.uint8)
        with self.device.current():
            self.device.upload(self.start, pattern.ctypes.data, filled, 0)
            while filled < self.nbytes:
                self.device.copy(self.start + filled, self.start, min(filled, self.nbytes - filled), 0)
                filled *= 2
            if c_pointer is not None:
                self.device.copy(self.pointer, c_pointer, self.layout.nbytes, 0)

    def checksum(self) -> list[int]:
        return _checksum(self.device, self.start, self.nbytes)

    def fault(self, *, scan: bool = True) -> str | None:
        """A write outside the result, or with `scan` elements that were not written. No NaN may be due in them."""
        if (offset := self._stray_write()) is not None:
            return f"it wrote outside the result, {offset} bytes from its first element"
        low, high = self.layout.span
        # A narrow integer can equal the poison by right.
        if scan and high - low == self.layout.nbytes and self.layout.dtype != "int8" and (count := self._unwritten()):
            return f"{count:,} of {self.layout.size:,} elements are unwritten"
        return None

    def _stray_write(self) -> int | None:
        """The offset from the result's first element of the first byte that was written but is not the result's."""
        low, high = self.layout.span
        gapless = high - low == self.layout.nbytes
        bands = [(0, self.offset + low), (self.offset + high, self.nbytes)] if gapless else [(0, self.nbytes)]
        for start, end in bands:
            with self.device.current():
                memory = download(self.start + start, ArraySpec.dense("uint8", (end - start,)), self.device, 0)
            if not gapless:
                self._bits(host_view(memory.ctypes.data + self.offset, self.layout))[...] = self._poisoned_element()
            if (changed := np.flatnonzero(memory != self.byte)).size:
                return start + int(changed[0]) - self.offset
        return None

    def _unwritten(self) -> int:
        """How many elements of a gapless result still hold poison."""
        chunks = _chunks(self.device, self.pointer + self.layout.span[0], self.layout.nbytes)
        return sum(int(np.count_nonzero(self._bits(chunk) == self._poisoned_element())) for chunk in chunks)

    def _bits(self, array: Array) -> Array:
        return array.view(f"u{self.layout.itemsize}")

    def _poisoned_element(self) -> int:
        return int.from_bytes(bytes([self.byte]) * self.layout.itemsize)
