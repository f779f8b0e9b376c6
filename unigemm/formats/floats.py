"""E2M1 floats as [n, k/2] bytes, with a one-byte scale for each short group: MXFP4 and NVFP4."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from unigemm.errors import InvalidProblem
from unigemm.formats.groups import fit_groups, regrouped
from unigemm.formats.records import Decoded, Packed, Weights
from unigemm.formats.words import BYTES, NIBBLE_ORDERS, locate_words, pack_rows, read_small, unpack_rows, viewed
from unigemm.layout import ArraySpec

E2M1 = "float4_e2m1fn"


class FloatFormat(NamedTuple):
    """One kind of group and scale."""

    name: str
    group: int
    scale_dtype: str  # what the byte of a scale means
    written_as: str  # the dtype that files give that byte
    kept_as: str  # a dtype that kernels read, and that holds every such scale
    unit: float = 1.0

    def decode(self, packed: Packed) -> Decoded:
        packed.refuse(self.name, "zero", "g_idx")
        block = self.group, 1
        if packed.block not in (None, block):
            raise InvalidProblem(f"block is {packed.block}, but that of {self.name} is always {block}; leave it out")
        words = locate_words(packed.words, self.name, BYTES)
        stored = 2 * words.operand.values.shape[1], words.operand.values.shape[0]
        remedy = f"{self.name} keeps its scales as {self.scale_dtype}, or as their bytes in uint8"
        scale = read_small(packed.scale, "scale", (self.scale_dtype, "uint8"), remedy)
        if scale.ndim != 2:
            raise InvalidProblem(f"scale has shape {scale.shape}; give {self.name}'s [n, k/{self.group}], unswizzled")
        scale = scale.view(getattr(ml_dtypes, self.scale_dtype)).astype(self.kept_as, copy=False)
        (scale,), _ = fit_groups(packed._replace(block=block), stored, [scale.T], transposed=True)
        codes = unpack_rows(words, packed.order or NIBBLE_ORDERS["linear"], 0, 0)
        layout = ArraySpec.strided("int8", packed.trimmed(stored), (1, stored[0]))
        return Decoded(viewed(codes, layout), E2M1, scale, None, block)

    def encode(self, weights: Weights) -> dict[str, Any]:
        rows = weights.block[0]
        if weights.dtype != E2M1 or (rows > 0 and rows % self.group):
            raise InvalidProblem(
                f"{self.name} holds {E2M1} in blocks of ({self.group}, 1), but the weights are {weights.dtype} in "
                f"blocks of {weights.block}; quantize them so, or choose another format"
            )
        scale = regrouped(weights, weights.scale, self.group, np.float16(1)).T
        exact = scale.astype(np.float64)
        narrow = exact.astype(getattr(ml_dtypes, self.scale_dtype))
        lost = exact[(narrow.astype(np.float64) != exact) & ~np.isnan(exact)]
        if lost.size:
            raise InvalidProblem(
                f"a scale is {lost[0]}, which {self.name}'s {self.scale_dtype} cannot hold; "
                f"round the scales to that type, and pass them to unigemm.quantize as scale="
            )
        return {
            "words": pack_rows(weights.codes.T, NIBBLE_ORDERS["linear"], "uint8"),
            "scale": narrow.view(self.written_as),
            "shape": weights.codes.shape if weights.codes.shape[0] % 2 else None,
        }


FLOAT_FORMATS = (
    FloatFormat("mxfp4", 32, "float8_e8m0fnu", "uint8", "bfloat16"),
    FloatFormat("nvfp4", 16, "float8_e4m3fn", "float8_e4m3fn", "float8_e4m3fn"),
)
