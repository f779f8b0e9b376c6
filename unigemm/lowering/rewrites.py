"""The rewrites. Each changes only what the kernel is asked for; `stages` works out the copies that follow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from unigemm import blas
from unigemm.device import Hardware
from unigemm.dtypes import FOUR_BIT, FP8, WIDE_FLOATS, holds
from unigemm.layout import FULL_ALIGNMENT, MOST_PITCH_BYTES, PORTABLE, WHOLE, ArraySpec, Shape, grid_shape, round_up
from unigemm.lowering.batches import has_one_batch_stride
from unigemm.spec import GemmSpec

# e4m3fnuz gives each byte half the value that e4m3fn does, so halving converts every value exactly.
HALVED = ("float8_e4m3fn", "float8_e4m3fnuz")


class Lowered(NamedTuple):
    """A product as a kernel is asked to compute it."""

    spec: GemmSpec
    copied: frozenset[str] = frozenset()  # the roles that the kernel finds in scratch memory
    dequantized: bool = False  # whether the copies of a and b include their scales
    epilogue: GemmSpec | None = None  # what is left to do once the kernel has written the sums

    def change(self, copies: dict[str, ArraySpec], **fields: Any) -> "Lowered":
        return self._replace(spec=self.spec.replace(**copies, **fields), copied=self.copied.union(copies))


def _scratch(dtype: str, shape: Shape, sources: list[ArraySpec | None], *, column_major: bool = False) -> ArraySpec:
    """The layout of a copy of `sources`. It has one matrix if they all do."""
    shared = not any(any(source.strides[:-2]) for source in sources if source)
    made = ArraySpec.dense(dtype, shape[-2:] if shared else shape, column_major=column_major, pad=FULL_ALIGNMENT)
    return made.broadcast_to(shape)


def unpack(lowered: Lowered, hardware: Hardware) -> Iterator[Lowered]:
    """Puts weights that are in a plugin's own packing into the portable one."""
    if lowered.spec.packing not in (None, PORTABLE):
        yield lowered.change({}, packing=PORTABLE)


def _exact_dtypes(spec: GemmSpec, hardware: Hardware) -> Iterator[tuple[str, str]]:
    """The pairs of types in which a and b keep their values, and their sums keep their accuracy."""
    a, b = spec.a.dtype, spec.b.dtype
    if spec.accumulator != "float32":
        yield from [("int8", "int8")] * (spec.accumulator == "int32")
        yield "float64", "float64"
        return
    if hardware.fp8 and a in FP8:
        a8, b8 = (HALVED[1] if name == HALVED[0] and name not in hardware.fp8 else name for name in (a, b))
        for right in (b, hardware.fp8[0]) if b in FOUR_BIT else (b8,):
            if a8 in hardware.fp8 and right in (*hardware.fp8, *FOUR_BIT):
                yield a8, right
    if a == "int8" and spec.packing not in (None, PORTABLE):  # spares repacking b at each call
        yield "float16", b
    yield from ((wide, wide) for wide in WIDE_FLOATS[:3] if holds(wide, a) and holds(wide, b))


def _converted(lowered: Lowered, dtypes: tuple[str, str], *, dequantize: bool) -> Lowered:
    spec = lowered.spec
    copies: dict[str, ArraySpec] = {}
    fields: dict[str, Any] = {"alpha": spec.alpha}
    for role, operand, dtype in zip("ab", (spec.left, spec.right), dtypes, strict=True):
        values, scale = operand.values, operand.scale if dequantize else None
        if dtype != values.dtype or scale or (operand.zero and dtype not in FOUR_BIT):
            # 8-bit products want both operands contiguous along k; wider ones are spared a transposition.
            by_column = role == "b" if dtype not in WIDE_FLOATS else values.column_major
            copies[role] = _scratch(dtype, values.shape, [values, scale, operand.zero], column_major=by_column)
            fields[f"{role}_zero"] = None
            if dequantize or not operand.scale:
                fields |= {f"{role}_scale": None, f"{role}_block": WHOLE}
            fields["alpha"] *= 2 if (values.dtype, dtype) == HALVED else 1
    packing = None if "b" in copies else spec.packing
    return lowered.change(copies, packing=packing, **fields)._replace(dequantized=dequantize)


def widen(lowered: Lowered, hardware: Hardware) -> Iterator[Lowered]:
    """Converts a and b to types that hold them exactly, or multiplies their scales in."""
    spec = lowered.spec
    if spec.left.exact_codes and spec.right.exact_codes:
        for dtypes in _exact_dtypes(spec, hardware):
            yield _converted(lowered, dtypes, dequantize=False)
    if spec.accumulator != "int32" and any((*spec.left.arrays[1:], *spec.right.arrays[1:])):
        # Every precision lets weights be rounded once to the type of 16-bit activations.
        if spec.accumulator == "float32" and spec.a.dtype in ("float16", "bfloat16"):
            yield _converted(lowered, (spec.a.dtype, spec.a.dtype), dequantize=True)
        yield _converted(lowered, (spec.accumulator, spec.accumulator), dequantize=True)


def defer_epilogue(lowered: Lowered, hardware: Hardware) -> Iterator[Lowered]:
    """Has the kernel write plain sums. A later step finishes them, and may apply the scales too."""
    spec = lowered.spec
    if spec.offsets:
        return
    sums = ArraySpec.dense(spec.accumulator, spec.d.shape, pad=FULL_ALIGNMENT)
    plain = {"alpha": 1.0, "beta": 0.0, "out_factor": 1.0} | dict.fromkeys(("c", "bias", "out_scale", "activation"))
    unscaled = {"a_scale": None, "b_scale": None}
    scaled = spec.a_scale or spec.b_scale
    if not (scaled and spec.accumulator == "int32"):
        yield lowered.change({"d": sums}, **plain)._replace(epilogue=spec.replace(**unscaled))
    if scaled and not spec.scales_vary_along_k and spec.packing in (None, PORTABLE):
        blocks = {f"{role}_block": WHOLE for role in "ab" if not getattr(spec, f"{role}_zero")}
        yield lowered.change({"d": sums}, **plain, **unscaled, **blocks)._replace(epilogue=spec)


def _is_tidy(array: ArraySpec, shape: Shape, column_major: bool) -> bool:
    lines = array.T if column_major else array
    (count, length), (pitch, step) = lines.shape[-2:], lines.strides[-2:]
    contiguous = (step == 1 or length <= 1) and (length <= pitch < MOST_PITCH_BYTES // array.itemsize or count == 1)
    return array.shape == shape and contiguous and lines.vectorizable and has_one_batch_stride(array)


def _tidied(lowered: Lowered, *, along_k: bool) -> Lowered:
    spec = lowered.spec
    unit = FULL_ALIGNMENT // min(spec.a.itemsize, spec.b.itemsize, spec.d.itemsize)
    # Vendor libraries read block scales for four rows at a time.
    m = round_up(spec.m, 4) if spec.scales_vary_along_k else spec.m
    n, k = round_up(spec.n, unit), round_up(max(spec.k, 1), unit)
    wanted = {
        "a": ((m, k), not along_k and spec.a.column_major and m % unit == 0),
        "b": ((k, n), along_k or spec.b.column_major),
        **dict.fromkeys(("c", "d"), ((m, n), False)),
        "bias": ((1, n), False),
    }
    copies = {}
    for role, (matrix, column_major) in wanted.items():
        if array := getattr(spec, role):
            shape = (*array.shape[:-2], *matrix)
            dtype = spec.d.dtype if role in ("c", "bias") and holds(spec.d.dtype, array.dtype) else array.dtype
            if dtype != array.dtype or not _is_tidy(array, shape, column_major):
                copies[role] = _scratch(dtype, shape, [array], column_major=column_major)
    for role in "ab":
        if role in copies and (scale := getattr(spec, f"{role}_scale")):
            grid = grid_shape(copies[role].shape, getattr(spec, f"{role}_block"))
            if grid != scale.shape:
                copies[f"{role}_scale"] = _scratch(scale.dtype, grid, [scale])
    return lowered.change(copies, m=m, n=n, k=k)


def tidy(lowered: Lowered, hardware: Hardware) -> Iterator[Lowered]:
    """Copies what is strided, broadcast or unaligned, and pads sizes to whole vectors."""
    spec = lowered.spec
    if spec.offsets and spec.offsets != (offsets := ArraySpec.dense("int32", spec.offsets.shape)):
        yield (lowered := lowered.change({"offsets": offsets}))
    if spec.b.dtype in FOUR_BIT:
        # A kernel for packed weights may read a batch as the rows of one matrix.
        in_order = all(stride % (spec.a.strides[-2] or 1) == 0 for stride in spec.a.strides[:-2])
        is_tidy = in_order and _is_tidy(spec.a, spec.a.shape, False)
        copies = {} if is_tidy else {"a": _scratch(spec.a.dtype, spec.a.shape, [spec.a])}
        yield lowered.change(copies)
        if spec.a_scale and spec.a_block[1] < 0 and not spec.a_zero:
            # One float32 for each row, which is what a kernel for packed weights is likeliest to read.
            by_row = ArraySpec.dense("float32", grid_shape(spec.a.shape, (1, -1)))
            if spec.a_scale != by_row:
                yield lowered.change(copies | {"a_scale": by_row}, a_block=(1, -1))
    elif not (spec.a_zero or spec.b_zero):
        yield _tidied(lowered, along_k=False)
        yield _tidied(lowered, along_k=True)


def lay_out_scales(lowered: Lowered, hardware: Hardware) -> Iterator[Lowered]:
    """Copies fp8 scales into the form that vendor libraries read."""
    spec = lowered.spec
    layouts = None if spec.offsets else blas.scale_layouts(spec)
    if layouts:
        for role, (wanted, _), given in zip("ab", layouts, (spec.left, spec.right), strict=True):
            if wanted.scale and not blas.same_scales(wanted, given):
                lowered = lowered.change({f"{role}_scale": wanted.scale}, **{f"{role}_block": wanted.block})
        d_scale = ArraySpec.dense("float32", ()).broadcast_to((*spec.batch_shape, 1, 1))
        if spec.d.dtype in FP8 and (spec.out_factor != 1 or spec.out_scale not in (None, d_scale)):
            lowered = lowered.change({"out_scale": d_scale}, out_factor=1.0)
        yield lowered


# They apply in this order, each at most once.
REWRITES = (unpack, widen, defer_epilogue, tidy, lay_out_scales)
