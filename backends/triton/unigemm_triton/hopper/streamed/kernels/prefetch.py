"""Asks L2 for a block's first weights as soon as the block starts.

A block starts when one of the last kernel but one has ended, which is when memory would stand idle. The previous kernel
may yet write the weights. That is safe, since its writes also go through L2.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx
from unigemm_triton.hopper.streamed.kernels import items
from unigemm_triton.hopper.streamed.kernels.items import Work


class Head(NamedTuple):
    """The weights by their address, since a tensor map would first have to be fetched itself."""

    weights: Any
    line_bytes: Any  # from one of their contiguous lines to the next
    k: Any
    depth: Any  # how much of k to ask for


@jit
def prefetch(head: Head, work: Work, V: gl.constexpr) -> None:
    """For the warps that multiply, which have nothing else to do yet. A thread asks for 128 bytes at a time."""
    item, _ = items.locate(items.first_index(V), (0, 0, 0), work, V)
    first = item.first_step * V.depth
    depth = gl.minimum(gl.minimum(first + head.depth, item.end_step * V.depth), head.k) - first
    if V.row_major:
        first_line, lines, start, length = first, depth, item.first_column, item.columns
    else:
        first_line, lines, start, length = item.first_column, item.columns, first, depth
    ABREAST: gl.constexpr = V.warpgroups if V.row_major else 8  # threads on one line
    thread = ptx.special("tid.x")
    corner = head.weights.to(gl.int64) + first_line * head.line_bytes + start.to(gl.int64) * V.itemsize
    for line in range(thread // ABREAST, lines, 32 * V.multipliers // ABREAST):
        for at in range(thread % ABREAST * 128, length * V.itemsize, ABREAST * 128):
            ptx.execute("prefetch.global.L2 [$1];", ",l", (corner + line * head.line_bytes + at,))
    ptx.sync_lanes()
