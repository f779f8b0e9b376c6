"""The ring of stages in shared memory, the work that passes through it, and the warps that fill it.

A stage holds one step of k: the block's tokens and its records. An item is a block of tokens by a block of columns.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx

_BAND = gl.constexpr(16)  # blocks of tokens that go through all the columns together, so that they stay in L2


class Work(NamedTuple):
    """The product, and how it is cut into items."""

    m: Any
    n: Any
    k: Any
    token_blocks: Any
    height: Any  # tokens in each of them
    column_blocks: Any
    share: Any  # tiles in a block of columns
    extra: Any  # how many blocks of columns have one tile more


@jit
def quotient(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return (x.to(gl.uint32) // y.to(gl.uint32)).to(gl.int32)


@jit
def item_range(work: Work, V: gl.constexpr) -> gl.tuple:
    """This cluster's items: the first, the end and the stride. Where k is divided, it has one at most."""
    first, items = ptx.special("ctaid.x") // V.cluster, work.token_blocks * work.column_blocks // V.sharers
    if V.parts > 1:
        return first, gl.minimum(first + 1, items), 1
    else:
        return first, items, ptx.special("nctaid.x") // V.cluster


@jit
def locate(item: gl.tensor, work: Work, V: gl.constexpr) -> gl.tuple:
    """This block's first token, first tile and number of tiles in an item."""
    token_block, across = 0, item
    if work.token_blocks > 1:
        band_items = _BAND * (work.column_blocks // V.sharers)
        band = quotient(item, band_items)
        height = gl.minimum(work.token_blocks - band * _BAND, _BAND)
        across = quotient(item - band * band_items, height)
        token_block = band * _BAND + item - band * band_items - across * height
    column_block = across * V.sharers + ptx.special("ctaid.x") % V.sharers
    first_tile = column_block * work.share + gl.minimum(column_block, work.extra)
    tiles = gl.minimum(work.share + (column_block < work.extra).to(gl.int32), ((work.n + 15) >> 4) - first_tile)
    # The copy engine is slow to fill rows beyond m, so the last block overlaps its neighbour. Both write the same bits.
    return gl.minimum(token_block * work.height, work.m - work.height), first_tile, tiles


@jit
def step_range(work: Work, V: gl.constexpr) -> gl.tuple:
    """The steps of k that this block takes: the first and the end."""
    steps, rank = (work.k + 127) >> 7, ptx.special("ctaid.x") % V.split
    return steps * rank // V.split, steps * (rank + 1) // V.split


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
def set_up(warp: gl.tensor, V: gl.constexpr) -> None:
    """A stage is filled by two fetchers, and emptied by a warp of each strip in each block that shares its tokens."""
    barriers = filled(warp, V)
    for first in gl.static_range(0, V.stages, V.warps):
        if first + warp < V.stages:
            ptx.init_barrier(barriers + 8 * first, 2)
            ptx.init_barrier(emptied(first + warp, V), V.strips * V.sharers)
    ptx.publish_barriers()
    if V.sharers > 1:
        ptx.sync_cluster()
    else:
        ptx.sync_warps(0, V.warps)


@jit
def fetch_weights(weights: gl.tensor, work: Work, V: gl.constexpr) -> None:
    """Does not wait for the previous kernel: nothing ever writes weights, and they are complete before any launch."""
    step_bytes = ((work.n + 15) >> 4).to(gl.int64) * V.record.nbytes
    policy = ptx.cache_policy(work.token_blocks == 1)
    first_step, end_step = step_range(work, V)
    first_item, items, stride = item_range(work, V)
    slot, phase = 0, 1
    for item in range(first_item, items, stride):
        _, first_tile, tiles = locate(item, work, V)
        source = weights + first_step * step_bytes + first_tile.to(gl.int64) * V.record.nbytes
        count = tiles * V.record.nbytes
        for _step in range(first_step, end_step):
            ptx.await_phase(emptied(slot, V), phase)
            ptx.expect_bytes(filled(slot, V), count)
            ptx.fetch_bytes(record_in(slot, 0, V), source, count, filled(slot, V), policy)
            source += step_bytes
            slot, phase = advance(slot, phase, 1, V)


@jit
def fetch_tokens(tokens_map: gl.tensor, work: Work, turn: gl.tensor, V: gl.constexpr) -> None:
    """The copy engine writes zeros beyond k. A stage's rows beyond the height hold anything; no result uses them."""
    first_step, end_step = step_range(work, V)
    first_item, items, stride = item_range(work, V)
    own_rows = ptx.special("ctaid.x") % V.sharers * (work.height // V.sharers)
    slot, phase = turn, 1
    for item in range(first_item, items, stride):
        first_token, _, _ = locate(item, work, V)
        ptx.await_previous_kernel()
        for step in range(first_step + turn, end_step, V.token_fetchers):
            ptx.await_phase(emptied(slot, V), phase)
            ptx.expect_bytes(filled(slot, V), work.height * (128 * V.a_bytes))
            for box in gl.static_range(V.a_bytes):
                target = tokens_in(slot, V) + box * V.box_bytes + own_rows * 128
                at = step * 128 + box * 64, first_token + own_rows
                ptx.fetch_box(target, tokens_map, at, filled(slot, V), V.sharers)
            slot, phase = advance(slot, phase, V.token_fetchers, V)
