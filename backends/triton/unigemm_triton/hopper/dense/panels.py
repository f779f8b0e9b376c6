"""Where the parts of float32 operands lie in the workspace, and the panels that keep it bounded.

The workspace starts with the flag by which a split calls for native arithmetic. Once raised, it holds for the later
panels too. A line is a row of a or a column of b.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from unigemm import GemmSpec
from unigemm.layout import ArraySpec, ceil_div, round_up
from unigemm.spec import ROLES
from unigemm_triton.hopper.dense.variants import Formats

MOST_BYTES = 1 << 30
_ALIGNMENT = 256
_PANEL_LINES = 256  # the most that a cluster takes of either operand
_PART_DTYPES = {"f16": "float16", "bf16": "bfloat16"}


class Split(NamedTuple):
    """The lines of one operand of a panel, and their place in the workspace."""

    source: ArraySpec  # one matrix, if it serves the whole batch
    parts: ArraySpec
    scales: ArraySpec | None
    parts_at: int
    scales_at: int

    @property
    def end(self) -> int:
        return self.scales_at + round_up(self.scales.nbytes if self.scales else 0, _ALIGNMENT)


def split_of(lines: ArraySpec, formats: Formats, start: int) -> Split:
    """The layout for `lines`, from the byte `start` on."""
    if not any(lines.strides[:-2]):
        lines = lines._replace(shape=lines.shape[-2:], strides=lines.strides[-2:])
    *shape, k = lines.shape
    parts = ArraySpec.dense(_PART_DTYPES[formats.a], (*shape, formats.parts * round_up(k, formats.step)))
    scales = ArraySpec.dense("float32", (*shape, 1)) if formats.a_block else None
    return Split(lines, parts, scales, start, start + round_up(parts.nbytes, _ALIGNMENT))


def _even_share(size: int, most: int, unit: int) -> int:
    """The extent of the fewest panels that cover `size`, each no larger than `most` unless that is below a unit."""
    return size if size <= most else round_up(ceil_div(size, ceil_div(size, max(unit, most // unit * unit))), unit)


class Panels:
    """A product cut into panels of its batch, m and n, whose parts fit the workspace."""

    def __init__(self, spec: GemmSpec, formats: Formats) -> None:
        self._spec = spec
        line_bytes = 2 * formats.parts * round_up(spec.k, formats.step) + 4
        room = (MOST_BYTES - 5 * _ALIGNMENT) // line_bytes
        shorter = min(spec.m, spec.n, room // 2)
        m = _even_share(spec.m, room - shorter if spec.m > spec.n else room // 2, _PANEL_LINES)
        n = _even_share(spec.n, room - m, _PANEL_LINES)
        self._extents = *(_even_share(batch, room // (m + n), 1) for batch in spec.batch_shape), m, n
        self.counts = tuple(map(ceil_div, spec.d.shape, self._extents))
        self.largest = self._panel((0,) * len(self._extents))[0]
        self.a = split_of(self.largest.a, formats, _ALIGNMENT)
        self.b = split_of(self.largest.b.T, formats, self.a.end)

    def _panel(self, corner: tuple[int, ...]) -> tuple[GemmSpec, list[int]]:
        spec, arrays, offsets = self._spec, {}, [0] * len(ROLES)
        ends = (
            min(first + extent, size) for first, extent, size in zip(corner, self._extents, spec.d.shape, strict=True)
        )
        *batch, rows, cols = map(slice, corner, ends)
        cuts = {"a": (rows, slice(0, spec.k)), "b": (slice(0, spec.k), cols), "bias": (slice(0, 1), cols)}
        for role, array in spec.arrays.items():
            offsets[ROLES.index(role)], arrays[role] = array.part([*batch, *cuts.get(role, (rows, cols))])
        return spec.replace(m=rows.stop - rows.start, n=cols.stop - cols.start, **arrays), offsets

    def __iter__(self) -> Iterator[tuple[GemmSpec, list[int]]]:
        """Each panel's product, and the byte offset of each of its arrays."""
        firsts = (range(0, size, extent) for size, extent in zip(self._spec.d.shape, self._extents, strict=True))
        return map(self._panel, itertools.product(*firsts))
