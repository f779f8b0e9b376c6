"""Multiplying by warpgroups. Widened weights are the left operand, in registers; tokens stay in shared memory.

A warpgroup starts a batch of instructions and waits for it. While it then applies scales and widens its next
weights, another one keeps the tensor cores busy.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import compile_time, jit, ptx, records, ring

_FIRST_TURN_BARRIER = gl.constexpr(5)


@compile_time
def _batch_text(tokens: int, a: str, weights: str, instructions: int, keep: bool, box_bytes: int) -> str:
    """Its operands are the sums, the tokens' descriptor, and four registers of weights for each instruction."""
    count = tokens // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k{32 if weights == 'e4m3' else 16}.f32.{weights}.{a}"
    # A false that the assembler cannot see through. It would give fresh sums fresh registers, and there are too few.
    lines = [f"{{.reg .b32 low, high; .reg .b64 at; .reg .pred never; mov.b64 {{low, high}}, ${count};"]
    lines += ["setp.eq.b32 never, low, 0;", "wgmma.fence.sync.aligned;"]
    for i in range(instructions):
        flags = f"{1 if i or keep else 'never'}, 1, 1{'' if weights == 'e4m3' else ', 0'}"
        lines.append(f"add.s64 at, ${count}, {(i // 4 * box_bytes + i % 4 * 32) // 16};")
        lines.append(f"{name} {ptx.operands(0, count)}, {ptx.operands(count + 1 + 4 * i, 4)}, at, {flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;}"])


@jit
def _start_batch(
    weights: gl.tuple, descriptor: gl.tensor, sums: gl.tuple, KEEP: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Starts weights @ tokens, added to `sums` if KEEP and in their place otherwise."""
    COUNT: gl.constexpr = len(sums)
    TEXT: gl.constexpr = _batch_text(2 * COUNT, V.a, V.weights, len(weights) // 4, KEEP, V.box_bytes)
    CONSTRAINTS: gl.constexpr = f"{ptx.repeated('=f', COUNT)},l,{ptx.repeated('r', len(weights))},{ptx.tied(COUNT)}"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, (descriptor,) + weights + sums, (gl.float32,) * COUNT, False, 1)


@jit
def _finish_batch(sums: gl.tuple, weights: gl.tuple) -> gl.tuple:
    """Waits for the batch. The sums pass through so that no use moves above, and the weights are held until then."""
    COUNT: gl.constexpr = len(sums)
    TEXT: gl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    CONSTRAINTS: gl.constexpr = f"{ptx.repeated('=f', COUNT)},{ptx.tied(COUNT)},{ptx.repeated('r', len(weights))}"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, sums + weights, (gl.float32,) * COUNT, False, 1)


@jit
def _descriptor(slot: gl.tensor, START: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """Says: the address in units of 16 bytes, 1024 bytes from one 8 tokens to the next, and the 128-byte swizzle."""
    OFFSET: gl.constexpr = START * V.a_bytes // 128 * V.box_bytes + START * V.a_bytes % 128
    low = ((ptx.shared_base() & 0x3FFFF) >> 4) + 0x10000 + slot * (V.token_stage_bytes // 16) + OFFSET // 16
    return low.to(gl.uint32).to(gl.int64) | 0x4000004000000000


@jit
def _load_batch(slot: gl.tensor, warp: gl.tensor, lane: gl.tensor, INDEX: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """What is stored for one of a stage's batches, which go tile by tile."""
    START: gl.constexpr = INDEX * V.batch % 128
    record = ring.record_in(slot, warp % V.strips * V.tiles + INDEX * V.batch // 128, V)
    scales = records.load_scales(record, lane, START // V.record.group, V) if V.scaling == "weights" else ()
    zeros = records.load_zeros(record, lane, START // V.record.group, V)
    return records.load_codes(record, lane, START, V.batch, V), zeros, scales


@jit
def _widen(stored: gl.tuple, V: gl.constexpr) -> gl.tuple:
    words, zeros, scales = stored
    weights: gl.tuple = ()
    for i in gl.static_range(len(words)):
        weights += records.to_fp8(words[i], zeros, V) if V.weights == "e4m3" else records.to_halves(words[i], zeros, V)
    return records.scale_halves(weights, scales, V) if V.scaling == "weights" else weights


@jit
def begin(warp: gl.tensor, V: gl.constexpr) -> None:
    """Gives the first warpgroup its first turn."""
    if V.ordered:
        if warp >= V.multipliers - 4:
            ptx.release_warps(_FIRST_TURN_BARRIER, 8)


@jit
def _run_batch(
    state: gl.tuple,
    slot: gl.tensor,
    ahead: gl.tuple,
    warp: gl.tensor,
    lane: gl.tensor,
    INDEX: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Runs one batch, and widens the weights of the next. After a stage's last, those lie in the stage `ahead`."""
    totals, sums, weights = state
    next_slot, next_phase, more = ahead
    TILE: gl.constexpr = INDEX * V.batch // 128
    START: gl.constexpr = INDEX * V.batch % 128
    ENDS_GROUP: gl.constexpr = V.promoted and (START + V.batch) % V.record.group == 0
    ENDS_STAGE: gl.constexpr = (INDEX + 1) * V.batch == 128 * V.tiles

    if V.ordered:
        ptx.sync_warps(_FIRST_TURN_BARRIER + (warp >> 2), 8)
    KEEP: gl.constexpr = not V.promoted or START % V.record.group > 0
    running = _start_batch(weights, _descriptor(slot, START, V), sums if V.promoted else totals[TILE], KEEP, V)
    if V.ordered:
        ptx.release_warps(_FIRST_TURN_BARRIER + ((warp >> 2) + 1) % (V.multipliers // 4), 8)

    scales: gl.tuple = ()
    if ENDS_GROUP and V.scaling == "group":
        record = ring.record_in(slot, warp % V.strips * V.tiles + TILE, V)
        scales = records.load_scales(record, lane, START // V.record.group, V)
    if ENDS_STAGE:
        if more:
            ptx.await_phase(ring.filled(next_slot, V), next_phase)
        stored = _load_batch(next_slot, warp, lane, 0, V)
    else:
        stored = _load_batch(slot, warp, lane, INDEX + 1, V)
    finished = _finish_batch(running, weights)
    if ENDS_STAGE:
        ring.release(slot, lane, scales[:1], V)  # the batch itself needed the other loads
    total = totals[TILE] if V.promoted else finished
    if ENDS_GROUP:
        total = records.add_scaled(total, finished, scales, V)
    return totals[:TILE] + (total,) + totals[TILE + 1 :], finished if V.promoted else sums, _widen(stored, V)


@jit
def multiply(
    place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, TOKENS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """As `warps.multiply`, for the first TOKENS of each stage."""
    slot, phase = place
    zeros = (0.0,) * (TOKENS // 2)
    totals, sums = (zeros,) * V.tiles, zeros
    column_scales: gl.tuple = ((0,) * (V.record.scale_bytes // 2),) * V.tiles
    if steps > 0:
        ptx.await_phase(ring.filled(slot, V), phase)
        if V.scaling == "totals":
            column_scales = ()
            for tile in gl.static_range(V.tiles):
                record = ring.record_in(slot, warp % V.strips * V.tiles + tile, V)
                column_scales += (records.load_scales(record, lane, 0, V),)
    weights = _widen(_load_batch(slot, warp, lane, 0, V), V)
    remaining = steps
    while remaining > 0:
        remaining -= 1
        next_slot, phase = ring.advance(slot, phase, V.ways, V)
        state = totals, sums, weights
        for index in gl.static_range(128 * V.tiles // V.batch):
            state = _run_batch(state, slot, (next_slot, phase, remaining > 0), warp, lane, index, V)
        totals, sums, weights = state
        slot = next_slot
    if V.scaling == "totals":
        scaled: gl.tuple = ()
        for tile in gl.static_range(V.tiles):
            scaled += (records.add_scaled(zeros, totals[tile], column_scales[tile], V),)
        totals = scaled
    return totals, (slot, phase)
