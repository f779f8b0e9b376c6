"""The calls of the Hopper kernels for given layouts. Making and compiling one needs no GPU."""

from collections.abc import Iterator

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, OperandSpec, ceil_div, round_up
from unigemm.spec import A_SCALE, BIAS, OFFSETS, A, B, D
from unigemm_triton.arguments import Arguments, real, triton_type
from unigemm_triton.hopper.kernels import Constants, product, repack
from unigemm_triton.hopper.kernels.items import Axis, Work
from unigemm_triton.hopper.kernels.results import Target
from unigemm_triton.hopper.schedule import Schedule
from unigemm_triton.hopper.support import FLOATS, as_one_matrix, matrix_count, packed_bytes
from unigemm_triton.hopper.variants import STEP, TILE_COLUMNS, Record
from unigemm_triton.launching import YIELDING, KernelCall, Number, Pointer
from unigemm_triton.tensor_map import TensorMap

_REPACKED_TILES = 4  # by one block of threads


def counts(*values: int) -> list[Number]:
    """32-bit arguments."""
    return [Number(value, "i32") for value in values]


def tensor_map(slot: int, array: ArraySpec, box_rows: int) -> TensorMap:
    """The map of a matrix that suits the copy engine."""
    rows, cols = array.shape
    row_bytes = array.strides[0] * array.itemsize or round_up(cols * array.itemsize, FULL_ALIGNMENT)
    return TensorMap(slot, array.itemsize, rows, cols, row_bytes, box_rows)


def _axes(spec: GemmSpec, tokens: ArraySpec, record: Record) -> Iterator[Axis]:
    """The axes of the batch, or that of the groups. `tokens` is `a` as one matrix."""
    matrix_codes, matrix_bytes = spec.n * round_up(spec.k, STEP), packed_bytes(spec.n, spec.k, record)
    for axis in reversed(range(len(spec.b.shape) - 2)):
        a, d, token_scale, bias = (
            array.strides[axis] * array.itemsize if array and len(array.shape) > 2 else 0
            for array in (spec.a, spec.d, spec.a_scale, spec.bias)
        )
        sizes = spec.b.shape[axis], a and a // (tokens.strides[0] * tokens.itemsize)
        distances = spec.b.strides[axis] // matrix_codes * matrix_bytes, d, token_scale, bias
        yield Axis(*counts(*sizes), *(Number(nbytes, "i64") for nbytes in distances))


def product_call(spec: GemmSpec, schedule: Schedule) -> KernelCall:
    """The product. No size, stride or alignment is compiled in."""
    variant, token_blocks, height, column_blocks, share, extra, blocks, _ = schedule
    tokens = as_one_matrix(spec.a)
    a_map = tensor_map(A, tokens, height)
    d_map = tensor_map(D, spec.d, height) if variant.staged else a_map
    weights, d, token_scale, bias = (Pointer(slot, "u8", 1) for slot in (B, D, A_SCALE, BIAS))
    row_bytes = Number(spec.d.strides[-2] * spec.d.itemsize, "i32")
    target = Target(d, row_bytes, token_scale, bias, real(spec.alpha, "float32"))
    sizes = spec.m, spec.n, spec.k, token_blocks, height, column_blocks, share, extra
    axes, offsets = tuple(_axes(spec, tokens, variant.record)), spec.offsets and Pointer(OFFSETS, "u8", 1)
    work = Work._make([*counts(*sizes), axes, offsets])
    options = {"num_warps": variant.warps, "maxnreg": variant.registers, "launch_pdl": True, YIELDING: True}
    arguments = a_map, d_map, weights, target, work, Constants(variant)
    return KernelCall(product.int4_product, arguments, blocks, options, variant.shared_bytes, variant.split)


def repack_call(weights: OperandSpec, record: Record, hardware: Hardware, *, packs: bool) -> KernelCall:
    """`Packing.pack` or `Packing.unpack`. The records are the only array of the packing."""
    portable = weights._replace(packing=None).T
    arguments, (n, k) = Arguments(hardware, portable.arrays), portable.values.shape[-2:]
    grid = portable.scale or portable.zero or portable.values
    scale_dtype = next(name for name, ptx_name in FLOATS.items() if ptx_name == record.scale)
    return KernelCall(
        repack.pack if packs else repack.unpack,
        (
            arguments.operand(0 if packs else 3, portable, written=not packs),
            Pointer(3 if packs else 0, "u8"),
            arguments.batch_shape(portable.values.distinct_shape),
            tuple(arguments.integer(size) for size in (n, k)),
            tuple(arguments.integer(size) for size in grid.shape[-2:]),
            Constants(record),
            triton_type(scale_dtype),
            _REPACKED_TILES,
        ),
        matrix_count(weights) * ceil_div(n, _REPACKED_TILES * TILE_COLUMNS) * ceil_div(k, STEP),
        {"num_warps": 4},
    )
