"""Integer codes in 32-bit words, scaled by group: GPTQ, AWQ, compressed-tensors and Quark."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.formats.groups import fit_groups, regrouped
from unigemm.formats.records import Decoded, Packed, Weights
from unigemm.formats.words import (
    NIBBLE_ORDERS,
    WORDS,
    Order,
    locate_words,
    pack_rows,
    read_scales,
    read_small,
    unpack_rows,
    unpack_small,
    viewed,
)
from unigemm.host_numbers import Array
from unigemm.layout import ArraySpec, ceil_div

_MIDDLE = 8  # the zero point of symmetric weights, among unsigned nibbles
# The first GPTQ format takes this from each whole word of zero points, so a 0 borrows from its neighbour.
_GPTQ_V1_BIAS = 0x11111111


class IntegerFormat(NamedTuple):
    """How one maker arranges its words, scales and zero points. Zero points are always packed along n."""

    name: str
    order: str
    along_k: bool  # whether the eight codes of a word are in one column of the [k, n] operand
    transposed: bool  # whether the first axis of every array is n
    signed: bool = False  # whether nibbles are two's complement
    needs_zero: bool = False
    zero_bias: int = 0
    unit: float = 1.0

    def _oriented(self, matrix: Array) -> Array:
        return matrix.T if self.transposed else matrix

    def decode(self, packed: Packed) -> Decoded:
        words, order = locate_words(packed.words, self.name, WORDS), packed.order or NIBBLE_ORDERS[self.order]
        if self.along_k != self.transposed:
            words = viewed(words, words.operand.values.T)
        lines, length = words.operand.values.shape
        stored = (8 * length, lines) if self.along_k else (lines, 8 * length)
        scale = read_scales(packed.scale)
        if scale.ndim != 2:
            axes = "[n, groups]" if self.transposed else "[groups, n]"
            raise InvalidProblem(f"scale has shape {scale.shape}, but {self.name} keeps it as {axes}; reshape it")
        grids = [self._oriented(scale)]
        if packed.zero is not None or self.needs_zero:
            grids.append(self._zero_points(packed.zero, order, *grids[0].shape))
        grids, block = fit_groups(packed, stored, grids, transposed=self.transposed)
        zero = grids[1] if len(grids) > 1 else None
        self._warn_of_mislabelling(zero)
        # Symmetric weights are smaller and quicker without their zero points.
        zero = None if zero is None or (zero == _MIDDLE).all() else zero
        codes = unpack_rows(words, order, _MIDDLE * self.signed, _MIDDLE * (zero is None))
        layout = ArraySpec.strided("int8", packed.trimmed(stored), (1, stored[0]) if self.along_k else (stored[1], 1))
        return Decoded(viewed(codes, layout), "int4" if zero is None else "uint4", grids[0], zero, block)

    def _zero_points(self, zero: object, order: Order, groups: int, n: int) -> Array:
        """[groups, n] zero points, for unsigned nibbles."""
        words = read_small(zero, "zero", WORDS, f"give {self.name}'s packed zero points, as int32 or uint32 words")
        wanted = (groups, ceil_div(n, 8))[:: -1 if self.transposed else 1]
        if words.shape != wanted:
            raise InvalidProblem(f"zero has shape {words.shape}, but {self.name} needs {wanted} for these scales")
        nibbles = unpack_small(self._oriented(words) + np.int32(self.zero_bias), order)
        return nibbles[:, :n] ^ np.int8(_MIDDLE * self.signed)

    def _warn_of_mislabelling(self, zero: Array | None) -> None:
        if zero is None or not zero.size or not self.name.startswith("gptq"):
            return
        other, misread = ("gptq_v2", _MIDDLE + 1) if self.zero_bias else ("gptq", _MIDDLE - 1)
        if (zero == misread).all():
            message = f"every zero point is {misread} as {self.name}, so these are probably symmetric {other} weights"
        elif self.zero_bias and not zero.all():
            message = "zero holds a nibble of 15, on which GPTQ readers disagree; it is read as GPTQModel does, as 0"
        else:
            return
        warnings.warn(message, stacklevel=5)

    def encode(self, weights: Weights) -> dict[str, Any]:
        if not DTYPES[weights.dtype].integer:
            raise InvalidProblem(f'{self.name} holds integers, but the weights are {weights.dtype}; try "mxfp4"')
        (k, n), rows = weights.codes.shape, weights.block[0]
        order, flip, offset = NIBBLE_ORDERS[self.order], _MIDDLE * self.signed, _MIDDLE * (weights.dtype == "int4")
        scale = regrouped(weights, weights.scale, rows, np.float16(1))
        zero = regrouped(weights, weights.zero, rows, np.int8(0))
        points = zero.astype(np.float64) + offset
        if not np.isin(points, range(16)).all():
            raise InvalidProblem(
                f"the zero points run from {zero.min()} to {zero.max()}, but {self.name} holds only whole ones "
                f"from {-offset} to {15 - offset}; quantize the weights again"
            )
        zero_words = pack_rows(points.astype(np.int8) ^ flip, order, "int32") - np.int32(self.zero_bias)
        nibbles = (weights.codes + offset) ^ flip
        words = pack_rows(nibbles.T, order, "int32").T if self.along_k else pack_rows(nibbles, order, "int32")
        with_zero = self.needs_zero or weights.keeps_zero or (points != _MIDDLE).any()
        return {
            "words": self._oriented(words),
            "scale": self._oriented(scale),
            "zero": self._oriented(zero_words) if with_zero else None,
            "block": (rows, 1),
            "shape": (k, n) if (k if self.along_k else n) % 8 else None,
        }


class QuarkFormat:
    """Quark packs along k when each column has one scale, which it keeps as a vector, and along n for groups."""

    name, unit = "quark", 1.0
    _by_group = IntegerFormat(name, "interleaved", along_k=False, transposed=False, signed=True)
    _by_column = IntegerFormat(name, "interleaved", along_k=True, transposed=True, signed=True)

    def decode(self, packed: Packed) -> Decoded:
        packed.refuse(self.name, "g_idx")
        scale = read_scales(packed.scale)
        if scale.ndim != 1:
            return self._by_group.decode(packed._replace(scale=scale))
        zero = None if packed.zero is None else read_small(packed.zero, "zero", WORDS, "give int32 words")[..., None]
        return self._by_column.decode(packed._replace(scale=scale[:, None], zero=zero))

    def encode(self, weights: Weights) -> dict[str, Any]:
        if weights.block[0] > 0:
            return self._by_group.encode(weights)
        arrays = self._by_column.encode(weights)
        return arrays | {name: arrays[name][:, 0] for name in ("scale", "zero") if arrays[name] is not None}


INTEGER_FORMATS = (
    IntegerFormat("gptq", "linear", along_k=True, transposed=False, needs_zero=True, zero_bias=_GPTQ_V1_BIAS),
    IntegerFormat("gptq_v2", "linear", along_k=True, transposed=False, needs_zero=True),
    IntegerFormat("awq", "interleaved", along_k=False, transposed=False, needs_zero=True),
    IntegerFormat("compressed_tensors", "linear", along_k=True, transposed=True),
    QuarkFormat(),
)
