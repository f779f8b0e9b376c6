"""Launches work on a device, with scratch memory from the arrays' own library."""

from collections.abc import Sequence

from unigemm.arrays.library import Library, allocation_error, check_fits
from unigemm.device import Device
from unigemm.errors import BackendError, OutOfMemory, UnigemmError
from unigemm.hookspec import Fix, Launch, Step


class Runner:
    """A step bound to a device and to the library that provides its workspace.

    Each launch takes its workspace from the library's stream-ordered pool, so streams and graphs never share one.
    """

    __slots__ = ("_allocate", "_device", "_launch", "_library", "_name", "_nbytes", "fix")

    def __init__(self, name: str, step: Step, library: Library, device: Device) -> None:
        self._name, self._launch, self._nbytes = name, step.launch, step.workspace_bytes
        self._library, self._device = library.owner(device), device
        self.fix: Fix | None = None if self._nbytes else getattr(step.launch, "fix", None)
        if self._nbytes:
            check_fits(self._nbytes, device, f"the scratch memory of {name}")
            self._allocate = self._library.allocator("uint8", (self._nbytes,), device)

    def submit(self, pointers: Sequence[int], stream: int) -> None:
        """Launches on `stream`, which must be the library's current one. The last pointer is a placeholder."""
        device = self._device
        previous = device.enter()
        try:
            if not self._nbytes:
                self._launch(pointers, stream)
            elif self._library.captures_allocations or not device.capturing(stream):
                try:
                    _memory, workspace = self._allocate()
                except Exception as error:
                    purpose = f"the scratch memory of {self._name}"
                    raise allocation_error(error, self._nbytes, device, purpose) from error
                self._launch([*pointers[:-1], workspace], stream)
            else:
                with device.graph_memory(self._nbytes, stream) as workspace:
                    self._launch([*pointers[:-1], workspace], stream)
        except UnigemmError:
            raise
        except MemoryError as error:
            raise OutOfMemory(f"{self._name} ran out of memory; free some or split the problem") from error
        except Exception as error:
            raise BackendError(f"{self._name} failed with {type(error).__name__}: {error}") from error
        finally:
            if previous is not None:
                device.leave(previous)


def run_step(name: str, step: Step, pointers: Sequence[int], library: Library, device: Device) -> None:
    """Launches a transform once, on the library's current stream."""
    Runner(name, step, library, device).submit([*pointers, 0], library.stream_reader(device)())


def chain(calls: Sequence[tuple[Launch, Sequence[tuple[int, int]]]]) -> Launch:
    """One launch for several. Each of their pointers is given as a slot of its own pointers and a byte offset."""

    def launch(pointers: Sequence[int], stream: int) -> None:
        for inner, places in calls:
            inner([pointers[slot] + offset for slot, offset in places], stream)

    return launch
