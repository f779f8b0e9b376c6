"""The two warps that fill the ring's stages, one with rows of a and one with columns of b. Either is a line."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense import variants
from unigemm_triton.hopper.dense.kernels.arrays import Strided, address, load_bits, scale_address
from unigemm_triton.hopper.dense.kernels.items import Work, locate, own_items
from unigemm_triton.hopper.kernels import jit, ptx, ring

_BOX_ROWS, _ROW_BYTES = gl.constexpr(variants.BOX_ROWS), gl.constexpr(variants.BOX_ROW_BYTES)
_WIDTH = gl.constexpr(variants.WIDTH)
_STORE_BY_ONE_LANE = gl.constexpr("{.reg .pred p; setp.eq.b32 p, $3, $4; @p st.shared.b32 [$1], $2;}")


@jit
def scale_in(slot: gl.tensor, row: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Where a stage holds the scale of one of the block's rows. That of b comes after the last."""
    return ptx.shared_base() + V.scales_at + 4 * row + slot * V.stage_scale_bytes


@jit
def fetch(
    maps: gl.tuple,
    scales: Strided,
    work: Work,
    count: gl.tensor,
    lane: gl.tensor,
    LEFT: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """Fetches a if LEFT, and else b, with the `scales` that multiply each step's sums unless those are gathered.

    The copy engine writes zeros beyond k. It is slow to fill lines beyond a matrix, so the second of the `maps` has a
    box of just the last lines. The place of those beyond holds anything, and no result uses it.
    """
    LINES: gl.constexpr = V.height if LEFT else _WIDTH
    SHARERS: gl.constexpr = V.sharers if LEFT else 1
    A_SCALES: gl.constexpr = LEFT and V.a_scales_copied
    B_SCALES: gl.constexpr = not LEFT and V.b_scaling == "sums"
    own = ptx.special("ctaid.x") % SHARERS * _BOX_ROWS
    first_item, stride = own_items(V)
    slot, phase, held = 0, 1, 0
    for item in range(first_item, count, stride):
        matrix, row, column = locate(item, work, V)
        first, lines, apart = (row, work.m, work.a_rows) if LEFT else (column, work.n, work.b_rows)
        fetched = gl.maximum(gl.minimum(lines - first, LINES), 0)
        scale_bytes = 4 * fetched if A_SCALES else 0
        for step in range(work.steps):
            if B_SCALES:
                if step & 31 == 0:  # each lane holds the scale of one of the next 32 steps
                    k = gl.minimum(step + lane, work.steps - 1) * V.step
                    held = load_bits(scale_address(scales, matrix, first, lines, k, V.b_block), 1, "f32")
            stage = ptx.shared_base() + (0 if LEFT else V.b_at) + slot * V.stage_bytes
            ptx.await_phase(ring.emptied(slot, V), phase)
            if B_SCALES:
                ptx.execute(_STORE_BY_ONE_LANE, ",r,r,r,r", (scale_in(slot, V.height, V), held, lane, step & 31))
                ptx.sync_lanes()
            ptx.expect_bytes(ring.filled(slot, V), fetched * (V.parts * _ROW_BYTES) + scale_bytes)
            if A_SCALES:
                source, policy = address(scales, matrix, first, step), ptx.cache_policy(gl.to_tensor(False))
                ptx.fetch_bytes(scale_in(slot, 0, V), source, scale_bytes, ring.filled(slot, V), policy)
            for box in gl.static_range(0, LINES, SHARERS * _BOX_ROWS):
                if box + own < fetched:
                    source_map = gl.where(box + own + _BOX_ROWS <= fetched, maps[0], maps[1])
                    for part in gl.static_range(V.parts):
                        target = stage + (part * LINES + box + own) * _ROW_BYTES
                        at = (step * V.parts + part) * V.step, matrix * apart + first + box + own
                        ptx.fetch_box(target, source_map, at, ring.filled(slot, V), SHARERS)
            slot, phase = ring.advance(slot, phase, 1, V)
