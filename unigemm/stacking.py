"""Joins quantized matrices along a new first axis, as a grouped product takes its experts."""

from collections.abc import Sequence
from typing import Any

from unigemm.dtypes import FOUR_BIT
from unigemm.errors import InvalidProblem
from unigemm.layout import WHOLE, ArraySpec, OperandSpec, grid_shape, verbatim
from unigemm.plugins import transforms_for
from unigemm.storage import Stored, in_best_packing, in_portable_packing
from unigemm.transfer import idle_stream

_INT4_ZERO = 8  # int4 is stored as uint4 with this zero point would be


def _kind(part: Stored, with_zeros: bool) -> str:
    """All that the matrices must have in common. Formats with zero points give int4 for a matrix that needs none."""
    values, scale, zero, block, _ = part.operand
    as_uint4 = with_zeros and values.dtype == "int4" and not zero
    zeros = "integer" if as_uint4 or (zero and zero.dtype.startswith("int")) else zero and zero.dtype
    grids = f"{scale.dtype if scale else 'no'} scales and {zeros or 'no'} zero points for blocks of {block}"
    return f"{'uint4' if as_uint4 else values.dtype} {values.shape} on {part.device}, with {grids}"


def _stacked(parts: Sequence[Stored], slot: int, layout: ArraySpec, factors: Sequence[float]) -> tuple[Any, int]:
    """One of the parts' three arrays times each part's factor. A part that lacks the array gives its factor alone."""
    device, transforms = parts[0].device, transforms_for(parts[0].device)
    array, pointer = parts[0].library.owner(device).empty(layout, device, "the stacked weights")
    for index, (part, factor) in enumerate(zip(parts, factors, strict=True)):
        offset, target = layout.part([slice(index, index + 1), *(slice(0, size) for size in layout.shape[1:])])
        if source := part.operand.arrays[slot]:
            step = transforms.convert(*verbatim(OperandSpec(source.with_axis(-3)), target, factor), factor)
            part.launch("stacking", step, [part.pointers[slot], 0, 0, pointer + offset])
        else:
            part.launch("stacking", transforms.spread(None, WHOLE, target, factor), [0, pointer + offset])
    return array, pointer


def _stacked_codes(parts: Sequence[Stored], layout: ArraySpec) -> tuple[Any, int]:
    library, device, nbytes = parts[0].library, parts[0].device, layout.span[1] // len(parts)
    array, pointer = library.allocate("uint8", (layout.span[1],), device, "the stacked weights")
    stream = idle_stream(library, device, "make 4-bit weights")
    with device.current():
        for index, part in enumerate(parts if nbytes else ()):
            device.copy(pointer + index * nbytes, part.pointers[0], nbytes, stream)
    return array, pointer


def stack(parts: Sequence[Stored], factors: Sequence[float]) -> tuple[Stored, float]:
    """A copy of matrices that are each scaled by a factor, and the factor left. Ones that differ join the scales."""
    model = max((part.operand for part in parts), key=lambda operand: operand.zero is not None)
    kinds = [_kind(part, bool(model.zero)) for part in parts]
    if odd := next((index for index, kind in enumerate(kinds) if kind != kinds[0]), 0):
        raise InvalidProblem(f"matrix {odd} is {kinds[odd]}, but the first is {kinds[0]}; quantize them all alike")
    parts = [in_portable_packing(part) for part in parts]
    shape, ones = (len(parts), *model.values.shape), [1.0] * len(parts)
    grid = grid_shape(shape, model.block)

    if four_bit := model.values.dtype in FOUR_BIT:
        values = ArraySpec.packed(model.values.dtype, shape)
    else:
        values = ArraySpec.dense(model.values.dtype, shape, column_major=model.values.column_major)
    scale, zero = (array and ArraySpec.dense(array.dtype, grid) for array in (model.scale, model.zero))
    if zero and any(part.operand.zero and part.operand.zero.dtype != zero.dtype for part in parts):
        zero = zero._replace(dtype="int64")  # they are integers of several widths
    if folded := len(set(factors)) > 1:
        scale = scale if scale and scale.dtype == "float64" else ArraySpec.dense("float32", grid)
    made: list[tuple[Any, int]] = [
        _stacked_codes(parts, values) if four_bit else _stacked(parts, 0, values, ones),
        _stacked(parts, 1, scale, factors if folded else ones) if scale else (None, 0),
        _stacked(parts, 2, zero, [1 if part.operand.zero else _INT4_ZERO for part in parts]) if zero else (None, 0),
    ]
    arrays, pointers = zip(*made, strict=True)
    operand = OperandSpec(values, scale, zero, model.block, parts[0].operand.packing)
    stacked = Stored(operand, arrays, pointers, parts[0].library, parts[0].device)
    return in_best_packing(stacked) if four_bit else stacked, 1.0 if folded else factors[0]
