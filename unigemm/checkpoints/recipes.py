"""How the tensors of one layer become its [k, n] operand."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unigemm.device import Device
from unigemm.dtypes import FP8, WIDE_FLOATS
from unigemm.errors import InvalidProblem
from unigemm.formats import checked_shape
from unigemm.formats.words import NIBBLE_ORDERS, pack_rows, unpack_small
from unigemm.host_numbers import Array
from unigemm.layout import Block, ceil_div
from unigemm.quantized import Quantized
from unigemm.transfer import move


class Recipe(NamedTuple):
    """A layer's format, and the last part of the name of each of its tensors. Those that are None, it does not have."""

    format: str  # one of `from_packed`, or the type of unpacked [n, k] values: "fp8", "int8" or "int4"
    values: str
    scale: str
    block: Block | None = None
    zero: str | None = None
    g_idx: str | None = None
    global_scale: str | None = None
    shape: str | None = None  # holds (n, k)
    order: str | None = None
    symmetric: bool = False  # whether the config says that any zero points are 0, or 8 for unsigned codes
    divides: bool = False  # whether weights are divided by the global scale
    exponents: bool = False  # whether the scale of unpacked values is a byte that holds a biased power of two
    stacked: bool = False  # whether the values are [experts, n, groups, bytes], as in gpt-oss

    @property
    def tensors(self) -> list[str]:
        parts = self.values, self.scale, self.zero, self.g_idx, self.global_scale, self.shape
        return [part for part in parts if part]


_MXFP4_GROUP_BYTES = 16
_UNPACKED_DTYPES = {"fp8": FP8, "int8": ("int8",), "int4": ("int8",)}


def build(recipe: Recipe, arrays: Mapping[str, Array], device: Device) -> Quantized:
    """The operand on `device`, from the layer's tensors on the host."""
    zero = arrays[recipe.zero] if recipe.zero else None
    if zero is not None and recipe.symmetric and not recipe.format.startswith("gptq"):
        if zero.astype(np.float64).any():
            raise InvalidProblem(f"{recipe.zero} is not 0, but the config says symmetric; correct the config")
        zero = None
    operand = (_unpacked if recipe.format in _UNPACKED_DTYPES else _packed)(recipe, arrays, zero, device)
    if recipe.symmetric and operand.dtype == "uint4":
        raise InvalidProblem(
            f"{recipe.zero} is not 8 throughout when read as {recipe.format}, but the config says symmetric; "
            f'correct sym, or checkpoint_format ("gptq" or "gptq_v2")'
        )
    return operand


def _unpacked(recipe: Recipe, arrays: Mapping[str, Array], zero: Array | None, device: Device) -> Quantized:
    # A scale without axes would be spread over all blocks, whatever the config says.
    values, scale = arrays[recipe.values], np.atleast_1d(arrays[recipe.scale])
    if values.dtype.name not in _UNPACKED_DTYPES[recipe.format]:
        raise InvalidProblem(f"{recipe.values} is {values.dtype}, but the config says {recipe.format}; correct it")
    scale = scale.view("float8_e8m0fnu") if recipe.exponents and scale.dtype == np.uint8 else scale
    if scale.dtype.name not in (*WIDE_FLOATS, "float8_e8m0fnu"):
        raise InvalidProblem(f"{recipe.scale} is {scale.dtype}, but the config calls for floats; correct it")
    four_bit = recipe.format == "int4"
    if not four_bit or scale.itemsize == 1:
        scale = scale.astype(np.float32)  # which vendor libraries would otherwise need converted at each product
    parts = (None if part is None else move(part.T, device) for part in (values, scale, zero))
    return Quantized(*parts, block=recipe.block, dtype="int4" if four_bit else None)


def _packed(recipe: Recipe, arrays: Mapping[str, Array], zero: Array | None, device: Device) -> Quantized:
    words, scale = arrays[recipe.values], arrays[recipe.scale]
    if recipe.stacked:
        if words.shape[:-1] != scale.shape or words.shape[-1] != _MXFP4_GROUP_BYTES:
            raise InvalidProblem(
                f"{recipe.values} has shape {words.shape}, which is not {_MXFP4_GROUP_BYTES} bytes for each of "
                f"{recipe.scale} {scale.shape}; download the checkpoint again"
            )
        words = words.reshape(*words.shape[:2], words.shape[2] * words.shape[3])
    options: dict[str, Any] = {"format": recipe.format, "block": recipe.block, "order": recipe.order}
    if recipe.g_idx:
        options["g_idx"] = arrays[recipe.g_idx]
    if recipe.global_scale:
        given = arrays[recipe.global_scale]
        if given.size != 1 or given.dtype.name not in WIDE_FLOATS or not 0 < abs(given.item()) < np.inf:
            raise InvalidProblem(f"{recipe.global_scale} is {given}, but must be one finite float other than 0")
        options["global_scale"] = 1 / given.item() if recipe.divides else given.item()
    if recipe.shape:
        n, k = checked_shape(arrays[recipe.shape])
        if words.shape != (n, ceil_div(k, 8)):
            raise InvalidProblem(f"{recipe.shape} is {[n, k]}, which {recipe.values} of shape {words.shape} is not")
        options["shape"] = k, n
    elif recipe.format in ("awq", "quark") and scale.ndim == 2 and 0 < 8 * words.shape[1] - scale.shape[1] < 8:
        options["shape"] = words.shape[0], scale.shape[1]  # only the scales tell n from its padding
    return Quantized.from_packed(move(words, device), scale, zero, **options)


def sort_rows(recipe: Recipe, arrays: dict[str, Array]) -> Array | None:
    """Brings the rows of each group together in `arrays`, and returns where each was; None if none has to move."""
    if recipe.g_idx is None:
        return None
    groups, by_row = arrays[recipe.g_idx], recipe.format == "compressed_tensors"
    words = arrays[recipe.values] if by_row else arrays[recipe.values].T
    if words.dtype.name not in ("int32", "uint32") or groups.ndim != 1 or ceil_div(groups.size, 8) != words.shape[1]:
        return None  # `build` says what is wrong
    if (groups[:-1] <= groups[1:]).all():
        return None
    rows, order = np.argsort(groups, kind="stable"), NIBBLE_ORDERS["linear"]
    words = pack_rows(unpack_small(words, order).take(rows, 1), order, "int32")
    arrays[recipe.values], arrays[recipe.g_idx] = words if by_row else words.T, groups[rows]
    return rows
