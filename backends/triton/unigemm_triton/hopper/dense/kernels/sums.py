"""The main loop. The tensor cores sum short runs from zero, which are then added to totals in float32.

Lane 4g + t holds, of each 8 columns of its warp's strip, columns 2t and 2t + 1 of row g and then of row g + 8.
While one warpgroup adds a run to its totals, another keeps the tensor cores busy.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.kernels import row_scales
from unigemm_triton.hopper.dense.kernels.arrays import as_float
from unigemm_triton.hopper.dense.kernels.fetching import scale_in
from unigemm_triton.hopper.dense.variants import BOX_ROW_BYTES, BOX_ROWS, LOW_PART_FACTOR, WIDTH
from unigemm_triton.hopper.kernels import compile_time, jit, ptx, ring

COUNT = gl.constexpr(WIDTH // 2)  # of a lane's sums
_FIRST_TURN_BARRIER = gl.constexpr(1)
_PART_BYTES = gl.constexpr(WIDTH * BOX_ROW_BYTES)
_BOX_BYTES = gl.constexpr(BOX_ROWS * BOX_ROW_BYTES)
_LOW_PART_SCALE = gl.constexpr(1 / LOW_PART_FACTOR)


@compile_time
def _run_text(a: str, b: str, parts: int, run: int, count: int, a_part_bytes: int, b_part_bytes: int) -> str:
    """Its operands are the sums, then the low words of the descriptors of the warpgroup's a and of b.

    Tensor cores truncate to the last place of their running sum, so the products of the smallest parts come first.
    """
    runs = [[(0, 0)]], [[(1, 0), (0, 1)], [(0, 0)]], [[(2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)]]
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 if parts == 1 else 16}.f32.{a}.{b}"
    # The assembler cannot see that `keep` is false. It would give fresh sums fresh registers, and there are too few.
    lines = [f"{{.reg .b32 low; .reg .b64 left, right; .reg .pred keep; setp.eq.b32 keep, ${count}, 0;"]
    lines.append("wgmma.fence.sync.aligned;")
    keep = "keep"
    for a_part, b_part in runs[parts - 1][run]:
        for along in range(0, 128, 32):
            for i, register, start in (0, "left", a_part * a_part_bytes), (1, "right", b_part * b_part_bytes):
                # The high word says: 1024 bytes from one 8 lines to the next, and the 128-byte swizzle.
                lines.append(f"add.s32 low, ${count + i}, {(start + along) // 16};")
                lines.append(f"mov.b64 {register}, {{low, 0x40000040}};")
            flags = f"{keep}, 1, 1{'' if parts == 1 else ', 0, 0'}"
            lines.append(f"{name} {ptx.operands(0, count)}, left, right, {flags};")
            keep = "1"
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;}"])


@jit
def _start_run(sums: gl.tuple, descriptors: gl.tuple, RUN: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return ptx.in_place(_run_text(V.a, V.b, V.parts, RUN, COUNT, V.b_at // V.parts, _PART_BYTES), sums, descriptors)


@jit
def _row_factors(slot: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """What a step's sums are multiplied by, in the lane's two rows."""
    upper, lower, of_b = 1.0, 1.0, 1.0
    if V.a_scaling == "sums":
        of_a = row_scales.of_lane(slot, warp, lane, V)
        upper, lower = as_float(of_a[0], "f32"), as_float(of_a[1], "f32")
    if V.b_scaling == "sums":
        of_b = as_float(ptx.load_shared(scale_in(slot, V.height, V), 1)[0], "f32")
    return upper * of_b, lower * of_b


@jit
def _promote(totals: gl.tuple, sums: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """In PTX, or the compiler would put it off until after the next run, and need registers for both runs' sums."""
    added: gl.tuple = ()
    for i in gl.static_range(COUNT):
        arguments = sums[i], factors[i // 2 % 2], totals[i]
        added += (gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", arguments, gl.float32, False, 1),)
    return added


@jit
def begin(warp: gl.tensor, V: gl.constexpr) -> None:
    """Gives the first warpgroup its first turn."""
    if V.ordered:
        if warp >= V.strips - 4:
            ptx.release_warps(_FIRST_TURN_BARRIER, 8)


@jit
def multiply(state: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """An item's totals, and the state for the next: a slot, its phase, and the registers of the sums."""
    RUNS: gl.constexpr = 2 if V.parts == 2 else 1
    slot, phase, sums = state
    totals = (0.0,) * COUNT
    if V.ordered:
        ptx.await_phase(ring.filled(slot, V), phase)
    for step in range(steps):
        stage = ((ptx.shared_base() & 0x3FFFF) >> 4) + 0x10000 + slot * (V.stage_bytes // 16)  # counts in 16 bytes
        descriptors = stage + (warp >> 2) * (_BOX_BYTES // 16), stage + V.b_at // 16
        next_slot, next_phase = ring.advance(slot, phase, 1, V)
        if V.ordered:
            ptx.sync_warps(_FIRST_TURN_BARRIER + (warp >> 2), 8)
        else:
            ptx.await_phase(ring.filled(slot, V), phase)
        for run in gl.static_range(RUNS):
            sums = _start_run(sums, descriptors, run, V)
            if V.ordered:
                ptx.release_warps(_FIRST_TURN_BARRIER + ((warp >> 2) + 1) % (V.strips // 4), 8)
            factors = _row_factors(slot, warp, lane, V) if run == RUNS - 1 else (_LOW_PART_SCALE,) * 2
            if V.ordered:
                # Looking at the next stage takes time, so it is done while the run lasts.
                more = step + 1 < steps
                ptx.await_phase(ring.filled(gl.where(more, next_slot, slot), V), gl.where(more, next_phase, phase))
            sums = ptx.in_place("wgmma.wait_group.sync.aligned 0;", sums, descriptors)
            if run == RUNS - 1:
                ring.release(slot, lane, factors if V.stage_scale_bytes else (), V)
            totals = _promote(totals, sums, factors)
        slot, phase = next_slot, next_phase
    return totals, (slot, phase, sums)
