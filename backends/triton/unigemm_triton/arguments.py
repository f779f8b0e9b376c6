"""Describes unigemm's arrays as kernel arguments."""

import math
from collections.abc import Iterable

import triton.language as tl

from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FOUR_BIT
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, OperandSpec, Shape
from unigemm_triton.kernels.access import ABSENT, Matrix, Operand
from unigemm_triton.launching import Number, Pointer

_TRITON_NAMES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2fnuz": "fp8e5b16",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
}
# Indices stay 32-bit below this, which leaves room for the tile that reaches past an array's end.
_NARROW_LIMIT = 2**31 - 2**20


def triton_type(dtype: str) -> object:
    """The Triton type of a dtype."""
    return tl.str_to_ty(_TRITON_NAMES[dtype], None)


def real(value: float, dtype: str) -> Number:
    """A float32 or float64 argument."""
    return Number(float(DTYPES[dtype].numpy.type(value)), _TRITON_NAMES[dtype])


class Arguments:
    """Makes the arguments of one call. Only what changes the generated code is compiled in."""

    def __init__(self, hardware: Hardware, arrays: Iterable[ArraySpec | None]) -> None:
        self.hardware = hardware
        self.wide = any(
            max(*array.shape, sum(size * abs(step) for size, step in zip(array.shape, array.strides, strict=True)))
            > _NARROW_LIMIT
            for array in arrays
            if array
        )

    def integer(self, value: int, multiple_of: int = 1) -> Number:
        """An index, known to be a multiple of as much of `multiple_of` as divides it."""
        return Number(value, "i64" if self.wide else "i32", math.gcd(value, multiple_of))

    def size(self, value: int, *, contiguous: bool = True) -> Number:
        """The length of an axis. Loads along a contiguous one are vectors only if it is known to hold whole ones."""
        return self.integer(value, FULL_ALIGNMENT if contiguous else 1)

    def batch_shape(self, shape: Shape) -> tuple[object, ...]:
        """The batch axes of an array of this shape; there is always one at least."""
        return tuple(self.integer(size) for size in shape[:-2] or (1,))

    def matrix(self, slot: int, array: ArraySpec | None, *, written: bool = False) -> Matrix:
        """The array at a slot of the pointers. A 4-bit one must have k as its last axis."""
        if array is None:
            return ABSENT
        # Only NVIDIA's conversion to fp8 is known to saturate and to keep NaN.
        native = array.dtype in self.hardware.fp8 and (self.hardware.kind == "cuda" or not written)
        stored_as_bits = array.dtype.startswith(("float8", "uint8")) and not native
        strides = array.strides
        if array.dtype in FOUR_BIT:
            stored_as_bits, strides = True, tuple(stride // 2 for stride in strides)
        vector = FULL_ALIGNMENT // array.itemsize
        *batch, down, across = (1 if stride == 1 else self.integer(stride, vector) for stride in strides)
        pointer = Pointer(slot, "u8" if stored_as_bits else _TRITON_NAMES[array.dtype], array.alignment)
        return Matrix(pointer, tuple(batch) or (0,), down, across, array.dtype)

    def operand(self, slot: int, operand: OperandSpec, *, values: bool = True, written: bool = False) -> Operand:
        """The operand whose three arrays start at a slot of the pointers."""
        arrays = operand.values if values else None, operand.scale, operand.zero
        made, scale, zero = (self.matrix(slot + i, array, written=written) for i, array in enumerate(arrays))
        return Operand(made, scale, zero, *operand.block)
