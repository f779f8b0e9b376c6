"""Finds the group of a block of tokens from the offsets. A whole warp does it, looking at 32 groups at a time.

Each group's rows make blocks of at most HEIGHT, which are numbered through all the groups. An offset counts as at least
0 and each one before it, and as at most m. The rows past the last offset are one more group, numbered `groups`.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx


@jit
def _shuffle(value: gl.tensor, MODE: gl.constexpr, lanes: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = f"shfl.sync.{MODE}.b32 $0, $1, $2, {0 if MODE == 'up' else 31}, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [value, lanes], gl.int32, False, 1)


@jit
def _count_lanes(condition: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; popc.b32 $0, $0;}"
    return gl.inline_asm_elementwise(TEXT, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1)


@jit
def find_group(
    block: gl.tensor, cursor: gl.tuple, offsets: gl.tensor, groups: gl.tensor, m: gl.tensor, HEIGHT: gl.constexpr
) -> gl.tuple:
    """The block's group, with that group's first row, rows and first block; and the cursor for a later block.

    The first cursor is (0, 0, 0). Beyond the last block, the rows are 0. `offsets` points to contiguous int32s, which
    the previous kernel may have written.
    """
    lane = ptx.special("laneid")
    group, first_row, rows, first_block = 0, 0, 0, 0
    searching = True
    while searching:
        first_group, rows_before, blocks_before = cursor
        listed = first_group + lane < groups
        end = ptx.load_global(offsets.to(gl.int64) + (first_group + lane).to(gl.int64) * 4, listed, 4)
        end = gl.where(listed, gl.minimum(gl.maximum(end, rows_before), m), m)
        for level in gl.static_range(5):
            end = gl.maximum(end, _shuffle(end, "up", 1 << level))
        start = gl.where(lane > 0, _shuffle(end, "up", 1), rows_before)
        blocks = (end - start + (HEIGHT - 1)) // HEIGHT
        reached = blocks
        for level in gl.static_range(5):
            reached += gl.where(lane >= 1 << level, _shuffle(reached, "up", 1 << level), 0)
        reached += blocks_before
        passed = _count_lanes(reached <= block)
        group, first_row = first_group + passed, _shuffle(start, "idx", passed)
        rows = gl.where(passed < 32, _shuffle(end - start, "idx", passed), 0)
        first_block = _shuffle(reached - blocks, "idx", passed)
        searching = (passed == 32) & (group <= groups)
        if searching:
            cursor = group, _shuffle(end, "idx", 31), _shuffle(reached, "idx", 31)
    return (group, first_row, rows, first_block), cursor
