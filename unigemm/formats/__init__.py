"""4-bit weights as other libraries store them."""

import numbers
from collections.abc import Sequence
from typing import Any

from unigemm.errors import InvalidProblem, Unsupported
from unigemm.formats.floats import FLOAT_FORMATS
from unigemm.formats.integers import INTEGER_FORMATS
from unigemm.formats.records import Format, Packed
from unigemm.formats.tiled import TILED_FORMATS
from unigemm.layout import Block, Shape
from unigemm.scales import scaled_operand
from unigemm.storage import Stored, pack_codes, stored_arrays
from unigemm.transfer import upload

_ALL: tuple[Format, ...] = (*TILED_FORMATS, *INTEGER_FORMATS, *FLOAT_FORMATS)
FORMATS = {layout.name: layout for layout in _ALL}


def find(name: object) -> Format:
    """The format of that name."""
    if not isinstance(name, str) or name not in FORMATS:
        raise Unsupported(f"format is {name!r}, which unigemm does not read; it reads {', '.join(FORMATS)}")
    return FORMATS[name]


def checked_shape(shape: Any) -> Shape:
    """`shape` as a pair of sizes, or an error that names it."""
    sizes = shape.tolist() if hasattr(shape, "tolist") else shape
    pair = isinstance(sizes, Sequence) and len(sizes) == 2
    if not (pair and all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes)):
        raise InvalidProblem(f"shape is {shape!r}; give (k, n), two whole numbers")
    return int(sizes[0]), int(sizes[1])


def repack(layout: Format, packed: Packed) -> tuple[Stored, Block | None]:
    """The weights in unigemm's own storage on the device of their words, and the block of their scales."""
    codes, dtype, scale, zero, block = layout.decode(packed)
    library, device = codes.library.owner(codes.device), codes.device
    scale, zero = (None if grid is None else upload(grid, library, device) for grid in (scale, zero))
    operand = scaled_operand(codes.operand.values, device, scale, zero, block)
    return pack_codes(stored_arrays(operand, [codes.arrays[0], scale, zero]), dtype, check=False), block
