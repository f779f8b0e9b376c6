"""From sums in registers to the result: adding up the parts of k, the epilogue, and the stores.

A fragment is a warp's 16 columns by 8 tokens. Lane 4g + t holds tokens 2t and 2t + 1 of column g, then of column g + 8.
Where k is divided, the blocks of a cluster take the fragments in turn.
"""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import compile_time, jit, ptx
from unigemm_triton.hopper.kernels.records import to_floats
from unigemm_triton.hopper.streamed.kernels import items
from unigemm_triton.hopper.streamed.kernels.items import Item, Work
from unigemm_triton.kernels.product import activate

_MULTIPLIERS_BARRIER = gl.constexpr(1)


class Vector(NamedTuple):
    """A number for each token or for each column. A stride is 0 where one number serves them all."""

    pointer: Any
    step_bytes: Any
    group_bytes: Any


class Target(NamedTuple):
    """Where the result goes, and what the epilogue reads."""

    d: Any
    row_bytes: Any
    token_scale: Any
    column_scale: Any
    bias: Any
    alpha: Any


@jit
def _load_pair(
    vector: Vector, group: gl.tensor, at: gl.tensor, count: gl.tensor, APART: gl.constexpr, TYPE: gl.constexpr
) -> gl.tuple:
    """The bits of two numbers, if they are among the `count` from `at` on. Nothing waits for the loads yet."""
    BYTES: gl.constexpr = 4 if TYPE == "f32" else 2
    step = vector.step_bytes.to(gl.int64)
    address = vector.pointer.to(gl.int64) + gl.cast(group, gl.int64) * vector.group_bytes + at * step
    return ptx.load_global(address, count > 0, BYTES), ptx.load_global(address + APART * step, count > APART, BYTES)


@jit
def _as_floats(bits: gl.tuple, ABSENT: gl.constexpr, TYPE: gl.constexpr) -> gl.tuple:
    if TYPE is None:
        return ABSENT, ABSENT
    else:
        return to_floats(bits if TYPE == "f32" else (bits[0] | (bits[1] << 16),), TYPE)


@jit
def corner_of(item: Item, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The lane's first token and first column, then how many tokens and columns of the item lie from there on."""
    down, across = 8 * items.rank(V) + 2 * (lane & 3), 16 * warp + (lane >> 2)
    return item.first_token + down, item.first_column + across, item.tokens - down, item.columns - across


@jit
def load_factors(target: Target, item: Item, corner: gl.tuple, work: Work, V: gl.constexpr) -> gl.tuple:
    """The bits of the lane's column scales, of its biases, and of the token scales of each of its fragments."""
    token, column, tokens, columns = corner
    group = gl.minimum(item.group, work.groups - 1) if V.grouped else 0
    scales = (
        () if V.column_scale is None else _load_pair(target.column_scale, group, column, columns, 8, V.column_scale)
    )
    biases = () if V.bias is None else _load_pair(target.bias, group, column, columns, 8, V.bias)
    token_scales: gl.tuple = ()
    for down in gl.static_range(0, V.tokens, 8 * V.split):
        if V.token_scale is None:
            token_scales += ((),)
        else:
            token_scales += (_load_pair(target.token_scale, 0, token + down, tokens - down, 1, V.token_scale),)
    return scales, biases, token_scales


@jit
def add_parts(totals: gl.tuple, item: Item, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """Each block parks its sums where the stages were, then adds up its own fragments in a fixed order."""
    FRAGMENTS: gl.constexpr = V.tokens // 8
    parking = ptx.shared_base() + warp * (512 * FRAGMENTS) + lane * 16
    ptx.sync_warps(_MULTIPLIERS_BARRIER, V.multipliers)
    for fragment in gl.static_range(FRAGMENTS):
        ptx.store_fragment(parking + 512 * fragment, totals[4 * fragment : 4 * fragment + 4])
    ptx.share_with_cluster()
    added: gl.tuple = ()
    for first in gl.static_range(0, FRAGMENTS, V.split):
        sums = (0.0,) * 4
        if (16 * warp < item.columns) & (first + items.rank(V) < FRAGMENTS):
            for part in gl.static_range(V.split):
                more = ptx.load_fragment(parking + 512 * (first + items.rank(V)), part, True)
                sums = sums[0] + more[0], sums[1] + more[1], sums[2] + more[2], sums[3] + more[3]
        added += sums
    return added


@compile_time
def _store_text(dtype: str) -> str:
    """Stores $2 at the address $1 if $4 is above 0, and $3 eight columns further if it is above 8."""
    start = "{.reg .pred p, q; .reg .b32 both; .reg .b16 l, h; setp.gt.s32 p, $4, 0; setp.gt.s32 q, $4, 8; "
    if dtype == "f32":
        return start + "@p st.global.f32 [$1], $2; @q st.global.f32 [$1 + 32], $3;}"
    start += f"cvt.rn.{dtype}x2.f32 both, $3, $2; mov.b32 {{l, h}}, both; "
    return start + "@p st.global.b16 [$1], l; @q st.global.b16 [$1 + 16], h;}"


@jit
def finish(sums: gl.tuple, factors: gl.tuple, target: Target, item: Item, work: Work, V: gl.constexpr) -> gl.tuple:
    """The results, in the order of their sums. Those of the rows past the last group are zeros."""
    scales, biases = _as_floats(factors[0], 1.0, V.column_scale), _as_floats(factors[1], 0.0, V.bias)
    scales = scales[0] * target.alpha, scales[1] * target.alpha
    finished: gl.tuple = ()
    for fragment in gl.static_range(len(sums) // 4):
        token_scales = _as_floats(factors[2][fragment], 1.0, V.token_scale)
        for i in gl.static_range(4):
            value = sums[4 * fragment + i] * token_scales[i % 2] * scales[i // 2] + biases[i // 2]
            value = activate(value, V.activation)
            finished += (gl.where(item.group < work.groups, value, 0.0) if V.grouped else value,)
    return finished


@jit
def write_direct(finished: gl.tuple, target: Target, item: Item, corner: gl.tuple, V: gl.constexpr) -> None:
    """Stores a lane's results one by one, which takes any width and any alignment."""
    token, column, tokens, columns = corner
    row_bytes = target.row_bytes
    start = target.d.to(gl.int64) + column.to(gl.int64) * (4 if V.d == "f32" else 2) + token * row_bytes
    for fragment in gl.static_range(len(finished) // 4):
        if 8 * V.split * fragment < item.tokens:
            for i in gl.static_range(2):
                down = 8 * V.split * fragment + i
                pair = finished[4 * fragment + i], finished[4 * fragment + 2 + i]
                room = gl.where(down < tokens, columns, 0)
                ptx.execute(_store_text(V.d), ",l,f,f,r", (start + down * row_bytes,) + pair + (room,))


@compile_time
def _staged_text(dtype: str) -> str:
    """Rounds two fragments, $4 to $11, and transposes them through $1. If $3, stores the lane's 16 bytes at $2."""
    rounded = " ".join(f"cvt.rn.{dtype}x2.f32 w{i}, ${2 * i + 5}, ${2 * i + 4};" for i in range(4))
    words = "{w0, w1, w2, w3}"
    return f"""{{.reg .b32 w<4>; .reg .pred p; setp.ne.b32 p, $3, 0; {rounded}
        stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$1], {words}; bar.warp.sync -1;
        ld.shared.v4.b32 {words}, [$1]; bar.warp.sync -1; @p st.global.v4.b32 [$2], {words};}}"""


@jit
def write_staged(
    finished: gl.tuple, target: Target, item: Item, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> None:
    """Stores 16-bit results in whole vectors. Lane 16j + 8h + i takes half h of the columns of fragment j's token i."""
    down, across = (lane & 7) + (lane >> 4) * 8, 16 * warp + (lane & 8)
    start = target.d.to(gl.int64) + (item.first_column + across).to(gl.int64) * 2
    start += (item.first_token + down) * target.row_bytes
    staging = ptx.shared_base() + V.staging_at + 512 * warp + 16 * lane
    tokens = gl.where(across < item.columns, item.tokens - down, 0)
    for first in gl.static_range(0, V.tokens, 16):
        if first < item.tokens:
            places = staging, start + first * target.row_bytes, (first < tokens).to(gl.int32)
            ptx.execute(_staged_text(V.d), ",r,l,r,f,f,f,f,f,f,f,f", places + finished[first // 2 : first // 2 + 8])
