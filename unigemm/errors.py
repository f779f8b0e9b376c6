"""What unigemm raises and warns of."""

import inspect
import warnings

_warned: set[object] = set()


class UnigemmError(Exception):
    """The base of every error that unigemm raises."""


class InvalidProblem(UnigemmError, ValueError):
    """An operand or an option makes no sense as given."""


class Unsupported(UnigemmError):
    """The request is valid, but nothing that is installed or allowed can serve it."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message  # without the description of the request


class VerificationError(UnigemmError):
    """A kernel gave a wrong result, and no other may take its place."""


class BackendError(UnigemmError):
    """A driver, a vendor library or a plugin failed."""


class OutOfMemory(BackendError, MemoryError):
    """A result or its scratch memory does not fit on the device."""


class KernelWarning(UserWarning):
    """A kernel or a plugin was set aside, so another one serves in its place."""


def warn(message: str) -> None:
    """Issues a KernelWarning that points at the caller's own code."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "unigemm":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KernelWarning, stacklevel=level)


def warn_once(subject: object, message: str) -> None:
    """Warns, unless this subject has been warned of."""
    if subject not in _warned:
        _warned.add(subject)
        warn(message)
