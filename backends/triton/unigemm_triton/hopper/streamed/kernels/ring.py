"""The ring of stages in shared memory, and the two warps that fill it.

A stage holds boxes of weights, then boxes of tokens. Rows that were not fetched hold anything: each feeds only sums of
its own, which are never written.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx
from unigemm_triton.hopper.streamed.kernels import items
from unigemm_triton.hopper.streamed.kernels.items import Item, Work

_ALL_READY, _FETCHERS_READY = gl.constexpr(2), gl.constexpr(3)  # named barriers


class Ring(NamedTuple):
    """Its layout, and how it is filled. Narrow blocks of columns leave room for more stages."""

    stages: Any
    weight_box_bytes: Any  # from one box of weights to the next
    weight_rows: Any  # that one copy moves
    token_rows: Any  # likewise
    group_rows: Any  # from one group's weights to the next's, in their tensor map
    cacheable: Any  # whether L2 could hold all the weights


@jit
def weights_in(slot: gl.tensor, BOX: gl.constexpr, warpgroup: gl.tensor, ring: Ring, V: gl.constexpr) -> gl.tensor:
    stage = ptx.shared_base() + slot * (V.boxes * (ring.weight_box_bytes + V.token_box_bytes))
    return stage + BOX * ring.weight_box_bytes + warpgroup * V.warpgroup_box_bytes


@jit
def tokens_in(slot: gl.tensor, BOX: gl.constexpr, token: gl.tensor, ring: Ring, V: gl.constexpr) -> gl.tensor:
    return weights_in(slot, V.boxes, 0, ring, V) + BOX * V.token_box_bytes + token * 128


@jit
def filled(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return ptx.shared_base() + V.barriers_at + 16 * slot


@jit
def emptied(slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return filled(slot, V) + 8


@jit
def advance(slot: gl.tensor, phase: gl.tensor, ring: Ring) -> gl.tuple:
    wraps = slot + 1 == ring.stages
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@jit
def set_up(warp: gl.tensor, ring: Ring, V: gl.constexpr) -> None:
    """For the warps that do not multiply, numbered from 0. They do not wait for the others, which are prefetching."""
    for slot in range(warp, ring.stages, V.warps - V.multipliers):
        ptx.init_barrier(filled(slot, V), 2)
        ptx.init_barrier(emptied(slot, V), V.multipliers)
    ptx.share_with_copy_engine()
    ptx.release_warps(_ALL_READY, V.warps)
    ptx.sync_warps(_FETCHERS_READY, V.warps - V.multipliers)


@jit
def await_set_up(V: gl.constexpr) -> None:
    """For the warps that multiply."""
    ptx.sync_warps(_ALL_READY, V.warps)


@jit
def _weights_policy(item: Item, ring: Ring) -> gl.tensor:
    """Weights that L2 evicts first stream faster, but never win a place there, however often they are used again.

    So if they would fit, a quarter of the copies, chosen by the clock and thus anew at each launch, are ordinary ones.
    """
    clock = gl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], gl.int32, False, 1)
    return ptx.cache_policy(item.read_once & ((ring.cacheable == 0) | ((clock >> 3) & 3 != 0)))


@jit
def _fill_weights(source: gl.tensor, item: Item, step: gl.tensor, slot: gl.tensor, ring: Ring, V: gl.constexpr) -> None:
    TEXT: gl.constexpr = """{.reg .pred p; elect.sync _|p, -1;
        @p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$1], [$2, {$3, $4}], [$5], $6;}"""
    COPIES: gl.constexpr = V.warpgroups if V.row_major else 1  # the rows of a box are only 128 bytes long
    policy, group_row = _weights_policy(item, ring), item.group * ring.group_rows
    ptx.expect_bytes(filled(slot, V), ring.weight_rows * (128 * COPIES * V.boxes))
    for box in gl.static_range(V.boxes):
        for copy in gl.static_range(COPIES):
            depth, column = step * V.depth + box * V.box_depth, item.first_column + 64 * copy
            at = (column, group_row + depth) if V.row_major else (depth, group_row + column)
            target = weights_in(slot, box, copy, ring, V)
            ptx.execute(TEXT, ",r,l,r,r,r,l", (target, source) + at + (filled(slot, V), policy))


@jit
def _fill_tokens(source: gl.tensor, item: Item, step: gl.tensor, slot: gl.tensor, ring: Ring, V: gl.constexpr) -> None:
    """The copy engine writes zeros beyond k."""
    copies = (item.tokens + (V.copied_tokens - 1)) // V.copied_tokens if V.grouped else 1
    ptx.expect_bytes(filled(slot, V), copies * ring.token_rows * (128 * V.boxes))
    for copy in range(copies):
        for box in gl.static_range(V.boxes):
            token = copy * V.copied_tokens
            at = step * V.depth + box * V.box_depth, item.first_token + token
            ptx.fetch_box(tokens_in(slot, box, token, ring, V), source, at, filled(slot, V), 1)


@jit
def fetch(source: gl.tensor, WEIGHTS: gl.constexpr, work: Work, ring: Ring, V: gl.constexpr) -> None:
    """Fetches the weights or else the tokens of all the block's items, running ahead of the warps that multiply."""
    index, cursor = items.first_index(V), (0, 0, 0)
    slot, phase = 0, 1
    while index < work.items:
        item, cursor = items.locate(index, cursor, work, V)
        index = items.next_index(index, item, work, V)
        ptx.await_previous_kernel()
        for step in range(item.first_step, item.end_step):
            ptx.await_phase(emptied(slot, V), phase)
            if WEIGHTS:
                _fill_weights(source, item, step, slot, ring, V)
            else:
                _fill_tokens(source, item, step, slot, ring, V)
            slot, phase = advance(slot, phase, ring)
