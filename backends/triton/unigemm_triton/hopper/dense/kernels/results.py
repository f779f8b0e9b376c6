"""From totals in registers to the result.

A lane's `corner` is its matrix, its first row and its block's first column.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.dense.kernels.arrays import Arrays, address, as_float, load_bits, scale_address
from unigemm_triton.hopper.dense.kernels.items import Work
from unigemm_triton.hopper.dense.variants import BOX_ROW_BYTES, STRIP_ROWS, WIDTH
from unigemm_triton.hopper.kernels import compile_time, jit, ptx
from unigemm_triton.hopper.kernels.results import store_text
from unigemm_triton.kernels.product import activate

_WIDTH, _ROW_BYTES = gl.constexpr(WIDTH), gl.constexpr(BOX_ROW_BYTES)
_BOX_COLUMNS, _BOX_BYTES = gl.constexpr(BOX_ROW_BYTES // 2), gl.constexpr(STRIP_ROWS * BOX_ROW_BYTES)


@jit
def load_factors(arrays: Arrays, work: Work, corner: gl.tuple, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The bits of the row scales, column scales and biases. Of the last two, a lane holds every 32nd for its warp."""
    matrix, row, first_column = corner
    row_scales: gl.tuple = ()
    column_scales: gl.tuple = ()
    biases: gl.tuple = ()
    if V.a_scaling == "totals":
        for down in gl.static_range(0, 16, 8):
            row_scales += (
                load_bits(scale_address(arrays.a_scale, matrix, row + down, work.m, 0, V.a_block), 1, "f32"),
            )
    for across in gl.static_range(0, _WIDTH, 32):
        column = first_column + across + lane
        if V.b_scaling == "totals":
            column_scales += (load_bits(scale_address(arrays.b_scale, matrix, column, work.n, 0, V.b_block), 1, "f32"),)
        if V.bias is not None:
            biases += (load_bits(address(arrays.bias, 0, 0, column), column < work.n, V.bias),)
    return row_scales, column_scales, biases


@jit
def _of_columns(held: gl.tuple, ACROSS: gl.constexpr, lane: gl.tensor, TYPE: gl.constexpr) -> gl.tuple:
    """The factors of the lane's two columns among the 8 from ACROSS on."""
    bits, holder = held[ACROSS // 32], ACROSS % 32 + 2 * (lane & 3)
    return as_float(ptx.from_lane(bits, holder), TYPE), as_float(ptx.from_lane(bits, holder + 1), TYPE)


@jit
def finish(
    totals: gl.tuple, factors: gl.tuple, arrays: Arrays, work: Work, corner: gl.tuple, lane: gl.tensor, V: gl.constexpr
) -> gl.tuple:
    """The results, in the order of their totals."""
    row_scales, column_scales, biases = factors
    matrix, row, first_column = corner
    column = first_column + 2 * (lane & 3)
    finished: gl.tuple = ()
    for across in gl.static_range(0, _WIDTH, 8):
        if V.b_scaling == "totals":
            scales = _of_columns(column_scales, across, lane, "f32")
        if V.bias is not None:
            added = _of_columns(biases, across, lane, V.bias)
        for i in gl.static_range(4):
            x = totals[across // 2 + i]
            if V.a_scaling == "totals":
                x *= as_float(row_scales[i // 2], "f32")
            if V.b_scaling == "totals":
                x *= scales[i % 2]
            if arrays.alpha is not None:
                x *= arrays.alpha
            if V.c is not None:
                inside = (row + i // 2 * 8 < work.m) & (across + i % 2 < work.n - column)
                at = address(arrays.c, matrix, row + i // 2 * 8, column + across + i % 2)
                x += arrays.beta * as_float(load_bits(at, inside, V.c), V.c)
            if V.bias is not None:
                x += added[i % 2]
            finished += (activate(x, V.activation),)
    return finished


@jit
def write_direct(
    results: gl.tuple, arrays: Arrays, work: Work, corner: gl.tuple, lane: gl.tensor, V: gl.constexpr
) -> None:
    matrix, row, first_column = corner
    column = first_column + 2 * (lane & 3)
    for half in gl.static_range(2):
        start = address(arrays.d, matrix, row + 8 * half, column)
        columns = gl.where(row + 8 * half < work.m, work.n - column, 0)
        for across in gl.static_range(0, _WIDTH, 8):
            at = start + across * (4 if V.d == "f32" else 2)
            pair = results[across // 2 + 2 * half : across // 2 + 2 * half + 2]
            flags = (across < columns).to(gl.int32), (across + 1 < columns).to(gl.int32)
            ptx.execute(store_text(V.d, V.paired), ",l,f,f,r,r", (at,) + pair + flags)


@compile_time
def _stage_text(dtype: str) -> str:
    """Rounds 16 by 16 results, of which $2 to $9 are the lane's. Lane 16j + i names row i of their j-th 8 columns."""
    rounded = " ".join(f"cvt.rn.{dtype}x2.f32 w{i}, ${2 * i + 3}, ${2 * i + 2};" for i in range(4))
    return f"{{.reg .b32 w<4>; {rounded} stmatrix.sync.aligned.m8n8.x4.shared.b16 [$1], {{w0, w1, w2, w3}};}}"


@jit
def write_staged(
    results: gl.tuple, d_map: gl.tensor, start: gl.tuple, warp: gl.tensor, lane: gl.tensor, V: gl.constexpr
) -> None:
    """Leaves 16-bit results to the copy engine. The strip has its `start` at a row and a column."""
    boxes = ptx.shared_base() + V.staging_at + warp * V.staged_strip_bytes
    ptx.await_boxes_sent()
    ptx.sync_lanes()
    for across in gl.static_range(0, _WIDTH, 16):
        swizzled = (across % _BOX_COLUMNS // 8 + (lane >> 4)) ^ (lane & 7)
        at = boxes + across // _BOX_COLUMNS * _BOX_BYTES + (lane & 15) * _ROW_BYTES + swizzled * 16
        ptx.execute(_stage_text(V.d), ",r," + ptx.repeated("f", 8), (at,) + results[across // 2 : across // 2 + 8])
    ptx.share_with_copy_engine()
    ptx.sync_lanes()
    for box in gl.static_range(_WIDTH // _BOX_COLUMNS):
        ptx.send_box(d_map, (start[1] + box * _BOX_COLUMNS, start[0]), boxes + box * _BOX_BYTES)
