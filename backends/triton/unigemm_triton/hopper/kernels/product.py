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
def _multiply(place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    if V.warpgroups:
        return warpgroups.multiply(place, steps, warp, lane, V.tokens, V)
    else:
        return warps.multiply(place, steps, warp, lane, V)


@jit
def _compute_group(
    item: Item, place: gl.tuple, target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """Groups are of any size, so an item runs the narrowest instructions that hold its tokens."""
    if item.end_step == 0:
        results.write_zeros(target, _corner(item, work, warp, lane, V), item.height, V)
    else:
        for box in gl.static_range(V.tokens // V.box_tokens):
            if (item.height - 1) // V.box_tokens == box:
                totals, place = warpgroups.multiply(place, item.end_step, warp, lane, (box + 1) * V.box_tokens, V)
                results.write_direct(totals, _aim(target, item, work), _corner(item, work, warp, lane, V), V)
    return place


@jit
def _compute_items(target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    """For a warp that sums over all of k. The fetchers run ahead into its next item."""
    number, end = items.own_range(work, V)
    place, cursor = (0, 0), (0, 0, 0)
    if V.staged:
        d_map = ptx.tensor_map(D_MAP)
    ptx.await_previous_kernel()
    while number < end:
        item, cursor = items.locate(number, cursor, work, V)
        if V.grouped:
            place = _compute_group(item, place, target, work, warp, lane, V)
        elif V.staged:
            results.stage_token_scales(target, item.first_token, item.height, warp, lane, V)
            totals, place = _multiply(place, item.end_step, warp, lane, V)
            results.write_staged(totals, target, d_map, _corner(item, work, warp, lane, V), warp, lane, V)
        else:
            totals, place = _multiply(place, item.end_step, warp, lane, V)
            results.write_direct(totals, _aim(target, item, work), _corner(item, work, warp, lane, V), V)
        number = items.following(number, end, item, V)
    if V.staged:
        ptx.await_boxes_sent()


@jit
def _compute_part(
    number: gl.tensor, target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> None:
    """For a warp that sums over a part of k, in one item."""
    way = warp // V.strips
    part = ptx.special("ctaid.x") % V.split * V.ways + way
    item, _ = items.locate(number, (0, 0, 0), work, V)
    target, corner = _aim(target, item, work), _corner(item, work, warp, lane, V)
    EARLY: gl.constexpr = V.tiles * V.fragments <= 2 * V.parts  # loaded at once, if few registers hold the factors
    ptx.await_previous_kernel()
    if EARLY:
        factors = results.load_factors(target, corner, part, V)
    totals, _place = _multiply((way, 0), (item.end_step - item.first_step - way + V.ways - 1) // V.ways, warp, lane, V)
    if not EARLY:
        factors = results.load_factors(target, corner, part, V)
    results.write_reduced(totals, factors, target, corner, part, warp % V.strips, lane, V)


@jit
def int4_product(
    a_map: gl.base_value, d_map: gl.base_value, weights: gl.tensor, target: Target, work: Work, V: gl.constexpr
) -> None:
    """`d = activation(alpha * token_scale * a @ weights + bias)`. It overlaps with the kernels before and after it."""
    ptx.declare_shared()
    ptx.admit_next_kernel()
    warp, lane = ptx.warp_and_lane()
    ring.set_up(warp, V)
    if warp < V.multipliers:
        ptx.set_registers("inc", V.multiplier_registers)
        warpgroups.begin(warp, V)
        if V.parts > 1:
            number, end = items.own_range(work, V)
            if number < end:
                _compute_part(number, target, work, warp, lane, V)
            else:
                ptx.await_previous_kernel()
        else:
            _compute_items(target, work, warp, lane, V)
        if V.cluster > 1:  # a block's shared memory must outlive the others' reads and arrivals
            ptx.sync_cluster()
    else:
        ptx.set_registers("dec", V.fetcher_registers)
        if warp == V.warps - 1:
            fetchers.fetch_weights(weights.to(gl.int64), work, V)
        elif warp >= V.warps - 1 - V.token_fetchers:
            fetchers.fetch_tokens(ptx.tensor_map(A_MAP), work, V.warps - 2 - warp, V)
