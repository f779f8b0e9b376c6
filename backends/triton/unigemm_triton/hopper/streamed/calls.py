"""The call of the kernel for given layouts. Making and compiling one needs no GPU."""

from unigemm import GemmSpec
from unigemm.layout import ArraySpec, ceil_div, round_up
from unigemm.spec import A_SCALE, B_SCALE, BIAS, OFFSETS, A, B, D
from unigemm_triton.arguments import real
from unigemm_triton.hopper.calls import counts, tensor_map
from unigemm_triton.hopper.kernels import Constants
from unigemm_triton.hopper.streamed.estimates import cacheable
from unigemm_triton.hopper.streamed.kernels import product
from unigemm_triton.hopper.streamed.kernels.items import Work
from unigemm_triton.hopper.streamed.kernels.prefetch import Head
from unigemm_triton.hopper.streamed.kernels.results import Target, Vector
from unigemm_triton.hopper.streamed.kernels.ring import Ring
from unigemm_triton.hopper.streamed.schedule import Schedule, stages_for, weight_box_bytes
from unigemm_triton.hopper.streamed.support import weight_lines
from unigemm_triton.hopper.streamed.variants import plain_height
from unigemm_triton.hopper.support import as_one_matrix
from unigemm_triton.launching import KernelCall, Number, Pointer

# By each block: about what memory delivers in the pause between two kernels, but little of a short product.
_PREFETCHED_BYTES, _PREFETCHED_SHARE = 32 << 10, 0.25


def _vector(slot: int, array: ArraySpec | None, axis: int) -> Vector:
    """The numbers along one of an array's last two axes."""
    strides = [stride * array.itemsize for stride in (0, *array.strides)] if array else [0] * 3
    return Vector(Pointer(slot, "u8", 1), Number(strides[axis], "i64"), Number(strides[-3], "i64"))


def _target(spec: GemmSpec) -> Target:
    d, row_bytes = Pointer(D, "u8", 1), Number(spec.d.strides[0] * spec.d.itemsize, "i64")
    scales = _vector(A_SCALE, spec.a_scale, -2), _vector(B_SCALE, spec.b_scale, -1)
    return Target(d, row_bytes, *scales, _vector(BIAS, spec.bias, -1), real(spec.alpha, "float32"))


def _work(spec: GemmSpec, schedule: Schedule) -> Work:
    variant, items, column_blocks, width, _, _ = schedule
    share, wide_blocks = divmod(spec.n, column_blocks) if variant.any_width else (width, 0)
    sizes = spec.m, spec.n, ceil_div(spec.k, variant.depth), items, column_blocks, share, column_blocks - wide_blocks
    return Work._make((*counts(*sizes, spec.groups), Pointer(OFFSETS, "u8", 1)))


def _head(spec: GemmSpec, schedule: Schedule, weights: ArraySpec) -> Head:
    variant = schedule.variant
    depth = min(_PREFETCHED_BYTES / (schedule.width * variant.itemsize), _PREFETCHED_SHARE * spec.k / variant.split)
    line_bytes = Number(weights.strides[0] * weights.itemsize, "i64")
    return Head(Pointer(B, "u8", 1), line_bytes, *counts(spec.k, round_up(int(depth), variant.box_depth)))


def product_call(spec: GemmSpec, schedule: Schedule) -> KernelCall:
    """The product. No size, stride or alignment is compiled in."""
    variant, width, lines = schedule.variant, schedule.width, weight_lines(spec, schedule.variant.row_major)
    weights = as_one_matrix(lines)
    weight_rows = variant.box_depth if variant.row_major else width
    if variant.grouped:
        token_rows, group_rows = min(spec.m, variant.copied_tokens), lines.strides[0] // max(weights.strides[0], 1)
    else:
        token_rows, group_rows = plain_height(spec.m, variant), 0
    layout = stages_for(variant, width), weight_box_bytes(width), weight_rows, token_rows, group_rows
    ring = Ring(*counts(*layout, cacheable(spec)))
    maps = tensor_map(A, spec.a, token_rows), tensor_map(B, weights, weight_rows)
    arguments = *maps, _target(spec), _work(spec, schedule), ring, _head(spec, schedule, weights), Constants(variant)
    options = {"num_warps": variant.warps, "maxnreg": variant.registers, "launch_pdl": True}
    return KernelCall(
        product.streamed_product, arguments, schedule.blocks, options, variant.shared_bytes, variant.split
    )
