"""Cuts a call whose result is too large for hipBLASLt's kernels.

They address the result with 32-bit offsets, and some silently drop the stores that lie past 2 GiB.
"""

from collections.abc import Iterator
from typing import NamedTuple

from unigemm.blas import BlasCall, Matrix
from unigemm.dtypes import DTYPES
from unigemm.layout import FULL_ALIGNMENT

REACH_BYTES = 1 << 31
_SCALE_BYTES = 4


class Piece(NamedTuple):
    call: BlasCall
    offsets: dict[int, int]  # in bytes, for the pointers that move, by slot


def _itemsize(matrix: Matrix) -> int:
    return DTYPES[matrix.dtype].numpy.itemsize


def _fitting(matrix: Matrix, call: BlasCall) -> tuple[int, int]:
    """How many of the batch's matrices, and how many columns of one, lie within reach."""
    reach = REACH_BYTES // _itemsize(matrix)
    columns = max(1, (reach - matrix.rows) // matrix.ld + 1)
    if columns < matrix.cols:
        return 1, columns
    room = reach - matrix.rows - (matrix.cols - 1) * matrix.ld
    return max(1, room // matrix.batch_stride + 1) if matrix.batch_stride else call.batch, matrix.cols


def _runs(count: int, step: int) -> Iterator[tuple[int, int]]:
    """The start and length of each run. Where they can, starts keep every array's alignment."""
    step = step if step >= count else step // FULL_ALIGNMENT * FULL_ALIGNMENT or step
    return ((start, min(step, count - start)) for start in range(0, count, step))


def pieces(call: BlasCall) -> list[Piece]:
    """Calls that together do the work of `call`: nearly always just itself."""
    batch_step, column_step = map(min, zip(*(_fitting(m, call) for m in (call.c or call.d, call.d)), strict=True))
    return [
        _piece(call, *products, *columns)
        for products in _runs(call.batch, batch_step)
        for columns in _runs(call.d.cols, column_step)
    ]


def _piece(call: BlasCall, first_product: int, batch: int, first_column: int, columns: int) -> Piece:
    offsets = {m.slot: first_product * m.batch_bytes for m in (call.a, call.b, call.c, call.d) if m}

    def cut(matrix: Matrix) -> Matrix:
        offsets[matrix.slot] += first_column * (1 if matrix.transposed else matrix.ld) * _itemsize(matrix)
        return matrix._replace(rows=columns) if matrix.transposed else matrix._replace(cols=columns)

    part = call._replace(batch=batch, b=cut(call.b), c=call.c and cut(call.c), d=cut(call.d))
    if call.b_scale and call.b_scale.mode == "vector":
        offsets[call.b_scale.slot] = first_column * _SCALE_BYTES
    return Piece(part, {slot: offset for slot, offset in offsets.items() if offset})
