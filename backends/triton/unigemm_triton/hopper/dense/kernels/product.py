"""The dense kernel. Its blocks stay to the end. Eight or twelve warps multiply, and up to four fetch."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.kernels import fetching, items, results, row_scales, sums
from unigemm_triton.hopper.dense.kernels.arrays import Arrays
from unigemm_triton.hopper.dense.kernels.items import Work
from unigemm_triton.hopper.kernels import jit, ptx, ring

# Triton follows each tensor map with its two sizes and two strides.
A_MAP, A_END_MAP, B_MAP, B_END_MAP, D_MAP = (gl.constexpr(f"dense_product_param_{5 * place}") for place in range(5))


@jit
def _await_count(work: Work, unfit: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Waits for the previous kernel, and gives the number of items: none, if it could not split its elements."""
    ptx.await_previous_kernel()
    if V.parts > 1:
        return gl.where(ptx.from_lane(ptx.load_global(unfit.to(gl.int64), 1, 4), 0) == 0, work.items, 0)
    else:
        return work.items


@jit
def _compute(arrays: Arrays, work: Work, count: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> None:
    d_map = ptx.tensor_map(D_MAP)
    lane = ptx.from_lane(lane, lane)  # or the assembler would read it anew in the main loop, which is slow
    first_item, stride = items.own_items(V)
    state = 0, 0, (0.0,) * sums.COUNT
    sums.begin(warp, V)
    for item in range(first_item, count, stride):
        matrix, row, column = items.locate(item, work, V)
        corner = matrix, row + 16 * warp + (lane >> 2), column
        factors = results.load_factors(arrays, work, corner, lane, V)
        totals, state = sums.multiply(state, work.steps, warp, lane, V)
        finished = results.finish(totals, factors, arrays, work, corner, lane, V)
        if V.staged:
            results.write_staged(finished, d_map, (row + 16 * warp, column), warp, lane, V)
        else:
            results.write_direct(finished, arrays, work, corner, lane, V)
    if V.staged:
        ptx.await_boxes_sent()


@jit
def dense_product(
    maps: gl.tuple,
    arrays: Arrays,
    work: Work,
    unfit: gl.tensor,
    V: gl.constexpr,
) -> None:
    """`d = activation(alpha * a @ b + beta * c + bias)`, where both operands are contiguous along k."""
    ptx.declare_shared()
    ptx.admit_next_kernel()
    warp, lane = ptx.warp_and_lane()
    ring.set_up(warp, 4 if V.a_scales_gathered else 2, V)
    if warp < V.strips:
        ptx.set_registers("inc", V.multiplier_registers)
        _compute(arrays, work, _await_count(work, unfit, V), warp, lane, V)
        if V.sharers > 1:  # a block's shared memory must outlive the other's copies and arrivals
            ptx.sync_cluster()
    else:
        ptx.set_registers("dec", V.fetcher_registers)
        if warp == V.warps - 1:
            own_maps = ptx.tensor_map(A_MAP), ptx.tensor_map(A_END_MAP)
            fetching.fetch(own_maps, arrays.a_scale, work, _await_count(work, unfit, V), lane, True, V)
        elif warp == V.warps - 2:
            own_maps = ptx.tensor_map(B_MAP), ptx.tensor_map(B_END_MAP)
            fetching.fetch(own_maps, arrays.b_scale, work, _await_count(work, unfit, V), lane, False, V)
        elif V.a_scales_gathered:
            if warp >= V.warps - 4:
                row_scales.fetch(arrays.a_scale, work, _await_count(work, unfit, V), warp & 1, lane, V)
