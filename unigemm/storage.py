"""Operands as they lie on a device, and the storage that unigemm owns for 4-bit weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unigemm.arrays import describe, library_of
from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.execution import run_step
from unigemm.hookspec import Packing, Step
from unigemm.layout import PORTABLE, ArraySpec, OperandSpec, verbatim
from unigemm.plugins import transforms_for
from unigemm.transfer import idle_stream, to_numpy

_CODE_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "float4_e2m1fn": (0, 15)}
# One more than the codes, as GPTQ needs. A code less such a zero point is still exact in fp8.
_ZERO_RANGES = {"int4": (-8, 8), "uint4": (0, 16)}


class Stored(NamedTuple):
    """An operand's layout, and the values, scales and zero points that hold it."""

    operand: OperandSpec
    arrays: Sequence[Any]
    pointers: Sequence[int]
    library: Library
    device: Device

    def launch(self, name: str, step: Step, pointers: Sequence[int]) -> None:
        run_step(name, step, pointers, self.library, self.device)

    def convert(self, source: OperandSpec, pointers: Sequence[int], dtype: str, factor: float = 1.0) -> tuple[Any, int]:
        """A new row-major array of `source * factor`, on the same device, and its pointer."""
        shape = source.values.shape
        array, pointer = self.library.owner(self.device).allocate(dtype, shape, self.device, "the converted array")
        step = transforms_for(self.device).convert(*verbatim(source, ArraySpec.dense(dtype, shape), factor), factor)
        self.launch("conversion", step, [*pointers, pointer])
        return array, pointer


def stored_arrays(operand: OperandSpec, arrays: Sequence[Any]) -> Stored:
    """An operand whose layout is known, with the places of its arrays looked up."""
    described = [None if array is None else describe(array, "the operand", DTYPES) for array in arrays]
    pointers = [place.pointer if place else 0 for place in described]
    return Stored(operand, arrays, pointers, library_of(arrays[0], "values"), describe(arrays[0], "", DTYPES).device)


def _check_range(source: Stored, name: str, slot: int, array: ArraySpec, dtype: str, limits: tuple[int, int]) -> None:
    if array.size:
        found, pointer = source.library.owner(source.device).allocate("float32", (2,), source.device, "a range check")
        source.launch("a range check", transforms_for(source.device).extremes(array), [source.pointers[slot], pointer])
        low, high = to_numpy(found)
        if low < limits[0] or high > limits[1]:
            raise InvalidProblem(
                f"{name} runs from {low:.0f} to {high:.0f}, but with {dtype} it must lie within {limits[0]} to "
                f"{limits[1]}; give one code to an element, or use Quantized.from_packed for packed words"
            )


def pack_codes(codes: Stored, dtype: str, *, check: bool) -> Stored:
    """Copies integer codes, their scales and their zero points into new storage, in the device's best packing."""
    source, device = codes.operand, codes.device
    idle_stream(codes.library, device, "make 4-bit weights")
    if source.zero and dtype not in _ZERO_RANGES:
        raise InvalidProblem(f"zero is given, but {dtype} has no zero points; leave it out")
    if check:
        _check_range(codes, "values", 0, source.values, dtype, _CODE_RANGES[dtype])
        if source.zero and DTYPES[source.zero.dtype].integer:
            _check_range(codes, "zero", 2, source.zero, dtype, _ZERO_RANGES[dtype])
    library, values = codes.library.owner(device), ArraySpec.packed(dtype, source.values.shape)
    copies = [library.allocate("uint8", (values.span[1],), device, "the packed weights")]
    codes.launch("packing", transforms_for(device).pack(source.values, values), [codes.pointers[0], copies[0][1]])
    grids: list[ArraySpec | None] = []
    for grid, pointer in zip(source.arrays[1:], codes.pointers[1:], strict=True):
        kept = grid and ArraySpec.dense("int8" if DTYPES[grid.dtype].integer else grid.dtype, grid.shape)
        copies.append(codes.convert(OperandSpec(grid), [pointer, 0, 0], kept.dtype) if grid and kept else (None, 0))
        grids.append(kept)
    arrays, pointers = zip(*copies, strict=True)
    operand = OperandSpec(values, grids[0], grids[1], source.block, PORTABLE)
    return in_best_packing(Stored(operand, arrays, pointers, library, device))


def in_best_packing(portable: Stored) -> Stored:
    """Portable weights as their device wants them. They are complete on return, so any stream may read them."""
    device, stored = portable.device, portable
    packing = transforms_for(device).packing(portable.operand)
    if packing:
        layouts = [ArraySpec.dense("uint8", (nbytes,)) if nbytes else None for nbytes in packing.nbytes]
        stored = _repack(portable, packing.name, layouts, packing.pack)
    with device.current():
        device.synchronize(portable.library.stream_reader(device)())
    return stored


def packing_of(weights: OperandSpec, device: Device) -> Packing:
    """The plugin's packing that `weights` are in."""
    packing = transforms_for(device).packing(weights._replace(packing=PORTABLE))
    if packing is None or packing.name != weights.packing:
        raise Unsupported(f"b is in the packing {weights.packing!r}, which {device} does not use for it; leave it out")
    return packing


def in_portable_packing(stored: Stored) -> Stored:
    """Any operand, with 4-bit weights copied to the portable packing if they are in another."""
    operand = stored.operand
    if operand.packing in (None, PORTABLE):
        return stored
    layouts = [ArraySpec.dense("uint8", (operand.values.span[1],)), *operand.arrays[1:]]
    return _repack(stored, PORTABLE, layouts, packing_of(operand, stored.device).unpack)


def _repack(source: Stored, packing: str, layouts: Sequence[ArraySpec | None], step: Callable[[], Step]) -> Stored:
    library = source.library.owner(source.device)
    made = (library.empty(layout, source.device, "the repacked weights") if layout else (None, 0) for layout in layouts)
    arrays, pointers = zip(*made, strict=True)
    source.launch("repacking", step(), [*source.pointers, *pointers])
    return Stored(source.operand._replace(packing=packing), arrays, pointers, library, source.device)
