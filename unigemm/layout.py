"""How arrays and quantized operands lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from unigemm.dtypes import DTYPES, FOUR_BIT, FP8

Shape = tuple[int, ...]
Block = tuple[int, int]

FULL_ALIGNMENT = 16  # bytes; no kernel gains from more
MOST_PITCH_BYTES = 1 << 31  # between rows or columns; vendor libraries count it in an int32
WHOLE: Block = (-1, -1)

# The packing of 4-bit weights that every backend can read. Each column of the [k, n] operand is a run of bytes,
# padded to a multiple of PACKED_K codes, with even k in the low nibble. An int4 is stored as its value plus 8.
PORTABLE = "portable"
PACKED_K = 128


def ceil_div(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    """The first multiple of `step` at or above `size`."""
    return ceil_div(size, step) * step


def alignment_of(address: int) -> int:
    """The largest power of two, up to FULL_ALIGNMENT, that divides `address`."""
    return math.gcd(address, FULL_ALIGNMENT)


class ArraySpec(NamedTuple):
    """An array without its data. Strides count elements, and are 0 on axes of one element."""

    dtype: str
    shape: Shape
    strides: Shape
    alignment: int = FULL_ALIGNMENT  # of the first element, in bytes

    @classmethod
    def strided(
        cls, dtype: str, shape: Sequence[int], strides: Sequence[int], alignment: int = FULL_ALIGNMENT
    ) -> "ArraySpec":
        """An array with the given strides, less those that are never used."""
        used = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return cls(dtype, tuple(shape), used, alignment)

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[int], *, column_major: bool = False, pad: int = 1) -> "ArraySpec":
        """A fresh array, whose rows (or columns) start at multiples of `pad` elements."""
        if column_major:
            return cls.dense(dtype, (*shape[:-2], shape[-1], shape[-2]), pad=pad).T
        strides, step = [], 1
        for axis, size in enumerate(reversed(shape)):
            strides.append(step)
            step *= size if axis else round_up(size, pad)
        return cls.strided(dtype, shape, strides[::-1])

    @classmethod
    def packed(cls, dtype: str, shape: Sequence[int]) -> "ArraySpec":
        """4-bit codes in the portable packing."""
        return cls.dense(dtype, shape, column_major=True, pad=PACKED_K)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """Bytes to an element, rounded up."""
        return DTYPES[self.dtype].numpy.itemsize

    @property
    def distinct_shape(self) -> Shape:
        """The shape with broadcast axes cut to one element."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        """The bytes that reading the array once moves."""
        return math.prod(self.distinct_shape) * DTYPES[self.dtype].bits // 8

    @property
    def span(self) -> tuple[int, int]:
        """The byte offsets, from the first element, at which its memory starts and ends."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
        if self.dtype in FOUR_BIT:
            return 0, round_up(high, PACKED_K) // 2
        return low * self.itemsize, high * self.itemsize

    @property
    def T(self) -> "ArraySpec":
        """The view with the last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:-2], *shape[:-3:-1]), strides=(*strides[:-2], *strides[:-3:-1]))

    @property
    def column_major(self) -> bool:
        """Whether the elements of a column lie closer together than those of a row."""
        down, across = (abs(stride) for stride in self.strides[-2:])
        return 0 < down < across or (down == 1 and across == 0)

    @property
    def vector_bytes(self) -> int:
        """The alignment with which all its rows or columns start, or 1 if they are not contiguous and in order."""
        lines = self.T if self.column_major else self
        if (lines.shape[-1] > 1 and lines.strides[-1] != 1) or any(stride < 0 for stride in lines.strides[:-1]):
            return 1
        bits = DTYPES[self.dtype].bits
        return max(1, math.gcd(8 * self.alignment, *(stride * bits for stride in lines.strides[:-1])) // 8)

    @property
    def vectorizable(self) -> bool:
        """Whether it is made of contiguous rows or columns that all start fully aligned."""
        return self.vector_bytes == FULL_ALIGNMENT

    def broadcast_to(self, shape: Sequence[int]) -> "ArraySpec":
        """The view of this shape, to which the array must broadcast."""
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def with_axis(self, axis: int) -> "ArraySpec":
        """The view with a new axis of one element, at the negative position `axis`."""
        at = len(self.shape) + 1 + axis
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))

    def part(self, index: Sequence[slice]) -> tuple[int, "ArraySpec"]:
        """The byte offset and the layout of a part, given as one slice with a start and a stop for each axis."""
        elements = sum(cut.start * stride for cut, stride in zip(index, self.strides, strict=True))
        offset = elements * DTYPES[self.dtype].bits // 8
        shape = [cut.stop - cut.start for cut in index]
        return offset, ArraySpec.strided(self.dtype, shape, self.strides, alignment_of(offset | self.alignment))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `to` without changing it."""
    return len(shape) <= len(to) and all(s in (1, t) for s, t in zip(shape[::-1], to[::-1], strict=False))


def simplest_block(block: Sequence[int], shape: Sequence[int]) -> Block:
    """`block` with -1 wherever it covers a whole axis of a matrix."""
    rows, cols = (-1 if extent >= size > 0 else extent for extent, size in zip(block, shape[-2:], strict=True))
    return rows, cols


def grid_shape(shape: Sequence[int], block: Block) -> Shape:
    """The shape of the scales that cover an array in blocks."""
    counts = (1 if extent < 0 else ceil_div(size, extent) for size, extent in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


class OperandSpec(NamedTuple):
    """`(values - zero) * scale`, where one scale and one zero point cover a block of each matrix."""

    values: ArraySpec
    scale: ArraySpec | None = None
    zero: ArraySpec | None = None
    block: Block = WHOLE
    packing: str | None = None  # of 4-bit values

    @property
    def arrays(self) -> tuple[ArraySpec, ArraySpec | None, ArraySpec | None]:
        """Its arrays, in the order of their pointers."""
        return self.values, self.scale, self.zero

    @property
    def T(self) -> "OperandSpec":
        scale, zero = self.scale and self.scale.T, self.zero and self.zero.T
        return OperandSpec(self.values.T, scale, zero, (self.block[1], self.block[0]), self.packing)

    @property
    def exact_codes(self) -> bool:
        """Whether `values - zero` fits every type that holds the values."""
        if self.zero is None:
            return True
        return self.values.dtype in ("int4", "uint4") and DTYPES[self.zero.dtype].integer

    def broadcast_to(self, batch: Sequence[int]) -> "OperandSpec":
        """The operand repeated over the batch axes that it lacks."""
        scale, zero = (part and part.broadcast_to((*batch, *part.shape[-2:])) for part in (self.scale, self.zero))
        return self._replace(values=self.values.broadcast_to((*batch, *self.values.shape[-2:])), scale=scale, zero=zero)


def conversion_dtype(source: OperandSpec, target: ArraySpec) -> str:
    """The type in which `source` is converted to `target`: float32, unless that would round either."""
    types = {source.values.dtype, target.dtype}
    return "float64" if types & {"float64", "int32", "int64"} else "float32"


def verbatim(source: OperandSpec, target: ArraySpec, factor: float = 1.0) -> tuple[OperandSpec, ArraySpec]:
    """The arguments of a conversion, with an fp8 copy made one of bytes. Rounding to fp8 would saturate infinity."""
    if source.values.dtype == target.dtype in FP8 and factor == 1 and not (source.scale or source.zero):
        return OperandSpec(source.values._replace(dtype="int8")), target._replace(dtype="int8")
    return source, target
