"""Multiplying. Weights are the tensor cores' left operand and tokens their right one, both in shared memory."""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import compile_time, jit, ptx
from unigemm_triton.hopper.streamed.kernels import ring as stages
from unigemm_triton.hopper.streamed.kernels.items import Item
from unigemm_triton.hopper.streamed.kernels.ring import Ring


@compile_time
def _box_text(tokens: int, a: str, b: str, itemsize: int, row_major: bool) -> str:
    """Its operands are the sums, then the descriptors of the weights and the tokens. fp8 sums start from zero."""
    count = tokens // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k{32 // itemsize}.f32.{b}.{a}"
    lines = ["{.reg .b64 weights, tokens;"]
    for i in range(4):
        flags = f"1, 1, 1, {int(row_major)}, 0" if itemsize == 2 else f"{int(i > 0)}, 1, 1"
        lines.append(f"add.s64 weights, ${count}, {i * (128 if row_major else 2)};")
        lines.append(f"add.s64 tokens, ${count + 1}, {i * 2};")
        lines.append(f"{name} {ptx.operands(0, count)}, weights, tokens, {flags};")
    return "\n".join([*lines, "}"])


@jit
def _descriptor(address: gl.tensor) -> gl.tensor:
    """Says: the address in units of 16 bytes, 1024 bytes from one 8 rows to the next, and the 128-byte swizzle."""
    return (((address & 0x3FFFF) >> 4) + 0x400000).to(gl.uint32).to(gl.int64) | 0x4000004000000000


@jit
def _start_box(sums: gl.tuple, weights: gl.tensor, tokens: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Starts a box's products: added to `sums` if they are 16-bit, and otherwise as many new sums."""
    COUNT: gl.constexpr = len(sums)
    TEXT: gl.constexpr = _box_text(2 * COUNT, V.a, V.b, V.itemsize, V.row_major)
    CONSTRAINTS: gl.constexpr = ptx.repeated("=f", COUNT) + ",l,l" + ("," + ptx.tied(COUNT) if V.itemsize == 2 else "")
    arguments = (_descriptor(weights), _descriptor(tokens)) + (sums if V.itemsize == 2 else ())
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, arguments, (gl.float32,) * COUNT, False, 1)


@jit
def _finish(sums: gl.tuple) -> gl.tuple:
    return ptx.in_place("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;", sums, ())


@jit
def _add_16_bit_stage(totals: gl.tuple, slot: gl.tensor, warp: gl.tensor, ring: Ring, V: gl.constexpr) -> gl.tuple:
    totals = ptx.in_place("wgmma.fence.sync.aligned;", totals, ())
    for box in gl.static_range(V.boxes):
        weights, running = stages.weights_in(slot, box, warp >> 2, ring, V), ()
        for first in gl.static_range(0, len(totals), V.instruction_tokens // 2):
            tokens = stages.tokens_in(slot, box, 2 * first, ring, V)
            running += _start_box(totals[first : first + V.instruction_tokens // 2], weights, tokens, V)
        totals = running
    return _finish(totals)


@jit
def _add_fp8_boxes(totals: gl.tuple, places: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The tensor cores keep only 14 bits, so each box's 128 terms are summed apart and then added in float32."""
    ptx.execute("wgmma.fence.sync.aligned;", "", ())
    running: gl.tuple = ()
    for box in gl.static_range(len(places)):
        running += _start_box(totals, places[box][0], places[box][1], V)
    sums = _finish(running)
    for i in gl.static_range(len(sums)):
        # Marked impure so that it is not put off, which would keep two sets of sums in registers.
        terms = totals[0], sums[i]
        totals = totals[1:] + (gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", terms, gl.float32, False, 1),)
    return totals


@jit
def _add_fp8_stage(totals: gl.tuple, slot: gl.tensor, warp: gl.tensor, ring: Ring, V: gl.constexpr) -> gl.tuple:
    for first_box in gl.static_range(0, V.boxes, V.boxes_at_once):
        added: gl.tuple = ()
        for first in gl.static_range(0, len(totals), V.instruction_tokens // 2):
            places: gl.tuple = ()
            for box in gl.static_range(first_box, first_box + V.boxes_at_once):
                weights = stages.weights_in(slot, box, warp >> 2, ring, V)
                places += ((weights, stages.tokens_in(slot, box, 2 * first, ring, V)),)
            added += _add_fp8_boxes(totals[first : first + V.instruction_tokens // 2], places, V)
        totals = added
    return totals


@jit
def multiply(item: Item, place: gl.tuple, warp: gl.tensor, lane: gl.tensor, ring: Ring, V: gl.constexpr) -> gl.tuple:
    """A lane's sums for an item whose first stage is at `place`, a slot and its phase; and the next item's place."""
    slot, phase = place
    totals = (0.0,) * (V.tokens // 2)
    for rung in gl.static_range(0, V.tokens, V.rung):
        if V.rung == V.tokens or (item.tokens > rung) & (item.tokens <= rung + V.rung):
            used = (0.0,) * ((rung + V.rung) // 2)
            for _ in range(item.first_step, item.end_step):
                ptx.await_phase(stages.filled(slot, V), phase)
                if V.itemsize == 2:
                    used = _add_16_bit_stage(used, slot, warp, ring, V)
                else:
                    used = _add_fp8_stage(used, slot, warp, ring, V)
                ptx.arrive(stages.emptied(slot, V), lane, 1)
                slot, phase = stages.advance(slot, phase, ring)
            totals = used + (0.0,) * (V.tokens // 2 - len(used))
    return totals, (slot, phase)
