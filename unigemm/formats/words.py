"""Turns packed words into one code to a byte on their own device, and codes into words on the host."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from unigemm.arrays import library_of
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.host_memory import fetcher
from unigemm.host_numbers import Array
from unigemm.layout import ArraySpec, OperandSpec, round_up
from unigemm.plugins import transforms_for
from unigemm.spec import SCALE_DTYPES
from unigemm.storage import Stored
from unigemm.transfer import idle_stream

Order = tuple[int, ...]

# For each of the eight elements in a little-endian 32-bit word, the nibble that holds it.
NIBBLE_ORDERS: dict[str, Order] = {
    "linear": (0, 1, 2, 3, 4, 5, 6, 7),
    "high_first": (1, 0, 3, 2, 5, 4, 7, 6),
    "interleaved": (0, 4, 1, 5, 2, 6, 3, 7),
}
BYTES = ("uint8", "int8", "float4_e2m1fn_x2")
WORDS = ("int32", "uint32")
# Types that only carry bits here, and those of the same width that every device can copy.
_CARRIERS = {"uint32": "int32", "float4_e2m1fn_x2": "int8", "uint8": "int8", "float8_e8m0fnu": "int8"}


def nibble_order(order: Any) -> Order:
    """`order` as a permutation, or an error that names it."""
    nibbles = NIBBLE_ORDERS.get(order, ()) if isinstance(order, str) else order
    nibbles = nibbles.tolist() if isinstance(nibbles, np.ndarray) else nibbles
    whole = isinstance(nibbles, Sequence) and all(isinstance(nibble, numbers.Integral) for nibble in nibbles)
    if not whole or sorted(nibbles) != list(range(8)):
        raise InvalidProblem(f"order is {order!r}; give {', '.join(NIBBLE_ORDERS)} or a permutation of 0 to 7")
    return tuple(map(int, nibbles))


def _locate(array: Any, name: str, dtypes: Collection[str], remedy: str) -> Stored:
    """One array of a format, whose dtype must be among `dtypes`. Bytes become int8, and words int32."""
    if array is None:
        raise InvalidProblem(f"{name} is missing; {remedy}")
    library = library_of(array, name)
    pointer, spec, device, _ = library.describe(array, name)
    if spec.dtype not in dtypes:
        raise InvalidProblem(f"{name} has dtype {spec.dtype}; {remedy}")
    spec = spec._replace(dtype=_CARRIERS.get(spec.dtype, spec.dtype))
    idle_stream(library, device, "make 4-bit weights")
    return Stored(OperandSpec(spec), [array, None, None], [pointer, 0, 0], library, device)


def locate_words(words: Any, format: str, dtypes: Sequence[str]) -> Stored:
    """The matrix of packed codes, in one of the dtypes BYTES or WORDS."""
    kind = "bytes" if dtypes is BYTES else "32-bit words"
    remedy = (
        f"{format} is stored as {kind}, so give {dtypes[0]} or {dtypes[1]}: with astype if each element holds one "
        f"of those, or with view if its bytes are right"
    )
    found = _locate(words, "words", dtypes, remedy)
    if len(found.operand.values.shape) != 2:
        raise InvalidProblem(f"words has shape {found.operand.values.shape}; give {format}'s one matrix of {kind}")
    return found


def read_small(array: Any, name: str, dtypes: Collection[str], remedy: str) -> Array:
    """A host copy of scales, zero points or indices, which are few enough to be checked and arranged there."""
    found = _locate(array, name, dtypes, remedy)
    with found.device.current():
        fetch = fetcher(found.device, found.library.stream_reader(found.device)())
        return np.array(fetch(found.pointers[0], found.operand.values))


def read_scales(scale: Any) -> Array:
    """A host copy of scales that are plain floats."""
    return read_small(scale, "scale", SCALE_DTYPES, "give an array of floats; one number for all goes in global_scale")


def viewed(array: Stored, layout: ArraySpec) -> Stored:
    """The same memory in another layout."""
    return array._replace(operand=OperandSpec(layout))


def copied(array: Stored, layout: ArraySpec) -> Stored:
    """A copy of the array, in a layout of the same shape."""
    memory, pointer = array.library.owner(array.device).allocate("uint8", (layout.span[1],), array.device, "the words")
    array.launch("a copy", transforms_for(array.device).convert(array.operand, layout), [*array.pointers, pointer])
    return Stored(OperandSpec(layout), [memory, None, None], [pointer, 0, 0], array.library, array.device)


def unpack_rows(words: Stored, order: Order, flip: int, offset: int) -> Stored:
    """The int8 matrix `(nibble ^ flip) - offset`, for a matrix of bytes or words that are packed along its rows."""
    layout = words.operand.values
    dense = ArraySpec.dense(layout.dtype, layout.shape)
    if layout.strides != dense.strides:
        words = copied(words, dense)
    data = ArraySpec.strided("uint8", (1, dense.nbytes), (0, 1), words.operand.values.alignment)
    codes = ArraySpec.dense("int8", (1, 2 * dense.nbytes))
    memory, pointer = words.library.owner(words.device).allocate("int8", codes.shape, words.device, "the codes")
    step = transforms_for(words.device).unpack(data, codes, order, flip, offset)
    words.launch("unpacking", step, [words.pointers[0], pointer])
    matrix = ArraySpec.dense("int8", (layout.shape[0], 2 * layout.shape[1] * layout.itemsize))
    return Stored(OperandSpec(matrix), [memory, None, None], [pointer, 0, 0], words.library, words.device)


def unpack_small(words: Array, order: Order) -> Array:
    """The nibbles of a matrix of words on the host, packed along its rows."""
    nibbles = words[..., None] >> 4 * np.array(order, np.int32) & 15
    return np.asarray(nibbles, np.int8).reshape(words.shape[0], 8 * words.shape[1])


def pack_rows(codes: Array, order: Order, dtype: str) -> Array:
    """The low four bits of each code, packed along rows into bytes or words. Rows are padded with zero bits."""
    rows, cols = codes.shape[0], round_up(codes.shape[1], DTYPES[dtype].bits // 4)
    flat = np.pad(codes.astype(np.uint8) & 15, ((0, 0), (0, cols - codes.shape[1]))).ravel()
    nibbles = np.pad(flat, (0, -flat.size % 8)).reshape(-1, 8).take(np.argsort(order), 1)
    data: Array = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).ravel()[: flat.size // 2]
    return data.view(dtype).reshape(rows, cols * 4 // DTYPES[dtype].bits)
