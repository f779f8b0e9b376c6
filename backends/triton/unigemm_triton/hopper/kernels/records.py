"""From a record in shared memory to the left operand of the tensor cores. `repack` describes a record.

Lane 4g + t works on columns 2g and 2g + 1 of the tile, which the instructions know as their rows g and g + 8.
"""

from triton.experimental.gluon import language as gl

from unigemm_triton.hopper.kernels import jit, ptx


@jit
def chunk_offset(pair: gl.tensor, quarter: gl.tensor) -> gl.tensor:
    """Where 16 bytes lie among the codes of 64 values of k."""
    return pair * 64 + quarter * 16


@jit
def load_codes(
    record: gl.tensor, lane: gl.tensor, START: gl.constexpr, COUNT: gl.constexpr, V: gl.constexpr
) -> gl.tuple:
    """A word for each 16 of COUNT values of k: the lane's four values, one to a byte, for both its columns.

    fp8 activations are dealt to lanes as the packing is. Of 16-bit ones a lane has 2t, 2t + 1, 2t + 8 and 2t + 9,
    which lie in two stored words; they go to bytes 0, 2, 1 and 3.
    """
    WORDS: gl.constexpr = min(4, COUNT // 16)
    words: gl.tuple = ()
    for position in gl.static_range(START, START + COUNT, 16 * WORDS):
        codes = record + chunk_offset(lane >> 2, lane & 3 if V.a_bytes == 1 else (lane >> 1) & 1)
        low = ptx.load_in_order(codes, position // 64 * 512 + position % 64 // 4, WORDS)
        if V.a_bytes == 1:
            words += low
        else:
            high = ptx.load_in_order(codes, position // 64 * 512 + position % 64 // 4 + 32, WORDS)
            for i in gl.static_range(WORDS):
                words += (ptx.permute(low[i], high[i], 0x5140 + (lane & 1) * 0x2222),)
    return words


@jit
def load_scales(record: gl.tensor, lane: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """The stored bits of the two columns' scales."""
    R: gl.constexpr = V.record
    return ptx.load_in_order(
        record + 2 * (lane >> 2) * R.scale_bytes, R.scales_at + GROUP * 16 * R.scale_bytes, R.scale_bytes // 2
    )


@jit
def load_zeros(record: gl.tensor, lane: gl.tensor, GROUP: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """The two columns' zero points."""
    if V.record.zero is None:
        both = ptx.load_shared_short(record + V.record.zeros_at + GROUP * 16 + 2 * (lane >> 2))
        zeros = both & 0xFF, both >> 8
    else:
        zeros = gl.to_tensor(V.record.zero), gl.to_tensor(V.record.zero)
    return zeros


@jit
def to_floats(words: gl.tuple, TYPE: gl.constexpr) -> gl.tuple:
    """Two numbers, from their stored bits."""
    if TYPE == "f32":
        floats = gl.cast(words[0], gl.float32, bitcast=True), gl.cast(words[1], gl.float32, bitcast=True)
    elif TYPE == "bf16":
        floats = (words[0] << 16).to(gl.float32, bitcast=True), (words[0] & -0x10000).to(gl.float32, bitcast=True)
    else:
        TEXT: gl.constexpr = "{.reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;}"
        floats = gl.inline_asm_elementwise(TEXT, "=f,=f,r", words, (gl.float32,) * 2, True, 1)
    return floats


@jit
def _select(word: gl.tensor, MASK: gl.constexpr, BITS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """The codes under MASK, from 0 to 15, among the constant BITS."""
    FLIPPED: gl.constexpr = (MASK & 0x88888888 if V.record.zero == 8 else 0) | BITS
    TEXT: gl.constexpr = f"lop3.b32 $0, $1, {MASK}, $2, 0x6a;"
    return ptx.compute(TEXT, (word, FLIPPED))


@jit
def to_halves(word: gl.tensor, zeros: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """code - zero, exactly: bytes 0 and 2 for the even column and for the odd one, then bytes 1 and 3 likewise.

    In bfloat16 the odd column's come out as a quarter of that.
    """
    even, odd = zeros[0] * 0x00010001, zeros[1] * 0x00100010
    halves: gl.tuple = ()
    for byte in gl.static_range(2):
        bits = word >> (8 * byte)
        if V.weights == "f16":
            # A code in the mantissa of 1024, or of 64, adds itself. The zero point set likewise takes both away.
            low = ptx.compute("sub.rn.f16x2 $0, $1, $2;", (_select(bits, 0x000F000F, 0x64006400, V), even + 0x64006400))
            high = ptx.compute("sub.rn.f16x2 $0, $1, $2;", (_select(bits, 0x00F000F0, 0x54005400, V), odd + 0x54005400))
        else:
            # The same with 128. A high nibble does not fit this mantissa, but alone it is its code times 2**-129.
            low = ptx.compute(
                "sub.rn.bf16x2 $0, $1, $2;", (_select(bits, 0x000F000F, 0x43004300, V), even + 0x43004300)
            )
            offset = ptx.compute("mul.rn.bf16x2 $0, $1, $2;", (odd, -0x00FF0100))  # -2**127, twice
            high = ptx.compute("fma.rn.bf16x2 $0, $1, $2, $3;", (_select(bits, 0x00F000F0, 0, V), 0x7F007F00, offset))
        halves += (low, high)
    return halves


@jit
def scale_halves(halves: gl.tuple, scales: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Results of `to_halves` times scales of their own type, rounded once."""
    MULTIPLY: gl.constexpr = f"mul.rn.{V.weights}x2 $0, $1, $2;"
    even, odd = ptx.permute(scales[0], 0, 0x1010), ptx.permute(scales[0], 0, 0x3232)
    if V.weights == "bf16":
        odd = ptx.compute(MULTIPLY, (odd, 0x40804080))  # 4, twice
    scaled: gl.tuple = ()
    for i in gl.static_range(0, len(halves), 2):
        scaled += (ptx.compute(MULTIPLY, (halves[i], even)), ptx.compute(MULTIPLY, (halves[i + 1], odd)))
    return scaled


@jit
def _signed_to_fp8(codes: gl.tensor, negative: gl.tensor) -> gl.tensor:
    """Two's complement to sign and magnitude, from the low three bits of each byte, and 0xFF where it is negative."""
    flipped = ptx.compute("lop3.b32 $0, $1, $2, 0x07070707, 0x28;", (codes, negative))
    # Adds 0x81 for each 0xFF: the factor is 0x81 / 0xFF modulo 2**32. The logic unit is the busier one.
    return ptx.compute("mad.lo.s32 $0, $1, 0x7E7E7E7F, $2;", (negative, flipped))


@jit
def _difference_to_fp8(codes: gl.tensor, zero: gl.tensor) -> gl.tensor:
    """For each byte, the distance from the zero point and its sign."""
    zeros = zero * 0x01010101
    reached = codes + (-0x7F7F7F80 - zeros)  # has a top bit where the code is at least the zero point
    TEXT: gl.constexpr = """{.reg .b32 size, zeros; mov.b32 size, 0; mov.b32 zeros, $2;
        vabsdiff4.u32.u32.u32 size, $1, zeros, size; lop3.b32 $0, size, $3, 0x80808080, 0xf2;}"""
    return ptx.compute(TEXT, (codes, zeros, reached))


@jit
def to_fp8(word: gl.tensor, zeros: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """(code - zero) / 512 in e4m3, whose bytes 0 to 16 are just those multiples: the even column's, the odd one's."""
    if V.record.zero == 8:
        # One rotation brings the odd codes down, and each even code's sign to the top of the byte before.
        rotated = ptx.compute("shf.r.wrap.b32 $0, $1, $1, 4;", (word,))
        both = (
            _signed_to_fp8(word, ptx.permute(rotated, 0, 0xA98B)),
            _signed_to_fp8(rotated, ptx.permute(word, 0, 0xBA98)),
        )
    elif V.record.zero == 0:
        both = word & 0x0F0F0F0F, (word >> 4) & 0x0F0F0F0F
    else:
        odd = (word >> 4) & 0x0F0F0F0F
        even = ptx.compute("mad.lo.s32 $0, $1, -16, $2;", (odd, word))
        both = _difference_to_fp8(even, zeros[0]), _difference_to_fp8(odd, zeros[1])
    return both


@jit
def to_factors(scales: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """What the two columns' sums are multiplied by, from the scales' stored bits."""
    even, odd = to_floats(scales, V.record.scale)
    return even, odd * 4.0 if V.weights == "bf16" else odd


@jit
def add_scaled(totals: gl.tuple, sums: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """totals + sums * factors, if there are any. A fragment holds two tokens of the even column, then of the odd."""
    TEXT: gl.constexpr = "fma.rn.f32 $0, $2, $3, $1;" if len(factors) else "add.rn.f32 $0, $2, $1;"
    added: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        terms = (totals[i], sums[i]) + ((factors[i // 2 % 2],) if len(factors) else ())
        # Marked impure so that it is not put off, which would keep two sets of sums in registers.
        added += (gl.inline_asm_elementwise(TEXT, "=f," + ptx.repeated("f", len(terms)), terms, gl.float32, False, 1),)
    return added
