"""Arrays of any other library that speaks DLPack, such as JAX.

Such a library has no current stream to join, so its arrays are waited for, and so are the results.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from unigemm.arrays import describe
from unigemm.arrays.dlpack import DEVICE_TYPES, describe_capsule, make_capsule
from unigemm.arrays.library import Described, Library, Watch
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem


class _Exported:
    """A finished result, for another library's `from_dlpack`."""

    def __init__(self, array: object) -> None:
        self.array, self.described = array, describe(array, "the result", DTYPES)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **ignored: object) -> Any:
        return make_capsule(self.described, self.array, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPES[self.described.device.kind], self.described.device.index


class DlpackLibrary(Library):
    foreign = True

    def watch(self, arrays: Mapping[int, Any]) -> Watch:
        return lambda held, pointers: True  # JAX, for one, may give an array's memory to another at any time

    def describe(self, array: Any, name: str) -> Described:
        try:
            try:
                capsule = array.__dlpack__(max_version=(1, 1))
            except TypeError:  # the protocol's way to find a producer from before version 1
                capsule = array.__dlpack__()
        except Exception as error:
            raise InvalidProblem(f"{name} cannot be shared through DLPack ({error}); pass a concrete array") from error
        described = describe_capsule(capsule, name)
        with described.device.current():
            described.device.synchronize(0)  # the producer has ordered its work before the default stream
        return described

    def allocator(self, *ignored: object) -> NoReturn:
        raise NotImplementedError("`owner` makes the arrays")

    def view(self, *ignored: object) -> NoReturn:
        raise NotImplementedError("`owner` makes the arrays")

    def stream_reader(self, device: Device) -> Callable[[], int]:
        return device.library.stream_reader(device)

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        return device.library.using(stream, device)

    def finish(self, result: Any, like: Any) -> Any:
        exported = _Exported(result)
        device = exported.described.device
        with device.current():
            device.synchronize(self.stream_reader(device)())
        package = sys.modules.get(type(like).__module__.partition(".")[0])
        namespace = like.__array_namespace__() if hasattr(like, "__array_namespace__") else package
        from_dlpack = getattr(namespace, "from_dlpack", None)
        finished = from_dlpack(exported) if from_dlpack else result
        if (dtype := exported.described.spec.dtype) != describe(finished, "the result", DTYPES).spec.dtype:
            raise InvalidProblem(f"the result is {dtype}, which a's library would narrow; for JAX, set jax_enable_x64")
        return finished


LIBRARY = DlpackLibrary()
