"""Devices: what the core asks of the hardware that holds the arrays."""

import abc
import ctypes
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from unigemm.dtypes import DTYPES, FOUR_BIT, FP8, WIDE_FLOATS, holds
from unigemm.errors import Unsupported
from unigemm.spec import GemmSpec

if TYPE_CHECKING:
    from unigemm.arrays.library import Library


class Hardware(NamedTuple):
    """What planning needs to know of a device. The rates serve only to rank kernels and rewrites."""

    kind: str  # "cpu", "cuda" or "hip"
    model: str
    arch: str  # such as "sm_90" or "gfx942"
    units: int  # multiprocessors, compute units or cores
    memory_bytes: int
    shared_bytes: int  # that one block of threads may use
    bytes_per_us: float
    flops_per_us: Mapping[str, float]  # by the dtype that is multiplied; it lists the fp8 types that are native
    simulated: bool = False

    @property
    def fp8(self) -> tuple[str, ...]:
        """The fp8 types that the matrix units multiply, the e4m3 one first."""
        return tuple(name for name in FP8 if name in self.flops_per_us)

    def math_dtype(self, spec: GemmSpec) -> str:
        """The fastest type in which the values of `a` and `b` can be multiplied exactly as they are."""
        if spec.accumulator != "float32":
            return "int8" if spec.accumulator == "int32" else "float64"
        a, b = spec.a.dtype, spec.b.dtype
        if a in self.fp8 and b in (*self.fp8, *FOUR_BIT):
            return a
        if a == "int8" and DTYPES[b].integer:
            return a
        return next(wide for wide in WIDE_FLOATS if holds(wide, a) and holds(wide, b))

    def ideal_us(self, spec: GemmSpec, dtype: str | None = None) -> float:
        """The time that arithmetic in `dtype`, or else memory traffic, sets as a floor for `spec`."""
        arithmetic_us = spec.flops / self.flops_per_us[dtype or self.math_dtype(spec)]
        return max(arithmetic_us, spec.traffic_bytes / self.bytes_per_us)


class KernelImage(NamedTuple):
    """A compiled kernel."""

    binary: bytes
    name: str
    threads: int
    shared_bytes: int
    overlaps: bool = False  # may start before the previous kernel ends, and waits for it by itself
    cluster: int = 1  # blocks that run together and can reach each other's shared memory


class Device(abc.ABC):
    """One CPU or GPU. Pointers and streams are plain integers, and stream 0 is the default one."""

    def __init__(self, index: int, hardware: Hardware) -> None:
        self.index = index
        self.hardware = hardware
        self.kind = hardware.kind
        self.name = "cpu" if self.kind == "cpu" else f"{self.kind}:{index}"
        self._kept_for_graphs: list[Any] = []

    def __repr__(self) -> str:
        return self.name

    @property
    @abc.abstractmethod
    def library(self) -> "Library":
        """The array library that NumPy arrays become on this device."""

    def enter(self) -> object:
        """Makes the device current in this thread. Unless it returns None, `leave` must get what it returns."""
        return None

    def leave(self, previous: object) -> None:  # noqa: B027 (only devices whose `enter` returns something need it)
        """Undoes `enter`."""

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device current for planning and copying. The methods below are called within it or `enter`."""
        previous = self.enter()
        try:
            yield
        finally:
            if previous is not None:
                self.leave(previous)

    @abc.abstractmethod
    def download(self, host: int, pointer: int, width: int, height: int, pitch: int, stream: int) -> None:
        """Copies `height` runs of `width` bytes, `pitch` bytes apart, to consecutive host memory, and waits."""

    @abc.abstractmethod
    def upload(self, pointer: int, host: int, nbytes: int, stream: int) -> None:
        """Copies from the host, and waits."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copies within the device, in stream order."""

    @abc.abstractmethod
    def synchronize(self, stream: int) -> None:
        """Waits for the stream."""

    @abc.abstractmethod
    def time_us(self, work: Callable[[], object], stream: int) -> float:
        """How long the stream takes for what `work` puts on it."""

    def capturing(self, stream: int) -> bool:
        """Whether the stream is being captured into a graph."""
        return False

    def graph_memory(self, nbytes: int, stream: int) -> AbstractContextManager[int]:
        """A pointer to memory that belongs to the graph being captured."""
        raise Unsupported(f"{self.name} cannot take scratch memory during graph capture")

    def keep_for_graph(self, owner: object, stream: int) -> None:
        """Keeps `owner` alive at least as long as the graph being captured."""
        self._kept_for_graphs.append(owner)

    def new_stream(self) -> AbstractContextManager[int]:
        """A stream that waits for no other, until the block ends."""
        raise Unsupported(f"{self.name} makes no streams")

    def graph_of(self, work: Callable[[], object], stream: int) -> AbstractContextManager[Callable[[], None]]:
        """Captures what `work` puts on `stream`, and gives a call that replays it there, until the block ends."""
        raise Unsupported(f"{self.name} has no graphs")

    def launcher(self, image: KernelImage, blocks: int, parameters: int) -> Callable[[int], None]:
        """A call that launches `image` on a stream, for one thread at a time.

        `parameters` is the address of the `void *[]` of its arguments, which each launch reads anew.
        """
        raise Unsupported(f"{self.name} runs no compiled kernels")

    def fixed_launcher(self, image: KernelImage, blocks: int, parameters: int, stream: int) -> Callable[[], int]:
        """The same for one stream and any threads. It returns 0, or else has not launched, as in another context."""
        return lambda: 1


class HostDevice(Device):
    """The CPU, whose memory the core reads for itself."""

    def __init__(self) -> None:
        cores = os.cpu_count() or 1
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        rates = dict.fromkeys((*WIDE_FLOATS, "int8"), 5e4 * cores) | {"float64": 2.5e4 * cores}
        super().__init__(0, Hardware("cpu", f"{cores} cores", platform.machine(), cores, memory, 0, 1e4, rates))

    @property
    def library(self) -> "Library":
        from unigemm.arrays.numpy_library import LIBRARY

        return LIBRARY

    def download(self, host: int, pointer: int, width: int, height: int, pitch: int, stream: int) -> None:
        for run in range(height):
            ctypes.memmove(host + run * width, pointer + run * pitch, width)

    def upload(self, pointer: int, host: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(pointer, host, nbytes)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def synchronize(self, stream: int) -> None:
        """Work on the CPU is done when its call returns."""

    def new_stream(self) -> AbstractContextManager[int]:
        return nullcontext(0)

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6


HOST = HostDevice()
