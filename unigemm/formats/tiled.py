"""Composable Kernel's fp8 x int4 weights: [n, k/2] bytes of two's complement nibbles, in tiles."""

from typing import Any, NamedTuple

import numpy as np

from unigemm.errors import InvalidProblem
from unigemm.formats.records import Decoded, Packed, Weights
from unigemm.formats.words import (
    BYTES,
    NIBBLE_ORDERS,
    copied,
    locate_words,
    pack_rows,
    read_scales,
    unpack_rows,
    viewed,
)
from unigemm.layout import ArraySpec, Shape, round_up

# The split axes in the order in which they are copied: kernels work in tiles of the last two, so those are long.
_COPY_AXES = (1, 3, 2, 0, 4)


def _transposed(array: ArraySpec, axes: Shape) -> ArraySpec:
    return array._replace(shape=tuple(array.shape[i] for i in axes), strides=tuple(array.strides[i] for i in axes))


class TiledFormat(NamedTuple):
    """One of the three arrangements."""

    name: str
    order: str
    n_tile: int
    k_tiles: tuple[int, int]  # k is split into (k / outer / inner, outer, inner)
    stored_axes: Shape  # the order in memory of (n / n_tile, n_tile, and the three axes of k)
    unit: float = 1 / 16

    @property
    def k_tile(self) -> int:
        return self.k_tiles[0] * self.k_tiles[1]

    def _split(self, n: int, k: int) -> Shape:
        return n // self.n_tile, self.n_tile, k // self.k_tile, *self.k_tiles

    def decode(self, packed: Packed) -> Decoded:
        packed.refuse(self.name, "zero", "g_idx")
        words = locate_words(packed.words, self.name, BYTES)
        n, k = words.operand.values.shape[0], 2 * words.operand.values.shape[1]
        if n % self.n_tile or k % self.k_tile:
            raise InvalidProblem(
                f"words holds n={n}, k={k}, but {self.name} has tiles of n={self.n_tile}, k={self.k_tile}; "
                f"pass the padded array, and trim it with shape=(k, n)"
            )
        shape = packed.trimmed((k, n))
        codes = unpack_rows(words, packed.order or NIBBLE_ORDERS[self.order], 8, 8)
        if list(self.stored_axes) != sorted(self.stored_axes):
            rows = ArraySpec.dense("int8", self._split(n, k))
            tiles = ArraySpec.dense("int8", _transposed(rows, self.stored_axes).shape)
            source = _transposed(tiles, tuple(self.stored_axes.index(axis) for axis in _COPY_AXES))
            codes = copied(viewed(codes, source), _transposed(rows, _COPY_AXES))
        scale = None if packed.scale is None else read_scales(packed.scale)
        return Decoded(viewed(codes, ArraySpec.strided("int8", shape, (1, k))), "int4", scale, None, packed.block)

    def encode(self, weights: Weights) -> dict[str, Any]:
        if weights.dtype != "int4" or weights.zero is not None:
            raise InvalidProblem(
                f"{self.name} holds int4 without zero points, but the weights are {weights.dtype}"
                f"{' with zero points' * (weights.zero is not None)}; quantize them so, or choose another format"
            )
        shape = weights.codes.shape
        k, n = round_up(shape[0], self.k_tile), round_up(shape[1], self.n_tile)
        padded = np.pad(weights.codes.T, ((0, n - shape[1]), (0, k - shape[0])))
        tiles = padded.reshape(self._split(n, k)).transpose(self.stored_axes)
        return {
            "words": pack_rows(tiles.reshape(n, k), NIBBLE_ORDERS[self.order], "uint8"),
            "scale": weights.scale,
            "block": None if weights.scale is None else weights.block,
            "shape": None if (k, n) == shape else shape,
        }


TILED_FORMATS = (
    TiledFormat("ck_fp8", "high_first", 1, (1, 2), (0, 1, 2, 3, 4)),
    TiledFormat("ck_fp8_permuted", "interleaved", 1, (1, 128), (2, 0, 1, 3, 4)),
    TiledFormat("ck_fp8_preshuffled", "interleaved", 16, (4, 32), (0, 2, 3, 1, 4)),
)
