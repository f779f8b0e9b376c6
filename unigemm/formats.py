"""4-bit weights as other libraries store them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unigemm.errors import InvalidProblem, Unsupported
from unigemm.host_numbers import Array
from unigemm.layout import round_up

# For each of the eight elements in a little-endian 32-bit word, the nibble that holds it.
NIBBLE_ORDERS = {
    "linear": (0, 1, 2, 3, 4, 5, 6, 7),
    "high_first": (1, 0, 3, 2, 5, 4, 7, 6),
    "interleaved": (0, 4, 1, 5, 2, 6, 3, 7),
}


class CkFormat(NamedTuple):
    """Composable Kernel's fp8 x int4 weights: [n, k/2] bytes of two's complement nibbles, in tiles."""

    name: str
    order: str
    n_tile: int
    k_tiles: tuple[int, int]  # k is split into (k / outer / inner, outer, inner)
    stored_axes: tuple[int, ...]  # the order in memory of (n / n_tile, n_tile, and the three axes of k)
    unit: float = 1 / 16  # what a code of 1 means

    @property
    def k_tile(self) -> int:
        return self.k_tiles[0] * self.k_tiles[1]

    def _split(self, n: int, k: int) -> tuple[int, ...]:
        return n // self.n_tile, self.n_tile, k // self.k_tile, *self.k_tiles

    def decode(self, words: Array, order: str | Sequence[int] | None, shape: Sequence[int] | None) -> Array:
        """The int8 codes of the [k, n] operand."""
        if words.ndim != 2 or words.dtype.kind not in "iu":
            raise InvalidProblem(f"words is {words.dtype} of shape {words.shape}, but {self.name} is [n, k/2] bytes")
        data = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
        n, k = data.shape[0], 2 * data.shape[1]
        if n % self.n_tile or k % self.k_tile:
            raise InvalidProblem(
                f"words holds n={n}, k={k}, but {self.name} has tiles of n={self.n_tile}, k={self.k_tile}; "
                f"pass the padded array, and trim it with shape=(k, n)"
            )
        if shape is not None and not (len(shape) == 2 and 0 <= shape[0] <= k and 0 <= shape[1] <= n):
            raise InvalidProblem(f"shape is {tuple(shape)}, but words holds only (k, n) = ({k}, {n})")
        signed = np.pad(data.ravel(), (0, -data.size % 4)).view(np.int8)
        nibbles = np.stack([signed << 4 >> 4, signed >> 4], -1).reshape(-1, 8)
        stored = nibbles.take(_nibble_order(self.order if order is None else order), 1).ravel()[: n * k]
        tiles = stored.reshape([self._split(n, k)[axis] for axis in self.stored_axes])
        codes = tiles.transpose(np.argsort(self.stored_axes)).reshape(n, k).T
        return codes if shape is None else codes[: shape[0], : shape[1]]

    def encode(self, codes: Array) -> Array:
        """The bytes for [k, n] codes, padded to whole tiles with zeros."""
        k, n = round_up(codes.shape[0], self.k_tile), round_up(codes.shape[1], self.n_tile)
        padded = np.pad(codes.T, ((0, n - codes.shape[1]), (0, k - codes.shape[0])))
        stored = padded.reshape(self._split(n, k)).transpose(self.stored_axes).ravel().view(np.uint8)
        nibbles = np.pad(stored, (0, -stored.size % 8)).reshape(-1, 8).take(np.argsort(NIBBLE_ORDERS[self.order]), 1)
        data: Array = (nibbles[:, 0::2] & 15 | nibbles[:, 1::2] << 4).ravel()
        return data[: n * k // 2].reshape(n, k // 2)


FORMATS = {
    layout.name: layout
    for layout in (
        CkFormat("ck_fp8", "high_first", 1, (1, 2), (0, 1, 2, 3, 4)),
        CkFormat("ck_fp8_permuted", "interleaved", 1, (1, 128), (2, 0, 1, 3, 4)),
        CkFormat("ck_fp8_preshuffled", "interleaved", 16, (4, 32), (0, 2, 3, 1, 4)),
    )
}


def find(name: str) -> CkFormat:
    """The format of that name."""
    if name not in FORMATS:
        raise Unsupported(f"format is {name!r}, which unigemm does not read; it reads {', '.join(FORMATS)}")
    return FORMATS[name]


def _nibble_order(order: str | Sequence[int]) -> Sequence[int]:
    nibbles = NIBBLE_ORDERS.get(order, ()) if isinstance(order, str) else order
    if sorted(nibbles) != list(range(8)):
        raise InvalidProblem(f"order is {order!r}; give {', '.join(NIBBLE_ORDERS)} or a permutation of 0 to 7")
    return nibbles
