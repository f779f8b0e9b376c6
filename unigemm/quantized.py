"""Quantized: an operand with scales and zero points."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from unigemm import formats, stacking
from unigemm.arrays import READERS, describe, library_of
from unigemm.arrays.library import Library
from unigemm.cache import BoundedCache
from unigemm.device import HOST, Device
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8, INTEGERS, WIDE_FLOATS, dtype_name, is_number
from unigemm.errors import InvalidProblem
from unigemm.formats.records import Packed, Weights
from unigemm.formats.words import nibble_order
from unigemm.layout import Block, OperandSpec, Shape
from unigemm.scales import scaled_operand
from unigemm.spec import checked_block, finite_number
from unigemm.storage import Stored, in_best_packing, in_portable_packing, pack_codes, stored_arrays
from unigemm.transfer import destination, to_numpy, upload

QUANTIZED_DTYPES = (*FP8, "int8", *FOUR_BIT)
_E2M1_BITS = np.uint8(15)

# Activations are quantized anew for each product, so their layouts are validated only once.
_layouts: BoundedCache[tuple[OperandSpec, Device, Shape]] = BoundedCache(4096)


class Quantized:
    """An operand that stands for `(values - zero) * scale`.

    `block=(rows, cols)` is the extent that one scale and one zero point cover: -1 is a whole axis, and the last
    block may be partial. It may be left out if the scale is one number or has the shape [rows, 1] or [1, cols].

    8-bit values and their scales stay the caller's arrays, and are read at each launch. With a 4-bit `dtype`,
    `values` holds one code to an element (for float4_e2m1fn its bit pattern), and everything is copied.
    """

    __slots__ = ("_arrays", "_block", "_factor", "_key", "_origin", "_owned", "_shape")

    def __init__(
        self,
        values: Any,
        scale: Any = None,
        zero: Any = None,
        *,
        block: Sequence[int] | None = None,
        dtype: object = None,
    ) -> None:
        self._factor = 1.0  # a scale that is a plain number joins alpha, and needs no device memory
        self._origin: str | None = None
        self._owned: Stored | None = None
        self._key: Hashable = None
        self._block = None if block is None else checked_block("block", block)
        if Quantized in (type(values), type(scale), type(zero)):
            raise InvalidProblem("values, scale or zero is itself Quantized; pass arrays, such as its dequantize()")
        if scale is not None and is_number(scale):
            scale, self._factor = None, finite_number("scale", scale)
        if zero is not None and is_number(zero):
            number = np.array(finite_number("zero", zero))
            number = number.astype(np.int32) if number % 1 == 0 and abs(number) < 2**31 else number
            zero = upload(number, *destination(library_of(values, "values"), describe(values, "values", DTYPES).device))
        name = None if dtype is None else dtype_name(dtype, "the quantized operand", QUANTIZED_DTYPES)
        if isinstance(values, np.ndarray) and values.dtype.name in FOUR_BIT and name in (None, values.dtype.name):
            name = values.dtype.name
            values = values.view(np.uint8) & _E2M1_BITS if name == "float4_e2m1fn" else values.astype(np.int8)
        self._arrays: Sequence[Any] = values, scale, zero
        if name in FOUR_BIT:
            codes, self._shape = self._locate(INTEGERS)
            self._own(pack_codes(codes, name, check=True))
        else:
            stored, self._shape = self._locate()
            if name not in (None, stored.operand.values.dtype):
                raise InvalidProblem(
                    f"values has dtype {stored.operand.values.dtype}, not {name}; unigemm.quantize converts it"
                )

    def _locate(self, dtypes: Sequence[str] = (*FP8, "int8")) -> tuple[Stored, Shape]:
        """The caller's arrays as they are now."""
        held, pointers = list(self._arrays), [0, 0, 0]
        key = dtypes, self._read_arrays(held, pointers, 0)
        layout = _layouts.get(key)
        if layout is None:
            _, values, device, _ = describe(held[0], "values", dtypes)
            operand = scaled_operand(values, device, held[1], held[2], self._block)
            layout = _layouts.add(key, (operand, device, values.shape))
        return Stored(layout[0], held, pointers, library_of(held[0], "values"), layout[1]), layout[2]

    def _read_arrays(self, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        values, scale, zero = held[slot : slot + 3] = self._arrays
        return (
            READERS[type(values)](values, held, pointers, slot),
            None if scale is None else READERS[type(scale)](scale, held, pointers, slot + 1),
            None if zero is None else READERS[type(zero)](zero, held, pointers, slot + 2),
            self._block,
            self._factor,
            self._origin,
        )

    def _read_operand(self, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        """`Library.read`, for three slots."""
        owned = self._owned
        if owned is None:
            return self._read_arrays(held, pointers, slot)
        held[slot : slot + 3], pointers[slot : slot + 3] = owned.arrays, owned.pointers
        return self._key

    def _own(self, stored: Stored) -> None:
        self._owned, self._arrays = stored, ()
        # Text keeps its hash, where a nested tuple is hashed again for each problem.
        self._key = repr((stored.operand, stored.device, type(stored.library), self._shape, self._factor))

    @classmethod
    def _from_storage(cls, stored: Stored, shape: Shape, block: Block | None, factor: float = 1.0) -> "Quantized":
        made = object.__new__(cls)
        made._shape, made._block, made._factor, made._origin = shape, block, factor, None
        made._own(stored)
        return made

    @property
    def _stored(self) -> Stored:
        return self._owned or self._locate()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pointers and a device's own packing mean nothing in a copy."""
        if self._owned is None:
            return make_8bit, (self._arrays, self._block, self._factor, self._origin)
        portable = in_portable_packing(self._owned)
        # To send a CPU tensor to another process torch moves its memory, which would leave these pointers behind.
        arrays = copy.deepcopy(portable.arrays) if portable.device is HOST else portable.arrays
        return _restore_4bit, (portable.operand, arrays, self._shape, self._block, self._factor)

    def __repr__(self) -> str:
        return f"Quantized({self.dtype}, shape={self.shape}, block={self.block}, device={self.device})"

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of the values' dtype."""
        return self._stored.operand.values.dtype

    @property
    def device(self) -> str:
        return self._stored.device.name

    @property
    def block(self) -> Block:
        """The extent that one scale covers."""
        return self._block or self._stored.operand.block

    @property
    def nbytes(self) -> int:
        """The memory that its values, scales and zero points take."""
        return sum(describe(array, "", DTYPES).spec.nbytes for array in self._stored.arrays if array is not None)

    @property
    def values(self) -> Any:
        """The caller's 8-bit array, or a copy of the 4-bit codes, one to an int8."""
        if self._owned is None:
            return self._arrays[0]
        stored = in_portable_packing(self._owned)
        codes = stored.operand.values
        codes = codes._replace(dtype="uint4") if codes.dtype == "float4_e2m1fn" else codes
        return self._shaped(stored.convert(OperandSpec(codes), stored.pointers, "int8")[0])

    @property
    def scale(self) -> Any:
        """The scales, a number, or None. Those of 4-bit weights come as a copy."""
        scales = self._grid(1, self._factor)
        return self._factor if scales is None and self._factor != 1 else scales

    @property
    def zero(self) -> Any:
        """The zero points, or None. Those of 4-bit weights come as a copy."""
        return self._grid(2)

    def _grid(self, slot: int, factor: float = 1.0) -> Any:
        if self._owned is None:
            return self._arrays[slot]
        stored = in_portable_packing(self._owned)
        grid = stored.operand.arrays[slot]
        if grid is None:
            return None
        dtype = grid.dtype if factor == 1 or grid.dtype == "float64" else "float32"
        return stored.convert(OperandSpec(grid), [stored.pointers[slot], 0, 0], dtype, factor)[0]

    def _shaped(self, matrix: Any) -> Any:
        return matrix.reshape(self._shape) if len(self._shape) == 1 else matrix

    @property
    def T(self) -> "Quantized":
        """The operand with its last two axes swapped: a view of 8-bit values, or a repacked copy of 4-bit ones."""
        if len(self._shape) == 1:
            return self
        block = self._block and (self._block[1], self._block[0])
        if self._owned is None:
            swapped = [part.mT if getattr(part, "ndim", 0) > 1 else part for part in self._arrays]
            return make_8bit(swapped, block, self._factor, self._origin)
        arrays = self.values, self._grid(1), self._grid(2)
        operand = self._owned.operand
        codes = operand._replace(values=describe(arrays[0], "", DTYPES).spec).T
        stored = pack_codes(stored_arrays(codes, arrays), operand.values.dtype, check=False)
        return Quantized._from_storage(stored, codes.values.shape, block, self._factor)

    def dequantize(self, dtype: object = "float32") -> Any:
        """`(values - zero) * scale` as a new array on the same device."""
        name = dtype_name(dtype, "the dequantized array", WIDE_FLOATS)
        stored = in_portable_packing(self._stored)
        result = self._shaped(stored.convert(stored.operand, stored.pointers, name, self._factor)[0])
        return stored.library.finish(result, stored.arrays[0])

    def to(self, device: object) -> "Quantized":
        """The operand on `device`, or itself if it is there."""
        stored = self._stored
        library, target = destination(stored.library, device)
        return self if target is stored.device else self._copied(library, target)

    def _copied(self, library: Library, device: Device) -> "Quantized":
        portable = in_portable_packing(self._stored)
        arrays = [None if part is None else upload(to_numpy(part), library, device) for part in portable.arrays]
        if self._owned is None:
            return make_8bit(arrays, self._block, self._factor, self._origin)
        return _restore_4bit(portable.operand, arrays, self._shape, self._block, self._factor)

    @classmethod
    def stack(cls, matrices: Iterable["Quantized"]) -> "Quantized":
        """A copy of [k, n] operands of one kind as one of [groups, k, n], for a grouped product."""
        given = list(matrices) if isinstance(matrices, Iterable) else []
        if not (given and all(isinstance(matrix, Quantized) and len(matrix.shape) == 2 for matrix in given)):
            raise InvalidProblem("matrices is not a list of Quantized matrices; give one or more, each of [k, n]")
        stored, factor = stacking.stack([x._stored for x in given], [x._factor for x in given])
        if stored.operand.packing:
            return cls._from_storage(stored, stored.operand.values.shape, given[0]._block, factor)
        arrays = [None if x is None else stored.library.finish(x, given[0].values) for x in stored.arrays]
        return make_8bit(arrays, stored.operand.block, factor, given[0]._origin)

    @classmethod
    def from_packed(
        cls,
        words: Any,
        scale: Any = None,
        zero: Any = None,
        *,
        format: str,
        block: Sequence[int] | None = None,
        g_idx: Any = None,
        global_scale: Any = None,
        order: str | Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
    ) -> "Quantized":
        """The [k, n] operand for 4-bit weights as `format` stores them; docs/quantization.md describes each.

        `scale` and `zero` have the format's own shapes, and `g_idx` gives the group of each row. `global_scale`
        multiplies, `order` overrides the order of a word's nibbles, and `shape=(k, n)` trims padding.
        If all the arrays have a first axis of experts, the operand has it too.
        """
        layout = formats.find(format)
        if getattr(words, "ndim", 2) == 3:
            experts = formats.by_expert(words=words, scale=scale, zero=zero, g_idx=g_idx, global_scale=global_scale)
            return cls.stack(
                cls.from_packed(**x, format=format, block=block, order=order, shape=shape) for x in experts
            )
        if not (global_scale is None or is_number(global_scale)):
            several = describe(global_scale, "global_scale", DTYPES).spec.size != 1
            global_scale = global_scale if several else to_numpy(global_scale).astype(np.float64).item()
        factor = layout.unit * finite_number("global_scale", 1 if global_scale is None else global_scale)
        if is_number(scale):
            scale, factor = None, factor * finite_number("scale", scale)
        packed = Packed(
            *(words, scale, zero, g_idx),
            block=None if block is None else checked_block("block", block),
            order=None if order is None else nibble_order(order),
            shape=None if shape is None else formats.checked_shape(shape),
        )
        stored, extents = formats.repack(layout, packed)
        return cls._from_storage(stored, stored.operand.values.shape, extents, factor)

    def to_packed(self, format: str) -> dict[str, Any]:
        """The keyword arguments from which `from_packed` makes an operand of the same values, on the same device."""
        layout, stored = formats.find(format), self._stored
        if self._owned is None or len(self._shape) not in (2, 3) or not all(self._shape[:-2]):
            raise InvalidProblem(f"{format} holds 4-bit matrices, which {self!r} is not; unigemm.quantize makes them")
        scale, zero = (None if grid is None else to_numpy(grid) for grid in (self._grid(1), self._grid(2)))
        block = stored.operand.block if scale is zero is None else self.block
        arguments = formats.encode(layout, Weights(to_numpy(self.values), self.dtype, scale, zero, block))
        arguments["global_scale"] = None if self._factor == layout.unit else self._factor / layout.unit
        return {"format": format} | {
            # Row-major, since safetensors saves no other order.
            name: upload(value.copy("C"), stored.library, stored.device) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
            if value is not None
        }


def make_8bit(arrays: Sequence[Any], block: Block | None, factor: float, origin: str | None) -> Quantized:
    """An 8-bit operand that is also scaled by `factor`, and was quantized from the dtype `origin`."""
    made = Quantized(*arrays, block=block)
    made._factor, made._origin = factor, origin
    return made


def _restore_4bit(
    operand: OperandSpec, arrays: Sequence[Any], shape: Shape, block: Block | None, factor: float
) -> Quantized:
    return Quantized._from_storage(in_best_packing(stored_arrays(operand, arrays)), shape, block, factor)
