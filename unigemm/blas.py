"""The mapping from a row-major spec to a column-major BLAS call, and back, for vendor libraries and their logs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.errors import InvalidProblem
from unigemm.hookspec import Launch, Refusal
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, OperandSpec, alignment_of, grid_shape, round_up, simplest_block
from unigemm.lowering.batches import has_one_batch_stride
from unigemm.spec import BIAS, OUT_SCALE, A, B, C, D, GemmSpec

SCALE_BLOCK = 128
# What one scale covers of an operand that is [rows, k]. Only logs bring the last two.
_SCALE_MODES = {
    "scalar": (-1, -1),
    "vector": (1, -1),
    "1x128": (1, SCALE_BLOCK),
    "128x128": (SCALE_BLOCK, SCALE_BLOCK),
    "1x32": (1, 32),
    "1x16": (1, 16),
}


class Matrix(NamedTuple):
    """A column-major matrix as it is stored. Strides count elements."""

    slot: int  # of its pointer in a launch
    dtype: str
    rows: int
    cols: int
    ld: int
    batch_stride: int
    alignment: int  # of the first element, in bytes
    transposed: bool = False  # whether the product uses its transpose

    @property
    def batch_bytes(self) -> int:
        return self.batch_stride * DTYPES[self.dtype].numpy.itemsize


class Scale(NamedTuple):
    """The float32 scales of one operand."""

    slot: int
    mode: str  # "scalar", "vector", "1x128" or "128x128"
    batch_stride: int  # no vendor library steps through scales, so see `one_by_one`


class BlasCall(NamedTuple):
    """`D = d_scale * activation(alpha * op(A) @ op(B) + beta * C + bias)`, where bias runs down each column."""

    batch: int
    a: Matrix
    b: Matrix
    c: Matrix | None
    d: Matrix
    alpha: float
    beta: float
    a_scale: Scale | None
    b_scale: Scale | None
    bias: Matrix | None
    activation: str | None
    d_scale_slot: int | None

    @property
    def needs_loop(self) -> bool:
        """Whether it is a batch with vector or block scales, which libraries take only one matrix at a time."""
        return self.batch > 1 and self.a_scale is not None and self.a_scale.mode != "scalar"

    def first(self) -> "BlasCall":
        """The call for one matrix of the batch, aligned only as well as all of them are."""
        matrices = {name: getattr(self, name) for name in ("a", "b", "c", "d", "bias")}
        single = {
            name: matrix._replace(batch_stride=0, alignment=alignment_of(matrix.alignment | matrix.batch_bytes))
            for name, matrix in matrices.items()
            if matrix
        }
        return self._replace(batch=1, **single)

    def one_by_one(self, launch: Launch) -> Launch:
        """The launch of the whole batch, given that of `first()`."""
        steps = {matrix.slot: matrix.batch_bytes for matrix in (self.a, self.b, self.c, self.d, self.bias) if matrix}
        steps |= {scale.slot: 4 * scale.batch_stride for scale in (self.a_scale, self.b_scale) if scale}

        def launch_each(pointers: Sequence[int], stream: int) -> None:
            for item in range(self.batch):
                launch([pointer + item * steps.get(slot, 0) for slot, pointer in enumerate(pointers)], stream)

        return launch_each


class ScaleLayout(NamedTuple):
    """An operand whose scales lie as vendor libraries read them."""

    operand: OperandSpec
    mode: str


def _steps_aligned(scale: ArraySpec) -> bool:
    """Whether each matrix of float32 scales starts fully aligned, one stride after the last."""
    aligned = scale.alignment == FULL_ALIGNMENT and all(step >= 0 and step % 4 == 0 for step in scale.strides[:-2])
    return aligned and has_one_batch_stride(scale)


def _with_scales(operand: OperandSpec, block: tuple[int, int], mode: str) -> ScaleLayout:
    """`operand` is [rows, k]."""
    grid = grid_shape(operand.values.shape, block)
    if mode == "scalar":
        scale = operand.scale and ArraySpec.dense("float32", ()).broadcast_to(grid)
    else:
        matrix = ArraySpec.dense("float32", grid[-2:], column_major=mode == "1x128", pad=4 if mode == "128x128" else 1)
        given = operand.scale
        if given and given[:2] == ("float32", grid) and given.strides[-2:] == matrix.strides and _steps_aligned(given):
            scale = given
        else:
            shared = not (given and any(given.strides[:-2]))
            steps = ArraySpec.dense("float32", (*grid[:-2], matrix.span[1] // matrix.itemsize), pad=4).strides[:-1]
            scale = ArraySpec.strided("float32", grid, (*(0 if shared else step for step in steps), *matrix.strides))
    return ScaleLayout(operand._replace(scale=scale, block=block), mode)


def scale_layouts(spec: GemmSpec) -> tuple[ScaleLayout, ScaleLayout] | None:
    """The nearest form of the scales of `a` and `b` that vendor libraries take, if there is one.

    Vectors and blocks come in pairs, so an operand may gain scales of 1, or have each of its own repeated.
    """
    left, right = spec.left, spec.right.T
    if spec.a.dtype not in FP8 or spec.b.dtype not in FP8 or left.zero or right.zero:
        return None
    if spec.scales_vary_along_k:
        if any(side.block[1] > 0 and side.block[1] % SCALE_BLOCK for side in (left, right)):
            return None
        square = right.block[0] < 0 or right.block[0] % SCALE_BLOCK == 0
        a = _with_scales(left, (1, SCALE_BLOCK), "1x128")
        b = _with_scales(right, (SCALE_BLOCK if square else 1, SCALE_BLOCK), "128x128" if square else "1x128")
    elif any(side.scale and (any(side.scale.strides) or side.block[0] > 0) for side in (left, right)):
        a, b = (_with_scales(side, (1, -1), "vector") for side in (left, right))
    else:
        a, b = (_with_scales(side, (-1, -1), "scalar") for side in (left, right))
    return a, b._replace(operand=b.operand.T)


def same_scales(operand: OperandSpec, other: OperandSpec) -> bool:
    """Whether two descriptions of one operand read its scales alike."""
    shape = operand.values.shape
    return operand.scale == other.scale and simplest_block(operand.block, shape) == simplest_block(other.block, shape)


def _matrix(slot: int, array: ArraySpec, prefer_transposed: bool = False) -> Matrix | None:
    """The stored form of the column-major matrix `array`, or of its transpose."""
    for transposed in (prefer_transposed, not prefer_transposed):
        stored = array.T if transposed else array
        (rows, cols), (down, across) = stored.shape[-2:], stored.strides[-2:]
        ld = across if cols > 1 else round_up(rows, FULL_ALIGNMENT)
        if (down == 1 or rows == 1) and ld >= rows:
            batch_stride = stored.strides[0] if len(stored.shape) > 2 else 0
            return Matrix(slot, array.dtype, rows, cols, ld, batch_stride, array.alignment, transposed)
    return None


def blas_call(spec: GemmSpec) -> BlasCall | Refusal:
    """The one call that computes `spec` on the arrays as they lie, or why there is none."""
    if spec.b.dtype in FOUR_BIT:
        return Refusal(f"it has no product with {spec.b.dtype} weights")
    if spec.a_zero or spec.b_zero:
        return Refusal("it takes no zero points")
    if spec.offsets:
        return Refusal("it has no grouped product")
    if not spec.k:
        return Refusal("k is 0")
    if len(spec.batch_shape) > 1 or any(array.strides[0] < 0 for array in spec.arrays.values()):
        return Refusal("it takes one batch stride for each array, and no negative stride")

    # A row-major d is the column-major transpose of itself, which is b.T @ a.T.
    as_row_major = _matrix(D, spec.d.T)
    swapped = as_row_major is not None and not as_row_major.transposed
    first, second = ((B, spec.b.T), (A, spec.a.T)) if swapped else ((A, spec.a), (B, spec.b))
    a, b = _matrix(*first, prefer_transposed=True), _matrix(*second)
    c, d = (array and _matrix(slot, array.T if swapped else array) for slot, array in ((C, spec.c), (D, spec.d)))
    if not (a and b and d):
        return Refusal("a, b and d must each have contiguous rows or columns")
    if spec.c and (not c or c.transposed):
        return Refusal("c must lie as d does, and not be broadcast within a matrix")
    bias = spec.bias and _matrix(BIAS, spec.bias.T)
    if spec.bias and not (swapped and bias and spec.bias.vectorizable):
        return Refusal("it adds only a contiguous, aligned bias, and only to a row-major d")

    scales: list[Scale | None] = [None, None]
    if spec.a_scale or spec.b_scale:
        layouts = scale_layouts(spec)
        if layouts is None:
            return Refusal("it scales only fp8, by tensor, by row and column, or in 128-wide blocks")
        if not (same_scales(layouts[0].operand, spec.left) and same_scales(layouts[1].operand, spec.right)):
            return Refusal(f"it reads {layouts[0].mode} and {layouts[1].mode} scales only in its own float32 layout")
        scales = [
            operand.scale and Scale(slot + 1, mode, operand.scale.strides[0] if spec.batch_shape else 0)
            for slot, (operand, mode) in zip((A, B), layouts, strict=True)
        ]
    a_scale, b_scale = reversed(scales) if swapped else scales

    if spec.out_factor != 1 and (spec.bias or spec.activation):
        return Refusal("it cannot scale by a number after a bias or an activation")
    if spec.out_scale and not (spec.d.dtype in FP8 and spec.out_scale.dtype == "float32"):
        return Refusal("it applies out_scale only to fp8 results, and only from a float32")
    alpha, beta = spec.alpha * spec.out_factor, spec.beta * spec.out_factor
    if not alpha or (spec.c and not beta):
        return Refusal("it skips an operand that is scaled by 0, which would hide a NaN in it")
    d_scale = OUT_SCALE if spec.out_scale else None
    return BlasCall(spec.batch, a, b, c, d, alpha, beta, a_scale, b_scale, bias, spec.activation, d_scale)


def stored_matrix(
    slot: int,
    dtype: str,
    shape: tuple[int, int],
    transposed: bool = False,
    ld: int | None = None,
    batch_stride: int | None = None,
) -> Matrix:
    """The matrix that a call uses as one of `shape`. It is packed where a stride is not given."""
    rows, cols = reversed(shape) if transposed else shape
    ld = ld or rows
    if ld < rows and cols > 1:
        raise InvalidProblem(f"a matrix of {rows} rows has a leading dimension of only {ld}")
    step = ld * cols if batch_stride is None else batch_stride
    return Matrix(slot, dtype, rows, cols, ld, step, FULL_ALIGNMENT, transposed)


def _as_used(matrix: Matrix, batch: int) -> ArraySpec:
    """`op(matrix)`, with a batch axis unless there is one matrix."""
    first = int(batch == 1)
    shape, strides = (batch, matrix.rows, matrix.cols), (matrix.batch_stride, 1, matrix.ld)
    array = ArraySpec.strided(matrix.dtype, shape[first:], strides[first:], matrix.alignment)
    return array.T if matrix.transposed else array


def with_vendor_scales(spec: GemmSpec) -> GemmSpec:
    """`spec` with its scales laid out as a caller of the vendor libraries has them, if those take such scales."""
    layouts = scale_layouts(spec) if spec.a_scale and spec.b_scale else None
    if layouts is None:
        return spec
    for role, (operand, _) in zip("ab", layouts, strict=True):
        if simplest_block(operand.block, operand.values.shape) == getattr(spec, f"{role}_block"):
            spec = spec.replace(**{f"{role}_scale": operand.scale})
    return spec


def spec_of(call: BlasCall, precision: str = "full") -> GemmSpec:
    """The inverse of `blas_call`: the spec, with a row-major d, that a call computes. Slots are ignored."""
    swapped = not call.d.transposed
    matrices = {"a": call.b, "b": call.a} if swapped else {"a": call.a, "b": call.b}
    scales = (call.b_scale, call.a_scale) if swapped else (call.a_scale, call.b_scale)
    arrays = {}
    for role, matrix in (matrices | {"c": call.c if call.beta else None, "d": call.d}).items():
        if matrix:
            used = _as_used(matrix, call.batch)
            arrays[role] = used.T if swapped else used
    (m, k), n = arrays["a"].shape[-2:], arrays["b"].shape[-1]
    if arrays["b"].shape[-2] != k or any(arrays[role].shape[-2:] != (m, n) for role in arrays.keys() & {"c", "d"}):
        raise InvalidProblem("the sizes of its matrices do not make a product")
    if call.bias and not swapped:
        raise InvalidProblem("its bias has one value for each row of a row-major result")

    # As text, each array goes through the checks of a spec that a user writes.
    fields: dict[str, Any] = {
        role: array.dtype if array.dtype in FOUR_BIT else f"{array.dtype}:{','.join(map(str, array.strides))}"
        for role, array in arrays.items()
    }
    for role, scale, order in zip("ab", scales, (1, -1), strict=True):
        fields[f"{role}_block"] = scale and _SCALE_MODES[scale.mode][::order]
        if scale and scale.mode == "scalar" and call.batch > 1:
            fields[f"{role}_scale"] = "float32:0,0,0"
    fields |= {"bias": call.bias and call.bias.dtype, "out_scale": None if call.d_scale_slot is None else "float32"}
    fields |= {"alpha": call.alpha, "beta": call.beta, "activation": call.activation, "precision": precision}
    return with_vendor_scales(GemmSpec(m, n, k, batch=call.batch, **fields))
