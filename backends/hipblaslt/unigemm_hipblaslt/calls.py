"""Turns hip-python's status codes into exceptions."""

from typing import Any

from rocm.bindings import hip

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
