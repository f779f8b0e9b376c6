"""Gluon is experimental and may change, so a kernel that the installed Triton cannot compile is offered no more."""

import contextlib
from collections.abc import Iterator

from unigemm.device import Device


class Usable:
    """Whether one kernel, in all its variants, still serves on each device."""

    def __init__(self) -> None:
        self._given_up: set[Device] = set()

    def on(self, device: Device) -> bool:
        return device.hardware.arch == "sm_90" and device not in self._given_up

    @contextlib.contextmanager
    def compiling(self, device: Device) -> Iterator[None]:
        """Gives up after an error, so that the dispatcher warns once, and not for each variant and class of problem."""
        try:
            yield
        except Exception as error:
            self._given_up.add(device)
            raise RuntimeError(f"{error} (no variant of this kernel is tried again)") from error
