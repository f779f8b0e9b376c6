"""The warps that fill the ring."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import items, jit, ptx
from unigemm_triton.hopper.kernels.items import Work
from unigemm_triton.hopper.kernels.ring import advance, emptied, filled, record_in, tokens_in


@jit
def fetch_weights(weights: gl.tensor, work: Work, V: gl.constexpr) -> None:
    """Waits for the previous kernel only to read offsets: weights are complete before any launch, and never written."""
    step_bytes = ((work.n + 15) >> 4).to(gl.int64) * V.record.nbytes
    policy = ptx.cache_policy(work.m <= V.tokens)
    if V.grouped:
        ptx.await_previous_kernel()
    number, end = items.own_range(work, V)
    slot, phase, cursor = 0, 1, (0, 0, 0)
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        source = weights + items.shift(item, work).weights_bytes
        source += item.first_step * step_bytes + item.first_tile.to(gl.int64) * V.record.nbytes
        count = item.tiles * V.record.nbytes
        for _step in range(item.first_step, item.end_step):
            ptx.await_phase(emptied(slot, V), phase)
            ptx.expect_bytes(filled(slot, V), count)
            ptx.fetch_bytes(record_in(slot, 0, V), source, count, filled(slot, V), policy)
            source += step_bytes
            slot, phase = advance(slot, phase, 1, V)
        number = items.following(number, end, item, V)


@jit
def _fetch_rows(
    tokens_map: gl.tensor, step: gl.tensor, first: gl.tensor, row: gl.tensor, slot: gl.tensor, V: gl.constexpr
) -> None:
    """Fetches a box of rows, from `row` of the block that starts at `first`."""
    for half in gl.static_range(V.a_bytes):
        target = tokens_in(slot, V) + half * V.box_bytes + row * 128
        ptx.fetch_box(target, tokens_map, (step * 128 + half * 64, first + row), filled(slot, V), V.sharers)


@jit
def fetch_tokens(tokens_map: gl.tensor, work: Work, turn: gl.tensor, V: gl.constexpr) -> None:
    """The copy engine writes zeros beyond k. A stage's rows beyond the height hold anything; no result uses them."""
    own_rows = ptx.special("ctaid.x") % V.sharers * (work.height // V.sharers)
    if V.grouped:
        ptx.await_previous_kernel()
    number, end = items.own_range(work, V)
    slot, phase, cursor = turn, 1, (0, 0, 0)
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        first = item.first_token + items.shift(item, work).a_rows
        rows = (item.height + V.box_tokens - 1) // V.box_tokens * work.height if V.grouped else work.height
        ptx.await_previous_kernel()
        for step in range(item.first_step + turn, item.end_step, V.token_fetchers):
            ptx.await_phase(emptied(slot, V), phase)
            ptx.expect_bytes(filled(slot, V), rows * (128 * V.a_bytes))
            if V.grouped:
                for row in range(0, rows, V.box_tokens):
                    _fetch_rows(tokens_map, step, first, row, slot, V)
            else:
                _fetch_rows(tokens_map, step, first, own_rows, slot, V)
            slot, phase = advance(slot, phase, V.token_fetchers, V)
        number = items.following(number, end, item, V)
