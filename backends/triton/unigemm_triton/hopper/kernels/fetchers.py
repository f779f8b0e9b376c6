"""The warps that fill the ring."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import items, jit, ptx
from unigemm_triton.hopper.kernels.items import Work
from unigemm_triton.hopper.kernels.ring import advance, emptied, filled, record_in, tokens_in


@jit
def fetch_weights(weights: gl.tensor, work: Work, V: gl.constexpr) -> None:
    """Waits for the previous kernel only to read offsets: weights are complete before any launch, and never written."""
    step_bytes = ((work.n + 15) >> 4).to(gl.int64) * V.record.nbytes
    # Whether one block of tokens is all, or for small groups nearly all, that reads a weight.
    policy = ptx.cache_policy(work.m >> 5 <= work.axes[0].size if V.grouped else work.m <= work.height)
    if V.grouped:
        ptx.await_previous_kernel()
    number, end = items.own_range(work, V)
    slot, phase, cursor = 0, 1, (0, 0, 0)
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        matrix = weights + items.shift(item, work).weights_bytes
        source = matrix + item.first_step * step_bytes + item.first_tile.to(gl.int64) * V.record.nbytes
        count = item.tiles * V.record.nbytes
        for step in range(item.first_step, item.end_step):
            ptx.await_phase(emptied(slot, V), phase)
            if V.scaling == "folded":  # each warp's first stage also brings its columns' exponents
                more = gl.where(step < item.first_step + V.ways, 16 * item.tiles, 0)
                ptx.expect_bytes(filled(slot, V), count + more)
                if more > 0:
                    exponents = matrix + ((work.k + 127) >> 7) * step_bytes + 16 * item.first_tile
                    ptx.fetch_bytes(record_in(slot, V.block_tiles, V), exponents, more, filled(slot, V), policy)
            else:
                ptx.expect_bytes(filled(slot, V), count)
            ptx.fetch_bytes(record_in(slot, 0, V), source, count, filled(slot, V), policy)
            source += step_bytes
            slot, phase = advance(slot, phase, 1, V)
        number = items.following(number, end, item, V)


@jit
def fetch_tokens(tokens_map: gl.tensor, work: Work, turn: gl.tensor, V: gl.constexpr) -> None:
    """The copy engine writes zeros beyond k. A stage's rows beyond the height hold anything; no result uses them."""
    if V.grouped:
        ptx.await_previous_kernel()
    number, end = items.own_range(work, V)
    slot, phase, cursor = turn, 1, (0, 0, 0)
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        first = item.first_token + items.shift(item, work).a_rows
        boxes = (item.height + V.grain - 1) // V.grain if V.grouped else 1
        ptx.await_previous_kernel()
        for step in range(item.first_step + turn, item.end_step, V.token_fetchers):
            ptx.await_phase(emptied(slot, V), phase)
            ptx.expect_bytes(filled(slot, V), boxes * work.height * (128 * V.a_bytes))
            for box in range(boxes):
                for half in gl.static_range(V.a_bytes):
                    target = tokens_in(slot, V) + half * V.box_bytes + box * (V.grain * 128)
                    at = step * 128 + half * 64, first + box * V.grain
                    ptx.fetch_box(target, tokens_map, at, filled(slot, V), 1)
            slot, phase = advance(slot, phase, V.token_fetchers, V)
        number = items.following(number, end, item, V)
