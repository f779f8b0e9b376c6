"""The ring of stages in shared memory. A stage holds one step of k: the block's tokens and its records."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx


@jit
def quotient(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return (x.to(gl.uint32) // y.to(gl.uint32)).to(gl.int32)


@jit
def advance(slot: gl.tensor, phase: gl.tensor, STRIDE: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    wraps = slot >= V.stages - STRIDE
    return gl.where(wraps, slot + (STRIDE - V.stages), slot + STRIDE), phase ^ wraps.to(gl.int32)


@jit
def tokens_in(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return ptx.shared_base() + slot * V.token_stage_bytes


@jit
def record_in(slot: gl.tensor, tile: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return ptx.shared_base() + V.records_at + tile * V.record.nbytes + slot * V.record_stage_bytes


@jit
def filled(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return ptx.shared_base() + V.barriers_at + 8 * slot


@jit
def emptied(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return filled(V.stages + slot, V)


@jit
def release(slot: gl.tensor, lane: gl.tensor, results: gl.tuple, V: gl.constexpr) -> None:
    """Hands a stage back to the fetchers once `results`, which need all the warp's loads from it, have arrived.

    An arrival can overtake earlier loads, and the copy engine would then overwrite what they have yet to read. So it
    is made to depend on them, by a minimum that changes nothing for lanes 0 and 1, which alone arrive.
    """
    bits = 2
    for i in gl.static_range(len(results)):
        bits |= results[i].to(gl.int32, bitcast=True)
    ptx.arrive(emptied(slot, V), ptx.compute("min.u32 $0, $1, $2;", (lane, bits)), V.sharers)


@jit
def set_up(warp: gl.tensor, FETCHERS: gl.constexpr, V: gl.constexpr) -> None:
    """A stage is filled by FETCHERS warps, and emptied by a warp of each strip in each block that shares its tokens."""
    barriers = filled(warp, V)
    for first in gl.static_range(0, V.stages, V.warps):
        if first + warp < V.stages:
            ptx.init_barrier(barriers + 8 * first, FETCHERS)
            ptx.init_barrier(emptied(first + warp, V), V.strips * V.sharers)
    ptx.publish_barriers()
    if V.sharers > 1:
        ptx.sync_cluster()
    else:
        ptx.sync_warps(0, V.warps)
