"""Calls into hip-python, whose status codes become exceptions here."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rocm.bindings import hip
from rocm.bindings.util.paths import get_library_path

from unigemm.errors import BackendError, OutOfMemory


def call(function: Any, *arguments: object) -> Any:
    """Calls a function of hip-python, and returns its output if it has one."""
    status, *outputs = function(*arguments)
    if status:
        # HIP also keeps the error for the next caller who asks, who would be torch or hipBLASLt.
        hip.hipGetLastError()
        error = OutOfMemory if status is hip.hipError_t.hipErrorOutOfMemory else BackendError
        raise error(f"{function.__name__} failed with {status.name}")
    return outputs[0] if outputs else None


@functools.cache
def _exchange_capture_mode() -> Any:
    """hip-python takes this function's argument for an output, and so cannot pass a mode."""
    return ctypes.CDLL(get_library_path("amdhip64").decode()).hipThreadExchangeStreamCaptureMode


@contextmanager
def beside_any_capture() -> Iterator[None]:
    """Lets this thread allocate and load modules without spoiling a graph capture that is under way."""
    mode = ctypes.c_int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
    _exchange_capture_mode()(ctypes.byref(mode))
    try:
        yield
    finally:
        _exchange_capture_mode()(ctypes.byref(mode))
