"""The product kernel. One warp fetches weights, one or two fetch tokens, and eight or twelve multiply."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx, results, ring, warpgroups, warps
from unigemm_triton.hopper.kernels.results import Target
from unigemm_triton.hopper.kernels.ring import Work

# Triton follows each tensor map with its two sizes and two strides.
A_MAP, D_MAP = gl.constexpr("int4_product_param_0"), gl.constexpr("int4_product_param_5")


@jit
def _corner(located: gl.tuple, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    first_token, first_tile, tiles = located
    token = first_token + 2 * (lane & 3)
    column = 16 * (first_tile + warp % V.strips * V.tiles) + 2 * (lane >> 2)
    return token, column, first_token + work.height - token, gl.minimum(16 * (first_tile + tiles), work.n) - column


@jit
def _multiply(place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    if V.warpgroups:
        return warpgroups.multiply(place, steps, warp, lane, V)
    else:
        return warps.multiply(place, steps, warp, lane, V)


@jit
def _compute_items(target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    """For a warp that sums over all of k. The fetchers run ahead into its next item."""
    first_item, items, stride = ring.item_range(work, V)
    _, steps = ring.step_range(work, V)
    slot, phase = 0, 0
    if V.staged:
        d_map = ptx.tensor_map(D_MAP)
    ptx.await_previous_kernel()
    for item in range(first_item, items, stride):
        located = ring.locate(item, work, V)
        if V.staged:
            results.stage_token_scales(target, located[0], work.height, warp, lane, V)
        totals, place = _multiply((slot, phase), steps, warp, lane, V)
        slot, phase = place
        if V.staged:
            results.write_staged(totals, target, d_map, _corner(located, work, warp, lane, V), warp, lane, V)
        else:
            results.write_direct(totals, target, _corner(located, work, warp, lane, V), V)
    if V.staged:
        ptx.await_boxes_sent()


@jit
def _compute_part(
    item: gl.tensor, target: Target, work: Work, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> None:
    """For a warp that sums over a part of k, in one item."""
    way = warp // V.strips
    part = ptx.special("ctaid.x") % V.split * V.ways + way
    first_step, end_step = ring.step_range(work, V)
    located = ring.locate(item, work, V)
    corner = _corner(located, work, warp, lane, V)
    EARLY: gl.constexpr = V.tiles * V.fragments <= 2 * V.parts  # loaded at once, if few registers hold the factors
    ptx.await_previous_kernel()
    if EARLY:
        factors = results.load_factors(target, corner, part, V)
    totals, _ = _multiply((way, 0), (end_step - first_step - way + V.ways - 1) // V.ways, warp, lane, V)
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
            item, end, _ = ring.item_range(work, V)
            if item < end:
                _compute_part(item, target, work, warp, lane, V)
            else:
                ptx.await_previous_kernel()
        else:
            _compute_items(target, work, warp, lane, V)
        if V.cluster > 1:  # a block's shared memory must outlive the others' reads and arrivals
            ptx.sync_cluster()
    else:
        ptx.set_registers("dec", V.fetcher_registers)
        if warp == V.warps - 1:
            ring.fetch_weights(weights.to(gl.int64), work, V)
        elif warp >= V.warps - 1 - V.token_fetchers:
            ring.fetch_tokens(ptx.tensor_map(A_MAP), work, V.warps - 2 - warp, V)
