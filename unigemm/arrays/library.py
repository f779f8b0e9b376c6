"""What the core asks of an array library."""

import abc
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from unigemm.device import Device
from unigemm.errors import BackendError, InvalidProblem, OutOfMemory
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, Shape, alignment_of, round_up
from unigemm.spec import ROLES

Allocator = Callable[[], tuple[Any, int]]  # gives a new array and its pointer
Watch = Callable[[list[Any], list[int]], bool]  # given arrays and their pointers, says that they must be read again


class Described(NamedTuple):
    """Where and how an array lies. Its dtype is not yet known to be supported."""

    pointer: int
    spec: ArraySpec
    device: Device
    writable: bool = True


class Library(abc.ABC):
    """An adapter for one kind of array."""

    # Whether results must go through `finish`.
    foreign: ClassVar[bool] = False
    # Whether its allocator gives a graph memory of its own during capture.
    captures_allocations: ClassVar[bool] = False

    def read(self, array: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        """Stores the array's pointer in `pointers[slot]`, and returns a value that fixes all else in `describe`.

        This runs for every new problem, so libraries override it with something quicker. It may replace
        `held[slot]`, which keeps the memory alive.
        """
        name = (*ROLES, "offsets")[slot] if len(held) >= len(ROLES) else "an operand"
        pointers[slot], *rest = self.describe(array, name)
        return type(array), *rest

    def watch(self, arrays: Mapping[int, Any]) -> Watch | None:
        """A test for arrays that were read as these were, by slot, but have since been changed in place."""
        return None

    def write_notice(self) -> Callable[[Any], object] | None:
        """A call that tells the library that one of its arrays is being overwritten, if it needs to know."""
        return None

    @abc.abstractmethod
    def describe(self, array: Any, name: str) -> Described:
        """The array's place and layout, or an error that calls it `name`."""

    @abc.abstractmethod
    def allocator(self, dtype: str, shape: Shape, device: Device) -> Allocator:
        """A call that makes an uninitialised row-major array on the current stream."""

    @abc.abstractmethod
    def view(self, memory: Any, spec: ArraySpec, offset: int) -> Any:
        """The array whose first element is `offset` bytes into a uint8 array from `allocator`."""

    def stream_reader(self, device: Device) -> Callable[[], int]:
        """A call that gives the library's current stream."""
        return int

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        """Makes `stream` the library's current one."""
        if stream:
            raise InvalidProblem(f"stream is {stream:#x}, but these arrays on {device} have no streams; leave it out")
        return nullcontext()

    def owner(self, device: Device) -> "Library":
        """The library that makes this one's new arrays on `device`."""
        return self if self.serves(device) else device.library

    def serves(self, device: Device) -> bool:
        """Whether the library can allocate on `device`."""
        return self is device.library

    def device_name(self, name: object) -> object:
        """What this library's users mean by a device's name."""
        return name

    def finish(self, result: Any, like: Any) -> Any:
        """Turns an array made by `owner` into one of the kind of `like`."""
        return result

    def allocate(self, dtype: str, shape: Shape, device: Device, purpose: str) -> tuple[Any, int]:
        """A new row-major array and its pointer."""
        nbytes = ArraySpec.dense(dtype, shape).nbytes
        check_fits(nbytes, device, purpose)
        try:
            return self.allocator(dtype, shape, device)()
        except Exception as error:
            raise allocation_error(error, nbytes, device, purpose) from error

    def empty(self, spec: ArraySpec, device: Device, purpose: str) -> tuple[Any, int]:
        """A new array with exactly this layout, and its pointer."""
        if spec == ArraySpec.dense(spec.dtype, spec.shape):
            return self.allocate(spec.dtype, spec.shape, device, purpose)
        low, high = spec.span
        offset = -low + (low + spec.alignment) % FULL_ALIGNMENT
        nbytes = round_up(offset + high, FULL_ALIGNMENT)
        memory, pointer = self.allocate("uint8", (nbytes,), device, purpose)
        return self.view(memory, spec, offset), pointer + offset


def element_layout(name: str, dtype: str, shape: Shape, byte_strides: Shape, itemsize: int, pointer: int) -> ArraySpec:
    """The layout of an array whose library counts strides in bytes."""
    if any(size > 1 and stride % itemsize for size, stride in zip(shape, byte_strides, strict=True)):
        raise InvalidProblem(f"{name} has strides of {byte_strides} bytes, which split its elements; pass a copy")
    return ArraySpec.strided(dtype, shape, [stride // itemsize for stride in byte_strides], alignment_of(pointer))


def out_of_memory(nbytes: int, device: Device, purpose: str) -> OutOfMemory:
    """The error for memory that cannot be had."""
    return OutOfMemory(
        f"{purpose} needs {nbytes / 2**30:,.2f} GiB, more than {device} has free (of "
        f"{device.hardware.memory_bytes / 2**30:,.1f} GiB); free some memory or split the problem"
    )


def allocation_error(error: Exception, nbytes: int, device: Device, purpose: str) -> BackendError:
    """The error for an allocation that a library refused. torch tells of a full memory only in words."""
    with device.current():  # a device that cannot be used at all, as after a fork, says why
        pass
    if isinstance(error, MemoryError) or "memory" in str(error):
        return out_of_memory(nbytes, device, purpose)
    return BackendError(f"{purpose} cannot be allocated on {device}: {error}")


def check_fits(nbytes: int, device: Device, purpose: str) -> None:
    """Refuses a size at once, where an overcommitting system would grant it and then kill the process."""
    if nbytes > device.hardware.memory_bytes:
        raise out_of_memory(nbytes, device, purpose)
