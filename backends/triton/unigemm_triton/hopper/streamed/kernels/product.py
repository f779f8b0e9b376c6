"""The kernel. One or two warpgroups multiply, one warp fetches weights and one fetches tokens."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx
from unigemm_triton.hopper.streamed.kernels import items, results, sums
from unigemm_triton.hopper.streamed.kernels import ring as stages
from unigemm_triton.hopper.streamed.kernels.items import Work
from unigemm_triton.hopper.streamed.kernels.prefetch import Head, prefetch
from unigemm_triton.hopper.streamed.kernels.results import Target
from unigemm_triton.hopper.streamed.kernels.ring import Ring

# Triton follows each tensor map with its two sizes and two strides.
A_MAP, B_MAP = gl.constexpr("streamed_product_param_0"), gl.constexpr("streamed_product_param_5")


@jit
def _compute(target: Target, work: Work, ring: Ring, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    EARLY: gl.constexpr = V.tokens <= 64 * V.split  # factors are loaded before the sums, if few registers hold them
    index, cursor, place = items.first_index(V), (0, 0, 0), (0, 0)
    stages.await_set_up(V)
    while index < work.items:
        item, cursor = items.locate(index, cursor, work, V)
        index = items.next_index(index, item, work, V)
        corner = results.corner_of(item, warp, lane, V)
        ptx.await_previous_kernel()
        if EARLY:
            factors = results.load_factors(target, item, corner, work, V)
        totals, place = sums.multiply(item, place, warp, lane, ring, V)
        if not EARLY:
            factors = results.load_factors(target, item, corner, work, V)
        if V.split > 1:
            totals = results.add_parts(totals, item, warp, lane, V)
        finished = results.finish(totals, factors, target, item, work, V)
        if V.staged:
            results.write_staged(finished, target, item, warp, lane, V)
        else:
            results.write_direct(finished, target, item, corner, V)
    if V.split > 1:  # a block's shared memory must outlive the others' reads
        ptx.sync_cluster()


@jit
def streamed_product(
    a_map: gl.base_value, b_map: gl.base_value, target: Target, work: Work, ring: Ring, head: Head, V: gl.constexpr
) -> None:
    """`d = activation(alpha * scales * a @ b + bias)`. It starts before the previous kernel ends, and waits for it."""
    ptx.declare_shared()
    ptx.admit_next_kernel()
    warp, lane = ptx.warp_and_lane()
    if warp < V.multipliers:
        if not V.grouped:
            prefetch(head, work, V)
        if V.trades_registers:
            ptx.set_registers("inc", V.multiplier_registers)
        _compute(target, work, ring, warp, lane, V)
    else:
        if V.trades_registers:
            ptx.set_registers("dec", V.fetcher_registers)
        weights, tokens = ptx.tensor_map(B_MAP), ptx.tensor_map(A_MAP)
        stages.set_up(warp - V.multipliers, ring, V)
        if warp == V.multipliers:
            stages.fetch(weights, True, work, ring, V)
        elif warp == V.multipliers + 1:
            stages.fetch(tokens, False, work, ring, V)
