"""The product kernel. One warp fetches weights, one or two fetch tokens, and eight or twelve multiply."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import fetchers, items, jit, ptx, results, ring, warpgroups, warps
from unigemm_triton.hopper.kernels.items import Item, Work
from unigemm_triton.hopper.kernels.results import Target

# Triton follows each tensor map with its two sizes and two strides.
A_MAP, D_MAP = gl.constexpr("int4_product_param_0"), gl.constexpr("int4_product_param_5")


@jit
def _corner(item: Item, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    column = 16 * (item.first_tile + warp % V.strips * V.tiles) + 2 * (lane >> 2)
    columns = gl.minimum(16 * (item.first_tile + item.tiles), work.n) - column
    return item.first_token + 2 * (lane & 3), column, item.height - 2 * (lane & 3), columns


@jit
def _aim(target: Target, item: Item, work: Work) -> Target:
    """The target of the item's matrix."""
    shift = items.shift(item, work)
    token_scale, bias = target.token_scale + shift.token_scale_bytes, target.bias + shift.bias_bytes
    return Target(target.d + shift.d_bytes, target.row_bytes, token_scale, bias, target.alpha)


@jit
def _multiply(
    place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, TOKENS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    if V.warpgroups:
        return warpgroups.multiply(place, steps, warp, lane, TOKENS, V)
    else:
        return warps.multiply(place, steps, warp, lane, TOKENS, V)


@jit
def _compute_whole(
    item: Item, place: gl.tuple, target: Target, work: Work, thread: gl.tuple, TOKENS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """For a warp that sums over all of k. The fetchers run ahead into its next item."""
    warp, lane = thread
    if V.staged:
        results.stage_token_scales(target, item.first_token, item.height, warp, lane, V)
    totals, place = _multiply(place, item.end_step, warp, lane, TOKENS, V)
    corner = _corner(item, work, warp, lane, V)
    if V.staged:
        results.write_staged(totals, target, ptx.tensor_map(D_MAP), corner, warp, lane, V)
    else:
        results.write_direct(totals, _aim(target, item, work), corner, V)
    return place


@jit
def _compute_part(
    item: Item, target: Target, work: Work, thread: gl.tuple, TOKENS: gl.constexpr, V: gl.constexpr
) -> None:
    """For a warp that sums over a part of k. All that it can is done before the previous kernel has ended."""
    warp, lane = thread
    way = warp // V.strips
    part = ptx.special("ctaid.x") % V.split * V.ways + way
    target, corner = _aim(target, item, work), _corner(item, work, warp, lane, V)
    steps = (item.end_step - item.first_step - way + V.ways - 1) // V.ways
    FRAGMENTS: gl.constexpr = V.tiles * TOKENS // 8
    EARLY: gl.constexpr = FRAGMENTS <= 2 * V.parts  # loaded at once, if few registers hold the factors
    ptx.await_previous_kernel()
    if EARLY:
        factors = results.load_factors(target, corner, part, FRAGMENTS, V)
    totals, _ = _multiply((way, 0), steps, warp, lane, TOKENS, V)
    if not EARLY:
        factors = results.load_factors(target, corner, part, FRAGMENTS, V)
    results.write_reduced(totals, factors, target, corner, part, warp % V.strips, lane, V)


@jit
def _compute(item: Item, place: gl.tuple, target: Target, work: Work, thread: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Runs the narrowest instructions that hold the item's tokens, and returns the next place in the ring."""
    width = (gl.maximum(item.height, V.narrowest) + V.grain - 1) // V.grain * V.grain
    for TOKENS in gl.static_range(V.narrowest, V.tokens + 1, V.grain):
        if V.narrowest == V.tokens or width == TOKENS:
            if V.parts > 1:
                _compute_part(item, target, work, thread, TOKENS, V)
            else:
                place = _compute_whole(item, place, target, work, thread, TOKENS, V)
    return place


@jit
def _compute_items(target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    number, end = items.own_range(work, V)
    place, cursor = (0, 0), (0, 0, 0)
    if V.parts == 1 or number >= end:
        ptx.await_previous_kernel()
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        if V.grouped and item.end_step == 0:
            results.write_zeros(target, _corner(item, work, warp, lane, V), item.height, V)
        else:
            place = _compute(item, place, target, work, (warp, lane), V)
        number = items.following(number, end, item, V)
    if V.staged:
        ptx.await_boxes_sent()


@jit
def int4_product(
    a_map: gl.base_value, d_map: gl.base_value, weights: gl.tensor, target: Target, work: Work, V: gl.constexpr
) -> None:
    """`d = activation(alpha * token_scale * a @ weights + bias)`. It overlaps with the kernels before and after it."""
    ptx.declare_shared()
    ptx.admit_next_kernel()
    warp, lane = ptx.warp_and_lane()
    ring.set_up(warp, 2, V)
    if warp < V.multipliers:
        ptx.set_registers("inc", V.multiplier_registers)
        _compute_items(target, work, warp, lane, V)
        if V.split > 1:  # a block's shared memory must outlive the others' reads
            ptx.sync_cluster()
    else:
        ptx.set_registers("dec", V.fetcher_registers)
        if warp == V.warps - 1:
            fetchers.fetch_weights(weights.to(gl.int64), work, V)
        elif warp >= V.warps - 1 - V.token_fetchers:
            fetchers.fetch_tokens(ptx.tensor_map(A_MAP), work, V.warps - 2 - warp, V)
