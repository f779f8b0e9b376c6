"""4-bit weights as other libraries store them."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from unigemm.errors import InvalidProblem, Unsupported
from unigemm.formats.floats import FLOAT_FORMATS
from unigemm.formats.integers import INTEGER_FORMATS
from unigemm.formats.records import Format, Packed, Weights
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


def by_expert(**stacked: Any) -> list[dict[str, Any]]:
    """Each expert's part of the arguments of `from_packed`. A number, or one `global_scale`, serves them all."""
    count = stacked["words"].shape[0]
    if not count:
        raise InvalidProblem(f"words has shape {tuple(stacked['words'].shape)}, and so no experts; give one or more")
    shapes = {name: tuple(getattr(given, "shape", ())) for name, given in stacked.items()}
    shared = {name for name, shape in shapes.items() if not shape or (name == "global_scale" and shape == (1,))}
    for name in stacked.keys() - shared:
        if shapes[name][0] != count:
            raise InvalidProblem(
                f"{name} has shape {shapes[name]}, but words has {count} experts; give it that first axis"
            )
    return [{name: x if name in shared else x[expert] for name, x in stacked.items()} for expert in range(count)]


def encode(layout: Format, weights: Weights) -> dict[str, Any]:
    """`Format.encode`, for one matrix or for a stack of them."""
    if weights.codes.ndim == 2:
        return layout.encode(weights)
    arrays = {name: x for name in ("codes", "scale", "zero") if (x := getattr(weights, name)) is not None}
    parts = ({name: x[expert] for name, x in arrays.items()} for expert in range(len(weights.codes)))
    each = [layout.encode(weights._replace(**part, keeps_zero="zero" in arrays)) for part in parts]
    return {name: np.stack([x[name] for x in each]) if isinstance(y, np.ndarray) else y for name, y in each[0].items()}


def repack(layout: Format, packed: Packed) -> tuple[Stored, Block | None]:
    """The weights in unigemm's own storage on the device of their words, and the block of their scales."""
    codes, dtype, scale, zero, block = layout.decode(packed)
    library, device = codes.library.owner(codes.device), codes.device
    scale, zero = (None if grid is None else upload(grid, library, device) for grid in (scale, zero))
    operand = scaled_operand(codes.operand.values, device, scale, zero, block)
    return pack_codes(stored_arrays(operand, [codes.arrays[0], scale, zero]), dtype, check=False), block
