"""Turns the arguments of a GemmProblem into its Form, or says what is wrong with them."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unigemm.arrays import describe, library_of
from unigemm.arrays.library import Allocator, Library, Watch, check_fits
from unigemm.device import Device
from unigemm.dtypes import FOUR_BIT, RESULTS, default_result, dtype_name, is_number
from unigemm.errors import InvalidProblem
from unigemm.layout import ArraySpec, OperandSpec, Shape, broadcasts
from unigemm.overlap import overlaps_itself
from unigemm.quantized import Quantized
from unigemm.spec import BIAS, OFFSETS, OUT_SCALE, ROLE_DTYPES, A, B, C, D, GemmSpec, finite_number

if TYPE_CHECKING:
    from unigemm.dispatch import Choice


class Operands(NamedTuple):
    """The arrays of a GemmProblem, as they were given."""

    a: Any
    b: Any
    c: Any
    bias: Any
    out_scale: Any
    out: Any
    offsets: Any = None


class Options(NamedTuple):
    """The rest of its arguments."""

    alpha: Any
    beta: Any
    activation: Any
    out_dtype: Any
    precision: Any


class Form:
    """All that problems of one layout have in common, worked out once, and the kernels chosen for them."""

    def __init__(self, spec: GemmSpec, shape: Shape, device: Device, held: Sequence[Any]) -> None:
        self.spec, self.shape, self.device = spec, shape, device
        self.library: Library = library_of(held[A], "a")
        library, self.changed = self.library, _watch(held, range(B, C) if spec.packing else ())
        self.write_notice = None if held[D] is None else library_of(held[D], "out").write_notice()
        self.allocate: Allocator = library.owner(device).allocator(spec.d.dtype, shape, device)
        self.stream: Callable[[], int] = library.stream_reader(device)
        # For each input, the distances from `out`'s pointer to its own at which the two may overlap.
        low, high = spec.d.span
        spans = [(spec.roles.index(role), x.span) for role, x in spec.arrays.items() if role != "d" and x.size]
        self.nearby = [(slot, low - end, high - start) for slot, (start, end) in spans if high > low]
        self.choices: dict[tuple[Any, ...], Choice] = {}
        self.trusted: dict[tuple[Any, ...] | None, Choice] = {}  # those of the choices that need no more checks
        # For choices that a shortage of memory forced: when to try the best one again, and how long to wait after that.
        self.retries: dict[tuple[Any, ...], tuple[float, float]] = {}


class _Places:
    """Describes operands, and sees that they are all on one device."""

    def __init__(self, held: Sequence[Any]) -> None:
        self.held = held
        self.devices: dict[str, Device] = {}

    def array(self, name: str, slot: int, dtypes: Collection[str]) -> ArraySpec:
        _, spec, device, writable = describe(self.held[slot], name, dtypes)
        if slot == D and not writable:
            raise InvalidProblem("out is read-only; pass a writable array, or leave out to get a new one")
        self._place(name, device)
        return spec

    def operand(self, name: str, slot: int, given: Any) -> tuple[OperandSpec, Shape]:
        """An operand with two axes or more, where a vector is one row, and its shape as it was given."""
        if isinstance(given, Quantized):
            stored = given._stored
            self._place(name, stored.device)
            if stored.operand.values.dtype in FOUR_BIT and slot == A:
                raise InvalidProblem(f"a is {given.dtype}, but only b may be 4-bit; swap and transpose the operands")
            return stored.operand, given.shape
        values = self.array(name, slot, ROLE_DTYPES["a"])
        if not values.shape:
            raise InvalidProblem(f"{name} has no axes; pass a vector or a matrix, and scale with alpha")
        return OperandSpec(values.with_axis(-2) if len(values.shape) == 1 else values), values.shape

    def _place(self, name: str, device: Device) -> None:
        self.devices[name] = device
        if device is not self.devices["a"]:
            raise InvalidProblem(f"{name} is on {device}, but a is on {self.devices['a']}; move them to one device")


def make_form(operands: Operands, options: Options, held: Sequence[Any]) -> Form:
    """Validates a problem. `held` has its arrays in the order of their pointers."""
    for name in ("c", "bias", "out_scale", "out", "offsets"):
        if isinstance(getattr(operands, name), Quantized):
            raise InvalidProblem(f"{name} is Quantized, which only a and b may be; pass {name}.dequantize()")
    places = _Places(held)
    left, a_shape = places.operand("a", A, operands.a)
    right, b_shape = places.operand("b", B, operands.b)
    if len(b_shape) == 1:
        if right.packing:
            raise InvalidProblem(f"b is a 4-bit vector of shape {b_shape}; make it a [k, 1] matrix before quantizing")
        right = right.T
    (m, k), n = left.values.shape[-2:], right.values.shape[-1]
    if right.values.shape[-2] != k:
        hint = "pass b.T if it is stored as [n, k]" if b_shape[-1] == k else "they must be equal"
        raise InvalidProblem(f"a {a_shape} has k={k}, but b {b_shape} has k={right.values.shape[-2]}; {hint}")
    offsets = None
    if operands.offsets is None:
        batch = b_batch = _batch_shape(a_shape, b_shape)
    else:
        offsets = _checked_offsets(places.array("offsets", OFFSETS, ROLE_DTYPES["offsets"]), a_shape, b_shape)
        batch, b_batch = (), b_shape[:1]
    shape = (*batch, *[m] * (len(a_shape) > 1), *[n] * (len(b_shape) > 1))

    def as_result(array: ArraySpec) -> ArraySpec:
        """An array of the result's shape, with the axes back that a vector operand takes away."""
        array = array.with_axis(-1) if len(b_shape) == 1 else array
        return array.with_axis(-2) if len(a_shape) == 1 else array

    c = bias = out_scale = None
    if operands.c is not None:
        c = places.array("c", C, RESULTS)
        if not broadcasts(c.shape, shape):
            raise InvalidProblem(f"c has shape {c.shape}; give one that broadcasts to the result's, {shape}")
        c = as_result(c.broadcast_to(shape))
    if operands.bias is not None:
        bias = places.array("bias", BIAS, RESULTS)
        shapes = [(n,), (*b_batch, n)] if offsets else [(n,)]
        if bias.shape not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise InvalidProblem(f"bias has shape {bias.shape}; give it the shape {wanted}, or pass it as c")
        bias = bias.with_axis(-2).broadcast_to((*b_batch, 1, n))
    if operands.out_scale is not None and not is_number(operands.out_scale):
        out_scale = places.array("out_scale", OUT_SCALE, ROLE_DTYPES["out_scale"])
        if out_scale.size != 1:
            raise InvalidProblem(f"out_scale has shape {out_scale.shape}; give a number or a one-element array")
        out_scale = out_scale._replace(shape=(), strides=()).broadcast_to((*batch, 1, 1))

    dtype = None if options.out_dtype is None else dtype_name(options.out_dtype, "the result (out_dtype)", RESULTS)
    if operands.out is None:
        d = ArraySpec.dense(dtype or _default_dtype(operands, options, left, right, c), (*batch, m, n))
        check_fits(d.nbytes, places.devices["a"], f"the result {shape}")
    else:
        d = as_result(_checked_out(places.array("out", D, RESULTS), shape, dtype))

    left, right = left.broadcast_to(batch), right.broadcast_to(b_batch)
    factors = [operand._factor for operand in operands[:2] if isinstance(operand, Quantized)]
    spec = GemmSpec(
        *(m, n, k),
        batch=batch,
        groups=offsets.size if offsets else None,
        offsets=offsets,
        a=left.values,
        a_scale=left.scale,
        a_zero=left.zero,
        a_block=left.block if left.scale or left.zero else None,
        b=right.values,
        b_scale=right.scale,
        b_zero=right.zero,
        b_block=right.block if right.scale or right.zero else None,
        packing=right.packing,
        c=c,
        bias=bias,
        out_scale=out_scale or operands.out_scale,
        d=d,
        alpha=finite_number("alpha", options.alpha) * float(np.prod(factors)),
        beta=options.beta,
        activation=options.activation,
        precision=options.precision,
    )
    return Form(spec, shape, places.devices["a"], held)


def _batch_shape(a_shape: Shape, b_shape: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    except ValueError:
        raise InvalidProblem(
            f"the batch axes of a {a_shape} and b {b_shape} do not broadcast; make each pair equal, or one of them 1"
        ) from None


def _checked_offsets(offsets: ArraySpec, a_shape: Shape, b_shape: Shape) -> ArraySpec:
    if len(a_shape) != 2 or len(b_shape) != 3:
        raise InvalidProblem(
            f"offsets is given, but a has shape {a_shape} and b {b_shape}; pass a as [m, k] and b as [groups, k, n]"
        )
    if offsets.shape != b_shape[:1]:
        raise InvalidProblem(
            f"offsets has shape {offsets.shape}, but b has {b_shape[0]} groups; give the row at which each one ends, "
            f"with no leading 0"
        )
    return offsets.with_axis(-2)


def _watch(held: Sequence[Any], owned: Collection[int]) -> Watch:
    """One test for all the caller's arrays."""
    by_library: dict[Library, dict[int, Any]] = {}
    for slot, array in enumerate(held):
        if not (slot in owned or array is None or is_number(array)):
            by_library.setdefault(library_of(array, "an operand"), {})[slot] = array
    watches = [watch for library, arrays in by_library.items() if (watch := library.watch(arrays))]
    return watches[0] if len(watches) == 1 else lambda held, pointers: any(watch(held, pointers) for watch in watches)


def _default_dtype(
    operands: Operands, options: Options, left: OperandSpec, right: OperandSpec, c: ArraySpec | None
) -> str:
    quantized = [operand for operand in operands[:2] if isinstance(operand, Quantized)]
    extras = (*left.arrays[1:], *right.arrays[1:], operands.bias, operands.out_scale, options.activation)
    unscaled = finite_number("alpha", options.alpha) == 1 and all(operand._factor == 1 for operand in quantized)
    unscaled &= options.beta is None or finite_number("beta", options.beta) in (0, 1)
    plain = unscaled and all(extra is None for extra in extras)
    origin = operands.a._origin if isinstance(operands.a, Quantized) else None
    return default_result(left.values.dtype, right.values.dtype, c and c.dtype, plain=plain, origin=origin)


def _checked_out(out: ArraySpec, shape: Shape, dtype: str | None) -> ArraySpec:
    if out.shape != shape:
        raise InvalidProblem(f"out has shape {out.shape}; give it the result's shape, {shape}")
    if dtype not in (None, out.dtype):
        raise InvalidProblem(f"out has dtype {out.dtype}, but out_dtype is {dtype}; leave out_dtype out")
    if overlaps_itself(out):
        raise InvalidProblem(f"out overlaps itself (shape {shape}, strides {out.strides}); pass a contiguous array")
    return out
