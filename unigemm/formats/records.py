"""What passes between `Quantized` and a format."""

from typing import Any, NamedTuple, Protocol

from unigemm.errors import InvalidProblem
from unigemm.formats.words import Order
from unigemm.host_numbers import Array
from unigemm.layout import Block, Shape
from unigemm.storage import Stored


class Packed(NamedTuple):
    """The arguments of `Quantized.from_packed`. The arrays are not yet checked."""

    words: Any
    scale: Any
    zero: Any
    g_idx: Any
    block: Block | None
    order: Order | None
    shape: Shape | None

    def refuse(self, format: str, *names: str) -> None:
        """Refuses arguments that the format has no use for."""
        for name in names:
            if getattr(self, name) is not None:
                raise InvalidProblem(f"{name} is given, but {format} has none; leave it out")

    def trimmed(self, stored: Shape) -> Shape:
        """The operand's (k, n), given that of all the codes in the words."""
        if self.shape is not None and (self.shape[0] > stored[0] or self.shape[1] > stored[1]):
            raise InvalidProblem(f"shape is {self.shape}, but words holds only (k, n) = {stored}; give the true sizes")
        return self.shape or stored


class Decoded(NamedTuple):
    """A [k, n] operand whose int8 codes are on a device, and whose scales and zero points are on the host."""

    codes: Stored
    dtype: str
    scale: Array | None
    zero: Array | None
    block: Block | None


class Weights(NamedTuple):
    """A [k, n] operand on the host, with one code to an element."""

    codes: Array
    dtype: str
    scale: Array | None
    zero: Array | None
    block: Block
    keeps_zero: bool = False  # even if the format could leave these zero points out, since other experts need theirs


class Format(Protocol):
    """A way to store 4-bit weights."""

    @property
    def name(self) -> str:
        """What `format=` calls it."""

    @property
    def unit(self) -> float:
        """What a code of 1 means before any scale."""

    def decode(self, packed: Packed) -> Decoded:
        """The operand that the arrays stand for."""

    def encode(self, weights: Weights) -> dict[str, Any]:
        """The arguments for `from_packed`, on the host. Those that are None are not needed."""
