"""GemmSpec: a matrix product without its data."""

import dataclasses
import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from unigemm import dtypes
from unigemm.dtypes import DTYPES, FOUR_BIT, dtype_name
from unigemm.errors import InvalidProblem
from unigemm.layout import FULL_ALIGNMENT, WHOLE, ArraySpec, Block, OperandSpec, Shape, grid_shape, simplest_block

if TYPE_CHECKING:
    from unigemm.problem import GemmProblem

# Every launch gets its pointers in this order, followed by its workspace. An absent array's pointer means nothing.
ROLES = ("a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "c", "bias", "out_scale", "d")
A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, C, BIAS, OUT_SCALE, D, WORKSPACE = range(len(ROLES) + 1)
# A grouped product has one more before its workspace, which is still the last.
OFFSETS = len(ROLES)
BY_GROUP = ("b", "b_scale", "b_zero", "bias")  # the arrays of which each group may have its own

ACTIVATIONS = ("relu", "silu", "gelu_tanh")
PRECISIONS = ("full", "normwise", "fast")
SCALE_DTYPES = (*dtypes.WIDE_FLOATS, *dtypes.FP8)
ZERO_DTYPES = (*dtypes.INTEGERS, *dtypes.WIDE_FLOATS)
ROLE_DTYPES = {
    "a": dtypes.OPERANDS,
    "b": (*dtypes.OPERANDS, *FOUR_BIT),
    **dict.fromkeys(("a_scale", "b_scale", "out_scale"), SCALE_DTYPES),
    **dict.fromkeys(("a_zero", "b_zero"), ZERO_DTYPES),
    **dict.fromkeys(("c", "bias", "d"), dtypes.RESULTS),
    "offsets": ("int32", "int64"),
}

# Below this k, a sum of int8 products cannot overflow int32.
_INT32_SAFE_K = 1 << 17
_ARRAY_TEXT = re.compile(r"(?P<dtype>\w+)(?::(?P<strides>-?\d+(?:,-?\d+)*))?(?:@(?P<alignment>1|2|4|8|16))?")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class GemmSpec:
    """`d = out_factor * out_scale * activation(alpha * a @ b + beta * c + bias)`, without data.

    Each array is given as a dtype, or as the text `dtype:stride,stride@alignment`. By default `b` is column-major,
    as a linear layer's weights are, and the others are row-major. A block without a scale implies float32 scales.
    Every array here has the batch axes and two more, with stride 0 where it is broadcast.

    With `groups` it is a grouped product, and has no batch: the arrays in `BY_GROUP` have a first axis of that many,
    and `offsets` is one row of them.
    """

    m: int
    n: int
    k: int
    a: ArraySpec
    a_scale: ArraySpec | None
    a_zero: ArraySpec | None
    a_block: Block
    b: ArraySpec
    b_scale: ArraySpec | None
    b_zero: ArraySpec | None
    b_block: Block
    packing: str | None  # of a 4-bit `b`; None leaves it to the device
    c: ArraySpec | None
    bias: ArraySpec | None
    out_scale: ArraySpec | None
    d: ArraySpec
    alpha: float  # includes scales that were given as plain numbers
    beta: float
    out_factor: float  # an `out_scale` that was given as a plain number
    activation: str | None
    precision: str
    offsets: ArraySpec | None = None

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        *,
        batch: int | Sequence[int] = 1,
        groups: int | None = None,
        offsets: object = None,
        a: object = "float32",
        a_scale: object = None,
        a_zero: object = None,
        a_block: Sequence[int] | None = None,
        b: object = None,
        b_scale: object = None,
        b_zero: object = None,
        b_block: Sequence[int] | None = None,
        packing: str | None = None,
        c: object = None,
        bias: object = None,
        out_scale: object = None,
        d: object = None,
        out_dtype: object = None,
        alpha: float = 1,
        beta: float | None = None,
        out_factor: float = 1,
        activation: str | None = None,
        precision: str = "full",
    ) -> None:
        m, n, k = _size("m", m), _size("n", n), _size("k", k)
        axes = [_size("batch", size) for size in (batch if isinstance(batch, Sequence) else [batch] * (batch != 1))]
        ends = _offsets(groups, offsets, axes)
        b_axes, shared = (axes, True) if ends is None else ([ends.size], False)
        left = _operand("a", (*axes, m, k), a, a_scale, a_zero, a_block)
        b = left.values.dtype if b is None else b
        right = _operand("b", (*b_axes, k, n), b, b_scale, b_zero, b_block, shared=shared)
        if dtypes.is_number(out_scale):
            out_factor, out_scale = out_factor * finite_number("out_scale", out_scale), None
        beta = finite_number("beta", int(c is not None) if beta is None else beta)
        if beta and c is None:
            raise InvalidProblem(f"beta is {beta}, but there is no c to scale; give c or leave beta out")
        _check_choices(activation, precision)
        added = None if c is None else _array("c", c, (*axes, m, n))
        alpha, out_factor = finite_number("alpha", alpha), finite_number("out_scale", out_factor)
        if d is not None and out_dtype is not None:
            raise InvalidProblem(f"d is {d!r} and out_dtype is {out_dtype!r}; give only one")
        if d is None and out_dtype is None:
            extras = (*left.arrays[1:], *right.arrays[1:], bias, out_scale, activation)
            plain = alpha == out_factor == 1 and beta in (0, 1) and all(extra is None for extra in extras)
            d = dtypes.default_result(left.values.dtype, right.values.dtype, added and added.dtype, plain=plain)
        self.__dict__.update(
            zip(ROLES, (*left.arrays, *right.arrays), strict=False),
            m=m,
            n=n,
            k=k,
            a_block=left.block,
            b_block=right.block,
            packing=packing,
            c=added if beta else None,
            bias=None if bias is None else _array("bias", bias, (*b_axes, 1, n), shared=shared),
            out_scale=None if out_scale is None else _array("out_scale", out_scale, (*axes, 1, 1)),
            d=_array("d", out_dtype if d is None else d, (*axes, m, n)),
            alpha=alpha,
            beta=beta,
            out_factor=out_factor,
            activation=activation,
            precision=precision,
            offsets=ends,
        )
        self._check_epilogue()

    def _check_epilogue(self) -> None:
        if self.out_scale and self.out_factor != 1:
            raise InvalidProblem(f"out_scale is both an array and the number {self.out_factor}; give only one")
        for name, array in (("bias", self.bias), ("out_scale", self.out_scale)):
            if array and any(array.strides[: len(self.batch_shape)]):
                raise InvalidProblem(f"{name} has strides {array.strides}, but one serves a whole batch; start with 0")
        held = DTYPES[self.epilogue_dtype]
        for name, factor in (("alpha", self.alpha), ("beta", self.beta), ("out_scale", self.out_factor)):
            if abs(factor) > held.highest or (self.epilogue_dtype == "float32" and 0 < abs(factor) < 2.0**-126):
                raise InvalidProblem(f"{name} is {factor}, beyond the range of float32; ask for a float64 result")

    def replace(self, **changes: Any) -> "GemmSpec":
        """A copy with some fields changed. Nothing is derived or checked again."""
        changed = object.__new__(GemmSpec)
        changed.__dict__.update(self.__dict__, **changes)
        return changed

    @property
    def batch_shape(self) -> Shape:
        return self.d.shape[:-2]

    @property
    def batch(self) -> int:
        """The number of products."""
        return math.prod(self.batch_shape)

    @property
    def groups(self) -> int:
        """How many a grouped product has, and otherwise 0."""
        return self.offsets.size if self.offsets else 0

    @property
    def share_read(self) -> float:
        """The most of `b` that a launch reads: no more groups than there are rows."""
        return min(1.0, self.m / self.groups) if self.groups else 1

    @property
    def traffic_bytes(self) -> int:
        """What reading each input once and writing the result moves."""
        used = self.share_read
        return sum(int(array.nbytes * (used if role in BY_GROUP else 1)) for role, array in self.arrays.items())

    @property
    def has_reversed_axes(self) -> bool:
        """Whether some stride is negative, as that of a torch tensor never is."""
        return any(stride < 0 for array in self.arrays.values() for stride in array.strides)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def out_dtype(self) -> str:
        return self.d.dtype

    @property
    def roles(self) -> tuple[str, ...]:
        """What each of a launch's pointers leads to, before that of its workspace."""
        return (*ROLES, "offsets") if self.offsets else ROLES

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The arrays that are present, by role."""
        return {role: array for role in self.roles if (array := self.__dict__[role]) is not None}

    @property
    def left(self) -> OperandSpec:
        """`a` with its scales and zero points."""
        return OperandSpec(self.a, self.a_scale, self.a_zero, self.a_block)

    @property
    def right(self) -> OperandSpec:
        """`b` with its scales and zero points."""
        return OperandSpec(self.b, self.b_scale, self.b_zero, self.b_block, self.packing)

    @property
    def scales_vary_along_k(self) -> bool:
        """Whether some scale must be applied inside the sum."""
        return bool((self.a_scale and self.a_block[1] > 0) or (self.b_scale and self.b_block[0] > 0))

    @property
    def accumulator(self) -> str:
        """The type in which the products are summed."""
        if "float64" in (self.a.dtype, self.b.dtype, self.d.dtype):
            return "float64"
        if DTYPES[self.a.dtype].integer and DTYPES[self.b.dtype].integer and not self.scales_vary_along_k:
            if self.k < _INT32_SAFE_K and self.left.exact_codes and self.right.exact_codes:
                return "int32"
            if DTYPES[self.d.dtype].integer:
                return "float64"
        return "float32"

    @property
    def epilogue_dtype(self) -> str:
        """The type in which the sums are scaled and added to. float32 would round an int32 or a float64."""
        types = {self.accumulator} - {"int32"} | {array.dtype for array in (self.c, self.bias, self.d) if array}
        return "float64" if types & {"float64", "int32"} else "float32"

    def random(self, device: str = "cpu", seed: int = 0, *, init: str = "normal") -> "GemmProblem":
        """A problem of this spec on `device`, with seeded data of the kind `init`; docs/api.md lists the kinds."""
        from unigemm.random_problems import random_problem

        return random_problem(self, device, seed, init)

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments as JSON values, less those that have their defaults."""
        entries: dict[str, Any] = {"m": self.m, "n": self.n, "k": self.k}
        if self.batch_shape:
            entries["batch"] = self.batch if len(self.batch_shape) == 1 and self.batch != 1 else list(self.batch_shape)
        entries |= {"groups": self.groups} if self.offsets else {}
        for role, array in self.arrays.items():
            text = array.dtype
            if array.strides != _default_layout(role, array.dtype, array.shape, self.b.dtype, not self.offsets).strides:
                text += ":" + ",".join(map(str, array.strides))
            entries[role] = text + (f"@{array.alignment}" if array.alignment < FULL_ALIGNMENT else "")
        entries |= {name: list(block) for name in ("a_block", "b_block") if (block := self.__dict__[name]) != WHOLE}
        defaults = {"alpha": 1, "beta": int(self.c is not None), "out_factor": 1, "precision": "full"}
        for name in ("packing", "alpha", "beta", "out_factor", "activation", "precision"):
            if self.__dict__[name] != defaults.get(name):
                entries[name] = self.__dict__[name]
        return entries

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> "GemmSpec":
        """The inverse of `to_dict`."""
        try:
            return cls(**entries)
        except TypeError as error:
            raise InvalidProblem(f"{entries!r} is not a spec: {error}") from None

    @classmethod
    def parse(cls, text: str) -> "GemmSpec":
        """Reads the one-line form or the JSON form."""
        try:
            if text.lstrip().startswith("{"):
                entries = json.loads(text)
            else:
                pairs = (word.split("=") for word in text.split())
                entries = {name: value if value[:1].isalpha() else json.loads(value) for name, value in pairs}
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise InvalidProblem(f"{text!r} is not a spec; write one as 'm=16 n=64 k=128 a=float16'") from None
        return cls.from_dict(entries)

    def __str__(self) -> str:
        return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in self.to_dict().items())

    def __repr__(self) -> str:
        return f"GemmSpec({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def finite_number(name: str, value: Any) -> float:
    """`value` as a float, or an error that names it."""
    if not (abs(value) < 2**1023 if isinstance(value, int) else _is_finite(value)):
        raise InvalidProblem(f"{name} is {value!r}; give a finite real number")
    return float(value)


def _is_finite(value: Any) -> bool:
    return dtypes.is_number(value) and math.isfinite(value)


def checked_block(name: str, block: Any) -> Block:
    """`block` as a pair of extents, or an error that names it."""
    pair = isinstance(block, Sequence) and len(block) == 2 and all(isinstance(x, numbers.Integral) for x in block)
    if not pair or any(extent < 1 and extent != -1 for extent in block):
        raise InvalidProblem(f"{name} is {block!r}; give (rows, cols), each at least 1, or -1 for a whole axis")
    return int(block[0]), int(block[1])


def _size(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InvalidProblem(f"{name} is {value!r}; give a whole number, 0 or more")
    return int(value)


def _check_choices(activation: object, precision: object) -> None:
    if not isinstance(activation, str | None) or activation not in (None, *ACTIVATIONS):
        hint = 'GPU libraries fuse only its tanh form, so ask for "gelu_tanh"'
        remedy = hint if str(activation) == "gelu" else f"use None or one of {', '.join(ACTIVATIONS)}"
        raise InvalidProblem(f"activation is {activation!r}; {remedy}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InvalidProblem(f"precision is {precision!r}; use one of {', '.join(PRECISIONS)}")


def _offsets(groups: object, given: object, batch: Sequence[int]) -> ArraySpec | None:
    if groups is None:
        if given is not None:
            raise InvalidProblem(f"offsets is {given!r}, but groups is missing; say how many there are")
        return None
    if batch:
        raise InvalidProblem(f"groups is {groups!r} and batch is {batch}; a grouped product has no batch")
    return _array("offsets", "int32" if given is None else given, (1, _size("groups", groups)))


def _default_layout(role: str, dtype: str, shape: Shape, weights: str, shared: bool) -> ArraySpec:
    """How an array lies unless told. If `shared`, one bias, output scale or set of 4-bit `weights` serves a batch."""
    distinct = shape[-2:] if shared else shape
    if dtype in FOUR_BIT:
        return ArraySpec.packed(dtype, distinct).broadcast_to(shape)
    if role in ("bias", "out_scale") or (role in ("b_scale", "b_zero") and weights in FOUR_BIT):
        return ArraySpec.dense(dtype, distinct).broadcast_to(shape)
    return ArraySpec.dense(dtype, shape, column_major=role == "b")


def _array(role: str, given: object, shape: Shape, weights: str = "", *, shared: bool = True) -> ArraySpec:
    if isinstance(given, ArraySpec):
        return given
    match = _ARRAY_TEXT.fullmatch(given) if isinstance(given, str) else None
    dtype = dtype_name(match["dtype"] if match else given, role, ROLE_DTYPES[role])
    array = _default_layout(role, dtype, shape, dtype if role == "b" else weights, shared)
    if match and match["strides"]:
        strides = [int(stride) for stride in match["strides"].split(",")]
        if len(strides) != len(shape):
            raise InvalidProblem(f"{role} has {len(strides)} strides; give one for each axis of its shape {shape}")
        given_layout = ArraySpec.strided(dtype, shape, strides)
        if dtype in FOUR_BIT and given_layout.strides[-2:] != array.strides[-2:]:
            raise InvalidProblem(f"{role} is {given}, but unigemm lays out 4-bit weights itself; leave the strides out")
        array = given_layout
    return array._replace(alignment=int(match["alignment"])) if match and match["alignment"] else array


def _operand(
    name: str, shape: Shape, values: object, scale: object, zero: object, block: object, *, shared: bool = True
) -> OperandSpec:
    array = _array(name, values, shape, shared=shared)
    extents = WHOLE if block is None else simplest_block(checked_block(f"{name}_block", block), shape)
    if block is not None and scale is None and zero is None:
        scale = "float32"
    grid = grid_shape(shape, extents)
    scales = None if scale is None else _array(f"{name}_scale", scale, grid, array.dtype, shared=shared)
    zeros = None if zero is None else _array(f"{name}_zero", zero, grid, array.dtype, shared=shared)
    return OperandSpec(array, scales, zeros, extents)
