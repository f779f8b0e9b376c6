"""The arrays that threads read and write one element at a time."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx


class Strided(NamedTuple):
    """A batch of matrices. Strides count bytes."""

    pointer: Any
    batch_bytes: Any
    row_bytes: Any
    col_bytes: Any


class Arrays(NamedTuple):
    """All but the values of a and b. Scales have k as their last axis. What is absent is None, as is an alpha of 1."""

    a_scale: Any
    b_scale: Any
    c: Any
    bias: Any
    d: Any
    alpha: Any
    beta: Any


@jit
def address(array: Strided, matrix: gl.tensor, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    return array.pointer.to(gl.int64) + matrix * array.batch_bytes + row * array.row_bytes + column * array.col_bytes


@jit
def _block_of(index: gl.tensor, EXTENT: gl.constexpr) -> gl.tensor:
    if EXTENT < 0:
        return 0
    else:
        return gl.cast(index, gl.uint32) // EXTENT


@jit
def scale_address(
    scales: Strided, matrix: gl.tensor, line: gl.tensor, lines: gl.tensor, k: gl.tensor, BLOCK: gl.constexpr
) -> gl.tensor:
    """That of a row of a, or of a column of b, at `k`. A line beyond the matrix gets the last one's."""
    return address(scales, matrix, _block_of(gl.minimum(line, lines - 1), BLOCK[0]), _block_of(k, BLOCK[1]))


@jit
def load_bits(at: gl.tensor, mask: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    """An element, which `as_float` converts later, so that nothing waits for the load now."""
    return ptx.load_global(at, mask, 4 if TYPE == "f32" else 2)


@jit
def as_float(bits: gl.tensor, TYPE: gl.constexpr) -> gl.tensor:
    if TYPE == "f16":
        return bits.to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
    else:
        return (bits << (16 if TYPE == "bf16" else 0)).to(gl.float32, bitcast=True)
