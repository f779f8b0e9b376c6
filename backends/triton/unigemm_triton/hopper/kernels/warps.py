"""Multiplying by single warps, for up to 16 tokens. They need no agreement, so a block may have any width."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx, records, ring


@jit
def _multiply(weights: gl.tuple, tokens: gl.tuple, sums: gl.tuple, V: gl.constexpr) -> gl.tuple:
    TEXT: gl.constexpr = f"""mma.sync.aligned.m16n8k16.row.col.f32.{V.weights}.{V.weights}.f32
        {ptx.operands(0, 4)}, {ptx.operands(4, 4)}, {ptx.operands(8, 2)}, {ptx.operands(10, 4)};"""
    CONSTRAINTS: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, weights + tokens + sums, (gl.float32,) * 4, True, 1)


@jit
def _fp8_to_halves(word: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Bytes 0 and 2, then 1 and 3: the order in which `records.to_halves` gives the weights."""
    TEXT: gl.constexpr = f"""{{.reg .b16 l, h; mov.b32 {{l, h}}, $2;
        cvt.rn.f16x2.{V.a}x2 $0, l; cvt.rn.f16x2.{V.a}x2 $1, h;}}"""
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [ptx.permute(word, 0, 0x3120)], (gl.int32,) * 2, True, 1)


@jit
def _load_tokens(slot: gl.tensor, lane: gl.tensor, TOKENS: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """For each fragment of a stage, two registers for each 16 values of k."""
    rows = ring.tokens_in(slot, V) + (lane & 7) * 128
    fragments: gl.tuple = ()
    for fragment in gl.static_range(TOKENS // 8):
        operands: gl.tuple = ()
        for i in gl.static_range(2 * V.a_bytes):
            swizzled = ((lane >> 3) + i % 2 * 4) ^ (lane & 7)
            words = ptx.load_matrices(rows + swizzled * 16 + i // 2 * V.box_bytes + fragment * 1024)
            for j in gl.static_range(4):
                operands += _fp8_to_halves(words[j], V) if V.a_bytes == 1 else (words[j],)
        fragments += (operands,)
    return fragments


@jit
def _multiply_record(
    totals: gl.tuple, record: gl.tensor, tokens: gl.tuple, lane: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    GROUP_WORDS: gl.constexpr = V.record.group // 16
    words = records.load_codes(record, lane, 0, 128, V)
    for group in gl.static_range(V.record.groups):
        scales, zeros = records.load_scales(record, lane, group, V), records.load_zeros(record, lane, group, V)
        sums = (0.0,) * len(totals)
        for i in gl.static_range(group * GROUP_WORDS, (group + 1) * GROUP_WORDS):
            weights = records.to_halves(words[i], zeros, V)
            added: gl.tuple = ()
            for j in gl.static_range(len(tokens)):
                added += _multiply(weights, tokens[j][2 * i : 2 * i + 2], sums[4 * j : 4 * j + 4], V)
            sums = added
        totals = records.add_scaled(totals, sums, records.to_factors(scales, V))
    return totals


@jit
def multiply(
    place: gl.tuple, steps: gl.tensor, warp: gl.tensor, lane: gl.tensor, TOKENS: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """Each tile's sums with the first TOKENS of the warp's next `steps` stages; and the next slot and phase."""
    slot, phase = place
    totals = ((0.0,) * (TOKENS // 2),) * V.tiles
    for _ in range(steps):
        ptx.await_phase(ring.filled(slot, V), phase)
        tokens = _load_tokens(slot, lane, TOKENS, V)
        added: gl.tuple = ()
        witnesses: gl.tuple = ()
        for tile in gl.static_range(V.tiles):
            record = ring.record_in(slot, warp % V.strips * V.tiles + tile, V)
            added += (_multiply_record(totals[tile], record, tokens, lane, V),)
            for fragment in gl.static_range(TOKENS // 8):
                witnesses += (added[tile][4 * fragment],)
        totals = added
        ring.release(slot, lane, witnesses, V)
        slot, phase = ring.advance(slot, phase, V.ways, V)
    return totals, (slot, phase)
