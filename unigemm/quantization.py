"""quantize: turns a float array into a Quantized operand, on the array's own device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unigemm.arrays import READERS, describe, library_of
from unigemm.arrays.library import Allocator, Library, allocation_error
from unigemm.cache import BoundedCache
from unigemm.device import Device
from unigemm.dtypes import DTYPES, FOUR_BIT, WIDE_FLOATS, dtype_name, is_number
from unigemm.errors import InvalidProblem
from unigemm.execution import Runner
from unigemm.layout import WHOLE, ArraySpec, Block, OperandSpec, grid_shape, simplest_block
from unigemm.plugins import transforms_for
from unigemm.quantized import QUANTIZED_DTYPES, Quantized, make_8bit
from unigemm.scales import as_matrix, scaled_operand
from unigemm.spec import checked_block, finite_number
from unigemm.storage import Stored, pack_codes


class _Recipe(NamedTuple):
    """How arrays of one layout are quantized."""

    source: ArraySpec
    target: OperandSpec
    dtype: str
    allocators: Sequence[Allocator | None]  # of the values, scales and zero points that are made
    runner: Runner
    library: Library
    device: Device


_recipes: BoundedCache[_Recipe] = BoundedCache(4096)


def quantize(
    x: Any, dtype: object, *, block: Sequence[int] | None = None, symmetric: bool = True, scale: Any = None
) -> Quantized:
    """`x` rounded to `dtype`, with one scale for each `block`, or one in all.

    A scale maps the block's largest magnitude to the dtype's largest value. With `symmetric=False`, a scale and an
    integer zero point map the block's range, 0 included, to the dtype's. A given `scale` is used as it is, and what
    it cannot reach saturates, NaN becoming an integer's 0. Otherwise a block with NaN or infinity gets such a scale.
    """
    extents = None if block is None else checked_block("block", block)
    factor = 1.0
    if scale is not None and is_number(scale):
        factor, scale, extents = finite_number("scale", scale), None, None
        if not np.float32(factor):
            raise InvalidProblem(f"scale is {factor}, by which nothing can be divided; leave it out to have one found")
        found = False
    else:
        found = scale is None
    held, pointers = [x, None, scale, None], [0] * 5
    key = (
        READERS[type(x)](x, held, pointers, 0),
        None if scale is None else READERS[type(scale)](scale, held, pointers, 2),
        dtype if isinstance(dtype, str) else dtype_name(dtype, "the quantized operand", QUANTIZED_DTYPES),
        extents,
        bool(symmetric),
        found,
        factor,
    )
    recipe = _recipes.get(key) or _recipes.add(key, _recipe(held[0], held[2], *key[2:]))
    library, device = recipe.library, recipe.device
    try:
        for slot, allocate in enumerate(recipe.allocators, 1):
            if allocate:
                held[slot], pointers[slot] = allocate()
    except Exception as error:
        raise allocation_error(error, recipe.target.values.nbytes, device, "the quantized array") from error
    recipe.runner.submit(pointers, library.stream_reader(device)())
    if recipe.dtype in FOUR_BIT:
        stored = pack_codes(Stored(recipe.target, held[1:], pointers[1:4], library, device), recipe.dtype, check=False)
        return Quantized._from_storage(stored, recipe.source.shape, extents, factor)
    values, scales, zeros = (None if part is None else library.finish(part, x) for part in held[1:])
    return make_8bit((values, scales if found else scale, zeros), extents, factor, recipe.source.dtype)


def _recipe(
    x: Any, scale: Any, dtype: str, block: Block | None, symmetric: bool, find_scales: bool, factor: float
) -> _Recipe:
    dtype = dtype_name(dtype, "the quantized operand", QUANTIZED_DTYPES)
    if not symmetric and not (DTYPES[dtype].integer and find_scales):
        reason = f"{dtype} has no zero points" if find_scales else "a given scale has no zero point"
        raise InvalidProblem(f"symmetric is False, but {reason}; leave it out")
    _, given, device, _ = describe(x, "x", WIDE_FLOATS)
    library, source = library_of(x, "x"), as_matrix(given)
    owner = library.owner(device)

    # The values keep the order that x has, so that the transpose of [n, k] weights stays contiguous along k.
    by_column = source.column_major and len(given.shape) > 1
    values = ArraySpec.dense("int8" if dtype in FOUR_BIT else dtype, source.shape, column_major=by_column)
    allocators: list[Allocator | None] = [_allocator(owner, values, given.shape, by_column, device), None, None]
    if find_scales:
        # 16-bit scales halve what a product reads besides its 4-bit weights.
        narrow = dtype in FOUR_BIT and source.itemsize == 2
        extents = simplest_block(block or WHOLE, source.shape)
        grid = grid_shape(source.shape, extents)
        made = grid if block else ()
        scales = ArraySpec.dense(source.dtype if narrow else "float32", made).broadcast_to(grid)
        target = OperandSpec(values, scales, None, extents)
        allocators[1] = owner.allocator(scales.dtype, made, device)
    else:
        target = scaled_operand(values, device, scale, None, block)
    if not symmetric or dtype == "uint4":
        grid = grid_shape(source.shape, target.block)
        made = grid if block or scale is not None else ()
        target = target._replace(zero=ArraySpec.dense("int8", made).broadcast_to(grid))
        allocators[2] = owner.allocator("int8", made, device)
    method = "given" if not find_scales else "symmetric" if symmetric else "asymmetric"
    step = transforms_for(device).quantize(source, target, dtype, method, factor)
    return _Recipe(given, target, dtype, allocators, Runner("quantization", step, library, device), library, device)


def _allocator(
    library: Library, values: ArraySpec, shape: tuple[int, ...], by_column: bool, device: Device
) -> Allocator:
    if not by_column:
        return library.allocator(values.dtype, shape, device)
    transposed = library.allocator(values.dtype, values.T.shape, device)

    def allocate() -> tuple[Any, int]:
        array, pointer = transposed()
        return array.mT, pointer

    return allocate
