"""A card that is not here, for `explain(arch=...)`.

A plugin names the ones that it knows in a function `architectures()`, which returns a `Hardware` for a typical card of
each. A backend that is asked for offers on one says what it expects, without its vendor library.
"""

from typing import Any, NoReturn

from unigemm.device import Device, Hardware
from unigemm.errors import Unsupported
from unigemm.hookspec import Offer


class AbsentDevice(Device):
    """It can be planned for, and nothing else."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(0, hardware)
        self.name = hardware.arch

    def refuse(self, *ignored: Any, **named: Any) -> NoReturn:
        raise Unsupported(f"{self} stands for a card that is not here; it can only be explained")

    @property
    def library(self) -> NoReturn:
        self.refuse()

    download = upload = copy = synchronize = time_us = refuse

    def library_offer(self, time_us: float) -> Offer:
        """Stands for whichever kernel a vendor library would choose."""
        return Offer("a kernel of the library's choice", time_us, self.refuse)
