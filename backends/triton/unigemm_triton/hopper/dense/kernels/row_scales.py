"""Two warps that gather the scales of a stage's rows of a, from any layout. Each warp takes half of the rows.

Lane 8t + g holds row g of each 8 for step t of four, so a load touches few cache lines whichever axis is contiguous.
The loads come before the wait for a stage, which hides their time. In a stage, each 32 rows lie in the order of g, so
that a lane stores four at once.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.kernels.arrays import Strided, load_bits, scale_address
from unigemm_triton.hopper.dense.kernels.fetching import scale_in
from unigemm_triton.hopper.dense.kernels.items import Work, locate, own_items
from unigemm_triton.hopper.kernels import jit, ptx, ring

_STORE_FOUR = gl.constexpr("{.reg .pred p; setp.eq.b32 p, $2, 0; @p st.shared.v4.b32 [$1], {$3, $4, $5, $6};}")


@jit
def of_lane(slot: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The bits of the scales of the two rows whose sums a multiplying lane holds."""
    if V.a_scales_gathered:
        return ptx.load_shared(scale_in(slot, 32 * (warp >> 1) + 4 * (lane >> 2) + 2 * (warp & 1), V), 2)
    else:
        at = scale_in(slot, 16 * warp + (lane >> 2), V)
        return ptx.load_shared(at, 1)[0], ptx.load_shared(at + 32, 1)[0]


@jit
def fetch(scales: Strided, work: Work, count: gl.tensor, half: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    ROWS: gl.constexpr = V.height // 2
    down, own_step = half * ROWS + (lane & 7), lane >> 3
    first_item, stride = own_items(V)
    slot, phase, held = 0, 1, (0,) * (ROWS // 8)
    for item in range(first_item, count, stride):
        matrix, row, _ = locate(item, work, V)
        for step in range(work.steps):
            if step & 3 == 0:
                k = gl.minimum(step + own_step, work.steps - 1) * V.step
                top = ptx.from_lane(row + down, lane)  # or every row's address would be kept, in too many registers
                loaded: gl.tuple = ()
                for below in gl.static_range(0, ROWS, 8):
                    loaded += (load_bits(scale_address(scales, matrix, top + below, work.m, k, V.a_block), 1, "f32"),)
                held = loaded
            ptx.await_phase(ring.emptied(slot, V), phase)
            for below in gl.static_range(0, ROWS, 32):
                at = scale_in(slot, half * ROWS + below + 4 * (lane & 7), V)
                four = held[below // 8 : below // 8 + 4]
                ptx.execute(_STORE_FOUR, ",r,r,r,r,r,r", (at, own_step ^ (step & 3)) + four)
            ptx.sync_lanes()
            ptx.arrive(ring.filled(slot, V), lane, 1)
            slot, phase = ring.advance(slot, phase, 1, V)
