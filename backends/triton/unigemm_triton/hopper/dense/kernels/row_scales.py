"""Two warps that give each stage the scales of its rows of a, from any layout. Each warp takes half of the rows.

Lane 4g + t holds row g of each 8 for step t of four, so a load touches few cache lines whichever axis is contiguous.
The loads come before the wait for a stage, which hides their time.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.kernels.arrays import Strided, load_bits, scale_address
from unigemm_triton.hopper.dense.kernels.fetching import scale_in, store_scale
from unigemm_triton.hopper.dense.kernels.items import Work, locate, own_items
from unigemm_triton.hopper.kernels import jit, ptx, ring


@jit
def fetch(scales: Strided, work: Work, count: gl.tensor, half: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.height // 2
    down = half * ROWS + (lane >> 2)
    first_item, stride = own_items(V)
    slot, phase, held = 0, 1, (0,) * (ROWS // 8)
    for item in range(first_item, count, stride):
        matrix, row, _ = locate(item, work, V)
        for step in range(work.steps):
            if step & 3 == 0:
                k = gl.minimum(step + (lane & 3), work.steps - 1) * V.step
                top = ptx.from_lane(row + down, lane)  # or every row's address would be kept, in too many registers
                loaded: gl.tuple = ()
                for below in gl.static_range(0, ROWS, 8):
                    loaded += (load_bits(scale_address(scales, matrix, top + below, work.m, k, V.a_block), 1, "f32"),)
                held = loaded
            ptx.await_phase(ring.emptied(slot, V), phase)
            for i in gl.static_range(ROWS // 8):
                store_scale(scale_in(slot, down + 8 * i, V), held[i], (lane ^ step) & 3)
            ptx.sync_lanes()
            ptx.arrive(ring.filled(slot, V), lane, 1)
            slot, phase = ring.advance(slot, phase, 1, V)
