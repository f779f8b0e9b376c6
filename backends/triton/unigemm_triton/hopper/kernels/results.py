"""From sums in registers to the result: adding up the parts of k, the epilogue, and the stores.

In a fragment, lane 4g + t holds columns 2g and 2g + 1 for tokens 2t and 2t + 1. A lane's `corner` is its first token
and its first column in its warp's strip, then how many tokens and columns of the block lie from there on.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import compile_time, jit, ptx
from unigemm_triton.hopper.kernels.records import to_floats
from unigemm_triton.kernels.product import activate

_MULTIPLIERS_BARRIER = gl.constexpr(1)
_FIRST_WARPGROUP_BARRIER = gl.constexpr(2)


class Target(NamedTuple):
    """Where the result goes, and what the epilogue reads."""

    d: Any
    row_bytes: Any
    token_scale: Any
    bias: Any
    alpha: Any


@jit
def _load_token_scales(target: Target, corner: gl.tuple, down: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The bits of the scales of the two tokens that lie `down` from the corner."""
    if V.output.token_scale == "row":
        address = target.token_scale.to(gl.int64) + corner[0].to(gl.int64) * 4 + down * 4
        bits = ptx.load_global(address, down < corner[2], 4), ptx.load_global(address + 4, down + 1 < corner[2], 4)
    elif V.output.token_scale == "tensor":
        bits = (ptx.load_global(target.token_scale.to(gl.int64), 1, 4),) * 2
    else:
        bits = (0x3F800000,) * 2
    return bits


@jit
def _load_biases(target: Target, corner: gl.tuple, across: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The bits of two columns' biases. They are converted later, so that nothing waits for the loads now."""
    BYTES: gl.constexpr = V.output.bias_bytes
    bits = 0, 0
    if BYTES:
        address = target.bias.to(gl.int64) + corner[1].to(gl.int64) * BYTES + across * BYTES
        first = ptx.load_global(address, across < corner[3], BYTES)
        bits = first, ptx.load_global(address + BYTES, across + 1 < corner[3], BYTES)
    return bits


@jit
def _finish(sums: gl.tuple, token_scales: gl.tuple, biases: gl.tuple, target: Target, V: gl.constexpr) -> gl.tuple:
    """A fragment's results: both columns of the first token, then of the second."""
    if V.output.bias_bytes == 2:
        added = to_floats((biases[0] | (biases[1] << 16),), V.output.bias)
    else:
        added = to_floats(biases, "f32")
    alpha = (
        target.alpha * 512.0 if V.weights == "e4m3" and V.scaling != "folded" else target.alpha
    )  # see `records.to_fp8`
    scales = to_floats(token_scales, "f32")
    finished: gl.tuple = ()
    for token in gl.static_range(2):
        even = gl.fma(sums[token], scales[token] * alpha, added[0])
        odd = gl.fma(sums[2 + token], scales[token] * alpha, added[1])
        finished += ((activate(even, V.output.activation), activate(odd, V.output.activation)),)
    return finished


@compile_time
def store_text(dtype: str, paired: bool) -> str:
    """Stores $2 and $3 at the address $1, each if its flag in $4 and $5 is set."""
    start = "{.reg .pred p, q; .reg .b32 both; .reg .b16 l, h; setp.ne.b32 p, $4, 0; setp.ne.b32 q, $5, 0; "
    if dtype == "f32" and paired:
        return start + "@p st.global.v2.f32 [$1], {$2, $3};}"
    if dtype == "f32":
        return start + "@p st.global.f32 [$1], $2; @q st.global.f32 [$1 + 4], $3;}"
    start += f"cvt.rn.{dtype}x2.f32 both, $3, $2; "
    if paired:
        return start + "@p st.global.b32 [$1], both;}"
    return start + "mov.b32 {l, h}, both; @p st.global.b16 [$1], l; @q st.global.b16 [$1 + 2], h;}"


@jit
def _store(finished: gl.tuple, target: Target, corner: gl.tuple, at: gl.tuple, V: gl.constexpr) -> None:
    """Stores the fragment that lies `at` so many tokens and columns from the corner."""
    token, column, tokens, columns = corner
    down, across = at
    ITEM: gl.constexpr = V.output.itemsize
    row_bytes = target.row_bytes.to(gl.int64)
    start = target.d.to(gl.int64) + column.to(gl.int64) * ITEM + token.to(gl.int64) * row_bytes
    for i in gl.static_range(2):
        inside = down + i < tokens
        flags = (inside & (across < columns)).to(gl.int32), (inside & (across + 1 < columns)).to(gl.int32)
        address = start + row_bytes * (down + i) + across * ITEM
        ptx.execute(store_text(V.output.dtype, V.output.paired), ",l,f,f,r,r", (address,) + finished[i] + flags)


@jit
def write_direct(totals: gl.tuple, target: Target, corner: gl.tuple, V: gl.constexpr) -> None:
    """Writes a warp's strip straight from its registers."""
    token_scales: gl.tuple = ()
    biases: gl.tuple = ()
    for j in gl.static_range(len(totals[0]) // 4):
        token_scales += (_load_token_scales(target, corner, 8 * j, V),)
    for tile in gl.static_range(V.tiles):
        biases += (_load_biases(target, corner, 16 * tile, V),)
    for j in gl.static_range(len(token_scales)):
        for tile in gl.static_range(V.tiles):
            finished = _finish(totals[tile][4 * j : 4 * j + 4], token_scales[j], biases[tile], target, V)
            _store(finished, target, corner, (8 * j, 16 * tile), V)


@jit
def write_zeros(target: Target, corner: gl.tuple, height: gl.tensor, V: gl.constexpr) -> None:
    """Clears a warp's strip."""
    zero = gl.to_tensor(0.0)
    for down in range(0, height, 8):
        for tile in gl.static_range(V.tiles):
            _store(((zero, zero), (zero, zero)), target, corner, (down, 16 * tile), V)


@jit
def _staged_scales(warp: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return ptx.shared_base() + V.staged_scales_at + (warp >> 2) * (4 * V.tokens)


@jit
def stage_token_scales(
    target: Target, first_token: gl.tensor, height: gl.tensor, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> None:
    """Starts to copy an item's token scales to the warpgroup's shared memory. No registers are free to hold them."""
    if V.output.token_scale == "row":
        for first in gl.static_range(0, V.tokens, 128):
            token = first + (warp & 3) * 32 + lane
            source = target.token_scale.to(gl.int64) + (first_token + token).to(gl.int64) * 4
            ptx.fetch_word(_staged_scales(warp, V) + 4 * token, source, token < height)


@jit
def write_staged(
    totals: gl.tuple,
    target: Target,
    d_map: gl.tensor,
    corner: gl.tuple,
    warp: gl.tensor,
    lane: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Leaves a warpgroup's 64 columns of 16-bit results to the copy engine.

    All blocks finish an item at about the same time, so they would wait long for their own stores.
    """
    STORE: gl.constexpr = f"{{.reg .b32 both; cvt.rn.{V.output.dtype}x2.f32 both, $3, $2; st.shared.b32 [$1], both;}}"
    box = ptx.shared_base() + V.staging_at + (warp >> 2) * V.box_bytes
    biases = _load_biases(target, corner, 0, V)
    if V.output.token_scale != "row":
        token_scales = _load_token_scales(target, corner, 0, V)
    ptx.await_boxes_sent()
    ptx.await_words()
    ptx.sync_warps(_FIRST_WARPGROUP_BARRIER + (warp >> 2), 4)
    loaded: gl.tuple = ()
    FRAGMENTS: gl.constexpr = len(totals[0]) // 4
    for j in gl.static_range(FRAGMENTS):
        if V.output.token_scale == "row":  # well ahead, since no load may pass a store
            for later in gl.static_range(len(loaded), min(j + 12, FRAGMENTS)):
                loaded += (ptx.load_shared(_staged_scales(warp, V) + 8 * (lane & 3) + 32 * later, 2),)
            token_scales = loaded[j]
        finished = _finish(totals[0][4 * j : 4 * j + 4], token_scales, biases, target, V)
        for i in gl.static_range(2):
            row = 2 * (lane & 3) + i
            swizzled = (2 * (warp & 3) + (lane >> 4)) ^ row
            ptx.execute(STORE, ",r,f,f", (box + row * 128 + swizzled * 16 + (lane & 12) + 1024 * j,) + finished[i])
    ptx.share_with_copy_engine()
    ptx.sync_warps(_FIRST_WARPGROUP_BARRIER + (warp >> 2), 4)
    if warp & 3 == 0:
        first_lane_corner = corner[1] - 2 * (lane >> 2), corner[0] - 2 * (lane & 3)
        ptx.send_box(d_map, first_lane_corner, box)


@jit
def _fragment_place(index: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """How far down and across its strip a fragment lies."""
    index = index.to(gl.uint32)
    return (index // V.tiles * 8).to(gl.int32), (index % V.tiles * 16).to(gl.int32)


@jit
def load_factors(target: Target, corner: gl.tuple, part: gl.tensor, COUNT: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """Token scales and biases for those of COUNT fragments that `part` will finish: every V.parts-th one."""
    factors: gl.tuple = ()
    for first in gl.static_range(0, COUNT, V.parts):
        down, across = _fragment_place(first + part, V)
        factors += ((_load_token_scales(target, corner, down, V), _load_biases(target, corner, across, V)),)
    return factors


@jit
def _add_parts(address: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """One fragment's parked sums, added in a fixed order."""
    sums = ptx.load_fragment(address, 0, V.split > 1)
    for part in gl.static_range(1, V.parts):
        more = ptx.load_fragment(address + part % V.ways * V.parked_bytes, part // V.ways, V.split > 1)
        sums = sums[0] + more[0], sums[1] + more[1], sums[2] + more[2], sums[3] + more[3]
    return sums


@jit
def write_reduced(
    totals: gl.tuple,
    factors: gl.tuple,
    target: Target,
    corner: gl.tuple,
    part: gl.tensor,
    strip: gl.tensor,
    lane: gl.tensor,
    V: gl.constexpr,
) -> None:
    """Each warp of a strip parks its sums where the stages were, then adds up and writes its share of the strip."""
    COUNT: gl.constexpr = V.tiles * len(totals[0]) // 4
    parking = ptx.shared_base() + strip * (V.ways * V.parked_bytes) + lane * 16
    ptx.sync_warps(_MULTIPLIERS_BARRIER, V.multipliers)
    for index in gl.static_range(COUNT):
        sums = totals[index % V.tiles][index // V.tiles * 4 : index // V.tiles * 4 + 4]
        ptx.store_fragment(parking + part % V.ways * V.parked_bytes + index * 512, sums)
    if V.split > 1:
        ptx.share_with_cluster()
    else:
        ptx.sync_warps(_MULTIPLIERS_BARRIER, V.multipliers)
    added: gl.tuple = ()
    for first in gl.static_range(0, COUNT, V.parts):
        sums = (0.0,) * 4
        if first + V.parts <= COUNT or first + part < COUNT:
            sums = _add_parts(parking + (first + part) * 512, V)
        added += (sums,)
    for i in gl.static_range(len(added)):
        if (i + 1) * V.parts <= COUNT or i * V.parts + part < COUNT:
            finished = _finish(added[i], factors[i][0], factors[i][1], target, V)
            _store(finished, target, corner, _fragment_place(i * V.parts + part, V), V)
