"""Codes times their group's scale, rounded to e4m3 by looking them up. Sums then need no scaling until the end.

Each column's scales are first multiplied by the power of two that brings the largest to between 16 and 32.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx, records

_BY_NIBBLE = gl.constexpr("lop3.b32 $0, $1, $2, 0x0F0F0F0F, 0xe4;")  # the low ones of $1, and the high ones of $2
_FROM_QUAD = gl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;")  # $1 of lane 4g + $2
_WITH_SIGNS = gl.constexpr("lop3.b32 $0, $1, $2, 0x80808080, 0x78;")  # $1 with the top bits of the bytes of $2


@jit
def load_exponents(address: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """A byte for each of the lane's columns: the float32 exponent of its largest scale."""
    return (ptx.load_in_order(address + (lane >> 3) * 4, 0, 1)[0] >> (lane & 4) * 4) & 0xFFFF


@jit
def factor(exponents: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """The power of two of the column for which this lane rounds in `make_tables`."""
    return ((258 - ((exponents >> (lane & 2) * 4) & 0xFF)) << 23).to(gl.float32, bitcast=True)


@jit
def inverse_factors(exponents: gl.tensor) -> gl.tuple:
    """What both columns' sums are multiplied by in the end."""
    return records.to_floats((((exponents & 0xFF) - 4) << 23, ((exponents >> 8) - 4) << 23), "f32")


@jit
def make_tables(scales: gl.tuple, own_factor: gl.tensor, lane: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """8, 7 ... 1 times the size of each column's scale, in four words; and the scales' signs, placed as the codes' are.

    The four lanes that share the two columns each round one word.
    """
    even, odd = records.to_floats(scales, V.record.scale)
    step = gl.abs(gl.where(lane & 2 == 0, even, odd)) * own_factor
    top = step * (8 - 4 * (lane & 1)).to(gl.float32)
    TEXT: gl.constexpr = """{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 h, $4, $3; mov.b32 $0, {l, h};}"""
    multiples = top, top - step, top - 2.0 * step, top - 3.0 * step
    own = gl.inline_asm_elementwise(TEXT, "=r,f,f,f,f", multiples, gl.int32, True, 1)
    tables: gl.tuple = ()
    for i in gl.static_range(4):
        tables += (gl.inline_asm_elementwise(_FROM_QUAD, "=r,r,r", (own, i), gl.int32, False, 1),)
    even_sign = ptx.permute(even.to(gl.int32, bitcast=True), 0, 0xBBBB)
    odd_sign = ptx.permute(odd.to(gl.int32, bitcast=True), 0, 0xBBBB)
    return tables + (ptx.compute(_BY_NIBBLE, (even_sign, odd_sign)),)


@jit
def _selectors(word: gl.tensor) -> gl.tensor:
    """8 - |code| in each nibble. The 8 of a zero makes `permute` spread the sign of a table's byte, which is 0."""
    plus = ptx.compute("lop3.b32 $0, $1, 0x11111111, 0, 0x0c;", (word >> 3,))
    return ptx.compute("lop3.b32 $0, $1, $2, 0x77777777, 0x28;", (word, plus * 7)) + plus


@jit
def fold(first: gl.tensor, second: gl.tensor, tables: gl.tuple) -> gl.tuple:
    """As `records.to_fp8` of both words. A look-up wants four codes of one column in neighbouring nibbles."""
    low, high = _selectors(ptx.permute(first, second, 0x6420)), _selectors(ptx.permute(first, second, 0x7531))
    even, odd = ptx.compute(_BY_NIBBLE, (low, high << 4)), ptx.compute(_BY_NIBBLE, (low >> 4, high))
    first, second = first ^ tables[4], second ^ tables[4]
    return (
        ptx.compute(_WITH_SIGNS, (ptx.permute(tables[0], tables[1], even), first << 4)),
        ptx.compute(_WITH_SIGNS, (ptx.permute(tables[2], tables[3], odd), first)),
        ptx.compute(_WITH_SIGNS, (ptx.permute(tables[0], tables[1], even >> 16), second << 4)),
        ptx.compute(_WITH_SIGNS, (ptx.permute(tables[2], tables[3], odd >> 16), second)),
    )
