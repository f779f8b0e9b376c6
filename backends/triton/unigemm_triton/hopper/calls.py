"""The calls of the Hopper kernels for given layouts. Making and compiling one needs no GPU."""

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import FULL_ALIGNMENT, ArraySpec, OperandSpec, ceil_div, round_up
from unigemm.spec import A_SCALE, BIAS, A, B, D
from unigemm_triton.arguments import Arguments, real, triton_type
from unigemm_triton.hopper.kernels import Constants, product, repack
from unigemm_triton.hopper.kernels.results import Target
from unigemm_triton.hopper.kernels.ring import Work
from unigemm_triton.hopper.schedule import Schedule
from unigemm_triton.hopper.support import FLOATS
from unigemm_triton.hopper.variants import STEP, TILE_COLUMNS, Record
from unigemm_triton.launching import KernelCall, Number, Pointer
from unigemm_triton.tensor_map import TensorMap

_REPACKED_TILES = 4  # by one block of threads


def _tensor_map(slot: int, array: ArraySpec, box_rows: int) -> TensorMap:
    rows, cols = array.shape
    row_bytes = array.strides[0] * array.itemsize or round_up(cols * array.itemsize, FULL_ALIGNMENT)
    return TensorMap(slot, array.itemsize, rows, cols, row_bytes, box_rows)


def product_call(spec: GemmSpec, schedule: Schedule) -> KernelCall:
    """The product. No size, stride or alignment is compiled in."""
    variant, token_blocks, height, column_blocks, share, extra, blocks, _ = schedule
    a_map = _tensor_map(A, spec.a, height // variant.sharers)
    d_map = _tensor_map(D, spec.d, height) if variant.staged else a_map
    weights, d, token_scale, bias = (Pointer(slot, "u8", 1) for slot in (B, D, A_SCALE, BIAS))
    row_bytes = Number(spec.d.strides[0] * spec.d.itemsize, "i32")
    target = Target(d, row_bytes, token_scale, bias, real(spec.alpha, "float32"))
    counts = spec.m, spec.n, spec.k, token_blocks, height, column_blocks, share, extra
    work = Work(*(Number(count, "i32") for count in counts))
    options = {"num_warps": variant.warps, "maxnreg": variant.registers, "launch_pdl": True}
    arguments = a_map, d_map, weights, target, work, Constants(variant)
    return KernelCall(product.int4_product, arguments, blocks, options, variant.shared_bytes, variant.cluster)


def _matrix(array: ArraySpec) -> ArraySpec:
    """The one matrix that serves all of an array's batch."""
    return array._replace(shape=array.shape[-2:], strides=array.strides[-2:])


def repack_call(weights: OperandSpec, record: Record, hardware: Hardware, *, packs: bool) -> KernelCall:
    """`Packing.pack` or `Packing.unpack`. The records are the only array of the packing."""
    values, scale, zero = weights.arrays
    portable = OperandSpec(_matrix(values), scale and _matrix(scale), zero and _matrix(zero), weights.block).T
    arguments, (n, k) = Arguments(hardware, portable.arrays), portable.values.shape
    grid = portable.scale or portable.zero or portable.values
    scale_dtype = next(name for name, ptx_name in FLOATS.items() if ptx_name == record.scale)
    return KernelCall(
        repack.pack if packs else repack.unpack,
        (
            arguments.operand(0 if packs else 3, portable, written=not packs),
            Pointer(3 if packs else 0, "u8"),
            tuple(arguments.integer(size) for size in (n, k)),
            tuple(arguments.integer(size) for size in grid.shape),
            Constants(record),
            triton_type(scale_dtype),
            _REPACKED_TILES,
        ),
        ceil_div(n, _REPACKED_TILES * TILE_COLUMNS) * ceil_div(k, STEP),
        {"num_warps": 4},
    )
