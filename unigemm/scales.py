"""Checks that scales and zero points fit their values, and works out the block that each covers."""

from unigemm.arrays import describe
from unigemm.device import Device
from unigemm.errors import InvalidProblem
from unigemm.layout import WHOLE, ArraySpec, Block, OperandSpec, Shape, broadcasts, grid_shape, simplest_block
from unigemm.spec import SCALE_DTYPES, ZERO_DTYPES


def as_matrix(values: ArraySpec) -> ArraySpec:
    """`values` with two axes or more: a vector is one row."""
    if not values.shape:
        raise InvalidProblem("values has no axes; pass a vector, a matrix or a batch of matrices")
    return values.with_axis(-2) if len(values.shape) == 1 else values


def scaled_operand(values: ArraySpec, device: Device, scale: object, zero: object, block: Block | None) -> OperandSpec:
    """The operand that `values` makes with the arrays `scale` and `zero`, either of which may be None."""
    values = as_matrix(values)
    grids: dict[str, ArraySpec] = {}
    for name, array, dtypes in (("scale", scale, SCALE_DTYPES), ("zero", zero, ZERO_DTYPES)):
        if array is not None:
            described = describe(array, name, dtypes)
            if described.device is not device:
                raise InvalidProblem(f"{name} is on {described.device}, but the values are on {device}; move it there")
            grids[name] = described.spec
    if block is None:
        evident = [_evident_block(name, grid.shape, values.shape) for name, grid in grids.items() if grid.size != 1]
        block = evident[0] if evident else WHOLE
        grids = {name: _single(grid) if grid.size == 1 else grid for name, grid in grids.items()}
    elif "zero" in grids and grids["zero"].size == 1:
        grids["zero"] = _single(grids["zero"])
    fitted = {name: _fit(name, grid, values.shape, block) for name, grid in grids.items()}
    covered = simplest_block(block, values.shape) if fitted else WHOLE
    return OperandSpec(values, fitted.get("scale"), fitted.get("zero"), covered)


def _single(grid: ArraySpec) -> ArraySpec:
    return grid._replace(shape=(), strides=())


def _evident_block(name: str, grid: Shape, shape: Shape) -> Block:
    rows, cols = shape[-2:]
    blocks: dict[Shape, Block] = {(rows, 1): (1, -1), (1, cols): (-1, 1), (1, 1): WHOLE}
    if grid[-2:] not in blocks:
        raise InvalidProblem(
            f"{name} has shape {grid}, which does not say what each one covers in values of shape {shape}; "
            f"give it the shape ({rows}, 1) or (1, {cols}), or pass block=(rows, cols)"
        )
    return blocks[grid[-2:]]


def _fit(name: str, grid: ArraySpec, shape: Shape, block: Block) -> ArraySpec:
    wanted = grid_shape(shape, block)
    if not grid.shape:
        return grid.broadcast_to(wanted)
    given = grid.shape
    if len(given) == 1 and 1 in wanted[-2:]:
        grid = grid.with_axis(-2 if wanted[-2] == 1 else -1)
    if grid.shape[-2:] != wanted[-2:] or not broadcasts(grid.shape, wanted):
        raise InvalidProblem(
            f"{name} has shape {given}, but values of shape {shape} in blocks of {block} need {wanted[-2:]}; "
            f"reshape or transpose it, or change block"
        )
    return grid.broadcast_to(wanted)
