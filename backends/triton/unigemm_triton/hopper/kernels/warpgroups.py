"""Multiplying by warpgroups. Widened weights are the left operand, in registers; tokens stay in shared memory.

A warpgroup starts a batch of instructions and waits for it. While it then applies scales and widens its next
weights, another one keeps the tensor cores busy. They leave other instructions only about a quarter of the cycles, and
each one beyond that delays them by a cycle.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import compile_time, folding, jit, ptx, records, ring


@compile_time
def _sums_at_once(tokens: int) -> int:
    """A lane's sums in one instruction. Above 192 tokens there are registers for only half of them."""
    return tokens // (2 if tokens <= 192 else 4)


@compile_time
def _instruction_text(tokens: int, a: str, weights: str, offset: int, keep: bool, fence: bool) -> str:
    """Its operands are the sums, the stage's descriptor, and four registers of weights."""
    count = tokens // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k{32 if weights == 'e4m3' else 16}.f32.{weights}.{a}"
    flags = f"{1 if keep else 'never'}, 1, 1{'' if weights == 'e4m3' else ', 0'}"
    # A false that the assembler cannot see through. It would give fresh sums fresh registers, and there are too few.
    return f"""{{.reg .b32 blocks; .reg .b64 at; .reg .pred never; mov.u32 blocks, %nctaid.x;
        setp.eq.b32 never, blocks, 0x7FFFFFFF; add.s64 at, ${count}, {offset // 16};
        {"wgmma.fence.sync.aligned;" * fence}
        {name} {ptx.operands(0, count)}, {ptx.operands(count + 1, 4)}, at, {flags};}}"""


@jit
def _start_instruction(
    operands: gl.tuple,
    slot: gl.tensor,
    TOKEN: gl.constexpr,
    BYTE: gl.constexpr,
    KEEP: gl.constexpr,
    FENCE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Starts weights @ tokens, from that TOKEN and BYTE of a stage on: added to `sums` if KEEP, else in their place.

    The descriptor says: the address in units of 16 bytes, 1024 bytes for 8 tokens, and the 128-byte swizzle.
    """
    weights, sums = operands
    low = ((ptx.shared_base() & 0x3FFFF) >> 4) + 0x10000 + slot * (V.token_stage_bytes // 16)
    descriptor = low.to(gl.uint32).to(gl.int64) | 0x4000004000000000
    COUNT: gl.constexpr = len(sums)
    OFFSET: gl.constexpr = BYTE // 128 * V.box_bytes + TOKEN * 128 + BYTE % 128
    TEXT: gl.constexpr = _instruction_text(2 * COUNT, V.a, V.weights, OFFSET, KEEP, FENCE)
    CONSTRAINTS: gl.constexpr = f"{ptx.repeated('=f', COUNT)},l,r,r,r,r,{ptx.tied(COUNT)}"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, (descriptor,) + weights + sums, (gl.float32,) * COUNT, False, 1)


@jit
def _finish_batch(sums: gl.tuple, weights: gl.tuple) -> gl.tuple:
    """Waits for the batch. The sums pass through so that no use moves above, and the weights are held until then."""
    return ptx.in_place("wgmma.wait_group.sync.aligned 0;", sums, weights)


@jit
def _keep_order() -> None:
    """The assembler moves nothing across this, which otherwise only signals to a profiler."""
    ptx.execute("pmevent 0;", "", ())


@jit
def _load_batch(
    slot: gl.tensor, columns: gl.tuple, warp: gl.tensor, lane: gl.tensor, INDEX: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """The codes, zero points and scales of one of a stage's batches, which go tile by tile.

    The codes are loaded last. So once the batch has run, all has arrived, and the stage may be overwritten.
    """
    TILE: gl.constexpr = INDEX * V.batch // 128
    START: gl.constexpr = INDEX * V.batch % 128
    record = ring.record_in(slot, warp % V.strips * V.tiles + TILE, V)
    scales = records.load_scales(record, lane, START // V.record.group, V) if V.scaling != "totals" else ()
    zeros = records.load_zeros(record, lane, START // V.record.group, V)
    words = records.load_codes(record, lane, START, V.batch, V)
    if V.scaling == "folded":
        scales = folding.make_tables(scales, folding.factor(columns[TILE][0], lane), lane, V)
    return words, zeros, scales


@jit
def _load_next(
    slots: gl.tuple, columns: gl.tuple, warp: gl.tensor, lane: gl.tensor, INDEX: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """The batch after INDEX. After a stage's last, that lies in the next stage; if there is none, nothing uses it."""
    slot, next_slot, next_phase, more = slots
    if INDEX == V.batches - 1:
        if more:
            ptx.await_phase(ring.filled(next_slot, V), next_phase)
        slot = next_slot
    return _load_batch(slot, columns, warp, lane, (INDEX + 1) % V.batches, V)


@jit
def _load_columns(slot: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """For each tile, what holds for all of k: its scales, or the exponents of those that are folded."""
    columns: gl.tuple = ()
    for i in gl.static_range(V.tiles):
        tile = warp % V.strips * V.tiles + i
        if V.scaling == "totals":
            columns += (records.load_scales(ring.record_in(slot, tile, V), lane, 0, V),)
        elif V.scaling == "folded":
            columns += ((folding.load_exponents(ring.record_in(slot, V.block_tiles, V) + 16 * tile, lane),),)
    return columns


@jit
def _widen(stored: gl.tuple, FIRST: gl.constexpr, END: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """The weights of a batch's instructions from FIRST to END."""
    words, zeros, scales = stored
    weights: gl.tuple = ()
    for i in gl.static_range(FIRST, END):
        if V.scaling == "folded":
            weights += folding.fold(words[2 * i], words[2 * i + 1], scales)
        elif V.weights == "e4m3":
            weights += records.to_fp8(words[2 * i], zeros, V) + records.to_fp8(words[2 * i + 1], zeros, V)
        else:
            weights += records.to_halves(words[i], zeros, V)
    return records.scale_halves(weights, scales, V) if V.scaling == "weights" else weights


@jit
def _start_batch(
    sums: gl.tuple,
    stored: gl.tuple,
    weights: gl.tuple,
    slot: gl.tensor,
    TOKEN: gl.constexpr,
    START: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The running sums and all the weights. Those that are missing are widened while earlier instructions run."""
    READY: gl.constexpr = len(weights) // 4
    KEEP: gl.constexpr = not V.promoted or START % V.record.group > 0
    COUNT: gl.constexpr = _sums_at_once(2 * len(sums))
    for i in gl.static_range(V.instructions):
        if i >= READY:
            _keep_order()
            weights += _widen(stored, i, i + 1, V)
        running: gl.tuple = ()
        for first in gl.static_range(0, len(sums), COUNT):
            operands = weights[4 * i : 4 * i + 4], sums[first : first + COUNT]
            running += _start_instruction(
                operands,
                slot,
                TOKEN + 2 * first,
                START * V.a_bytes + 32 * i,
                KEEP or i > 0,
                first == 0 and (i == 0 or i >= READY),
                V,
            )
        sums = running
    ptx.execute("wgmma.commit_group.sync.aligned;", "", ())
    return sums, weights


@jit
def _run_batch(
    state: gl.tuple,
    columns: gl.tuple,
    slots: gl.tuple,
    warp: gl.tensor,
    lane: gl.tensor,
    INDEX: gl.constexpr,
    TOKENS: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """Runs one batch, and starts to widen the next.

    Triton tells a function's versions apart by its flattened arguments, so without TOKENS two widths could share one.
    """
    totals, sums, stored, weights = state
    TILE: gl.constexpr = INDEX * V.batch // 128
    START: gl.constexpr = INDEX * V.batch % 128
    ENDS_GROUP: gl.constexpr = (START + V.batch) % V.record.group == 0
    COUNT: gl.constexpr = len(sums) if V.promoted else TOKENS // 2
    factors = records.to_factors(stored[2], V) if V.scaling == "group" else ()
    total: gl.tuple = ()
    for first in gl.static_range(0, TOKENS // 2, COUNT):
        own = totals[TILE][first : first + COUNT]
        running, weights = _start_batch(sums if V.promoted else own, stored, weights, slots[0], 2 * first, START, V)
        if first + COUNT == TOKENS // 2 and V.loads_early:
            stored = _load_next(slots, columns, warp, lane, INDEX, V)
        finished = _finish_batch(running, weights)
        if first + COUNT == TOKENS // 2 and INDEX == V.batches - 1:
            ptx.arrive(ring.emptied(slots[0], V), lane, 1)
        if first + COUNT == TOKENS // 2 and not V.loads_early:
            stored = _load_next(slots, columns, warp, lane, INDEX, V)
        if V.promoted:
            sums = finished
            total += records.add_scaled(own, finished, factors) if ENDS_GROUP else own
        else:
            total += finished
    return totals[:TILE] + (total,) + totals[TILE + 1 :], sums, stored, _widen(stored, 0, V.lead, V)


@jit
def multiply(
    place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, TOKENS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """As `warps.multiply`."""
    slot, phase = place
    if V.ways == 1:  # tells the compiler that the loop runs
        steps = gl.maximum(steps, 1)
    zeros = (0.0,) * (TOKENS // 2)
    totals, sums = (zeros,) * V.tiles, (0.0,) * _sums_at_once(TOKENS)
    if steps > 0:
        ptx.await_phase(ring.filled(slot, V), phase)
    columns = _load_columns(slot, warp, lane, V)
    stored = _load_batch(slot, columns, warp, lane, 0, V)
    weights = _widen(stored, 0, V.lead, V)
    remaining = steps
    while remaining > 0:
        remaining -= 1
        next_slot, phase = ring.advance(slot, phase, V.ways, V)
        state = totals, sums, stored, weights
        for index in gl.static_range(V.batches):
            state = _run_batch(state, columns, (slot, next_slot, phase, remaining > 0), warp, lane, index, TOKENS, V)
        totals, sums, stored, weights = state
        slot = next_slot
    if len(columns):
        scaled: gl.tuple = ()
        for tile in gl.static_range(V.tiles):
            own = columns[tile]
            even, odd = folding.inverse_factors(own[0]) if V.scaling == "folded" else records.to_factors(own, V)
            factors = gl.where(steps > 0, even, 0.0), gl.where(steps > 0, odd, 0.0)  # else no stage was there to read
            scaled += (records.add_scaled(zeros, totals[tile], factors),)
        totals = scaled
    return totals, (slot, phase)
