"""The calls of the portable kernels for given layouts. Making and compiling one needs no GPU."""

import math
from collections.abc import Sequence

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.layout import PACKED_K, ArraySpec, Block, OperandSpec, ceil_div, conversion_dtype
from unigemm.spec import BIAS, OFFSETS, OUT_SCALE, A, B, C, D
from unigemm_triton.arguments import Arguments, real, triton_type
from unigemm_triton.kernels import access, convert, groups, product
from unigemm_triton.launching import KernelCall, Number
from unigemm_triton.tiles import Tile, is_plain_16_bit, row_tiles

_TILE_ELEMENTS = 2048
_MOST_TINY_BYTES = 1 << 20  # of the tiles that all the blocks load


def elementwise_tile(written: ArraySpec, *read: ArraySpec | None) -> tuple[int, int]:
    """Rows and columns for a kernel that writes the row-major `written`: square if it must transpose."""
    if any(array and array.dtype in FOUR_BIT for array in read):
        return 32, PACKED_K
    cols = 64 if written.shape[-1] <= 128 or any(array and array.column_major for array in read) else 512
    return _TILE_ELEMENTS // cols, cols


def tile_count(shape: tuple[int, ...], rows: int, cols: int) -> int:
    """The tiles that cover a batch of matrices."""
    return math.prod(shape[:-2]) * ceil_div(shape[-2], rows) * ceil_div(shape[-1], cols)


def sizes(arguments: Arguments, array: ArraySpec, *others: ArraySpec | None) -> tuple[object, object]:
    """The rows and columns of `array`, which is accessed together with `others`."""
    by_column = any(other and other.column_major for other in (array, *others))
    return arguments.size(array.shape[-2], contiguous=by_column), arguments.size(array.shape[-1])


def overlapping(
    kernel: object, passed: tuple[object, ...], blocks: int, hardware: Hardware, *, wanted: bool = True, **options: int
) -> KernelCall:
    """The call of a kernel whose last argument is OVERLAP. On Hopper, it starts while the one before it still runs."""
    if wanted and hardware.arch == "sm_90":
        return KernelCall(kernel, (*passed, True), blocks, options | {"launch_pdl": True})
    return KernelCall(kernel, (*passed, False), blocks, options)


def _epilogue(arguments: Arguments, spec: GemmSpec, *, transposed: bool) -> product.Epilogue:
    d, c, bias = (array and (array.T if transposed else array) for array in (spec.d, spec.c, spec.bias))
    return product.Epilogue(
        d=arguments.matrix(D, d, written=True),
        alpha=real(spec.alpha, spec.epilogue_dtype),
        c=arguments.matrix(C, c),
        beta=c and real(spec.beta, spec.epilogue_dtype),
        bias=arguments.matrix(BIAS, bias),
        bias_block=(1, -1) if transposed else (-1, 1),
        activation=spec.activation,
        out_scale=arguments.matrix(OUT_SCALE, spec.out_scale),
        out_factor=None if spec.out_factor == 1 else real(spec.out_factor, spec.epilogue_dtype),
    )


def _admission(spec: GemmSpec, tile: Tile, blocks: int, hardware: Hardware) -> Number:
    """When a product lets the next kernel start.

    Blocks that start early crowd onto whichever multiprocessors have room, which can double a product's time. Tiny
    products only wait for memory, and do not mind. After one with a block for each at most, there is room everywhere.
    """
    if blocks > hardware.units:
        return Number(access.AT_END.value, "i32")
    tile_bytes = blocks * (tile.m + tile.n) * spec.k * spec.a.itemsize
    tiny = is_plain_16_bit(spec) and tile_bytes <= _MOST_TINY_BYTES
    return Number((access.AT_START if tiny else access.AFTER_PREVIOUS).value, "i32")


def product_call(spec: GemmSpec, tile: Tile, hardware: Hardware) -> KernelCall:
    """The fused product."""
    arguments = Arguments(hardware, spec.arrays.values())
    weights = tile.math
    if tile.math in FP8:
        weights = hardware.fp8[0] if spec.b.dtype in FOUR_BIT else spec.b.dtype
    sums = "int32" if tile.math == "int8" else spec.accumulator
    fast = spec.precision == "fast"
    along_m = any(array and array.column_major for array in (spec.a, spec.c, spec.d))
    blocks = spec.batch * row_tiles(spec, tile.m) * ceil_div(spec.n, tile.n)
    return overlapping(
        product.product,
        (
            arguments.operand(B, spec.right.T),
            arguments.operand(A, spec.left.T),
            _epilogue(arguments, spec, transposed=True),
            arguments.batch_shape(spec.d.shape),
            arguments.matrix(OFFSETS, spec.offsets),
            spec.offsets and (arguments.integer(spec.groups), arguments.integer(row_tiles(spec, tile.m))),
            *(arguments.size(spec.n), arguments.size(spec.m, contiguous=along_m), arguments.size(spec.k)),
            _admission(spec, tile, blocks, hardware),
            *(tile.n, tile.m, tile.k, tile.slices),
            *(triton_type(weights), triton_type(tile.math), triton_type(sums)),
            "tf32" if fast and tile.math == "float32" and hardware.kind == "cuda" else "ieee",
            fast,
            arguments.wide,
        ),
        blocks,
        hardware,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def epilogue_call(spec: GemmSpec, sums: ArraySpec, hardware: Hardware) -> KernelCall:
    """`Transforms.epilogue`."""
    arguments = Arguments(hardware, [sums, *spec.arrays.values()])
    tile = elementwise_tile(sums, spec.c, spec.d)
    left, right = (side._replace(zero=None) for side in (spec.left, spec.right))
    return overlapping(
        product.epilogue,
        (
            arguments.matrix(A, sums),
            arguments.operand(A, left, values=False),
            arguments.operand(B, right, values=False),
            _epilogue(arguments, spec, transposed=False),
            arguments.batch_shape(sums.shape),
            sizes(arguments, sums, spec.c, spec.d),
            *tile,
            arguments.wide,
        ),
        tile_count(sums.shape, *tile),
        hardware,
        num_warps=4,
    )


def keep_group_call(spec: GemmSpec, source: ArraySpec, group: int, hardware: Hardware) -> KernelCall:
    """`Transforms.keep_group`."""
    source, target = (array._replace(dtype=f"int{8 * array.itemsize}") for array in (source, spec.d))
    arguments, tile = Arguments(hardware, [source, spec.offsets, target]), elementwise_tile(source, target)
    matrices = (arguments.matrix(slot, array) for slot, array in enumerate((source, spec.offsets, target)))
    counts = arguments.integer(spec.groups), arguments.integer(group), sizes(arguments, source, target)
    passed = *matrices, *counts, *tile, arguments.wide
    return KernelCall(groups.keep_group, passed, tile_count(target.shape, *tile), {"num_warps": 4})


def convert_call(
    source: OperandSpec, target: ArraySpec, factor: float, hardware: Hardware, *, values: bool = True, slot: int = 0
) -> KernelCall:
    """`Transforms.convert`, on the pointers from `slot` on. Without `values`, it writes the scale of each element."""
    if source.values.dtype in FOUR_BIT or target.column_major:
        source, target = source.T, target.T
    arguments = Arguments(hardware, [*source.arrays, target])
    tile = elementwise_tile(target, source.values, target)
    return overlapping(
        convert.convert,
        (
            arguments.operand(slot, source, values=values),
            arguments.matrix(slot + 3, target, written=True),
            real(factor, conversion_dtype(source, target)),
            arguments.batch_shape(target.shape),
            sizes(arguments, source.values),
            sizes(arguments, target),
            *tile,
            arguments.wide,
        ),
        tile_count(target.shape, *tile),
        hardware,
        num_warps=4,
    )


def spread_call(
    source: ArraySpec | None, block: Block, target: ArraySpec, factor: float, hardware: Hardware
) -> KernelCall:
    """`Transforms.spread`, on the pointers of a conversion whose scale is `source`."""
    covered = [
        size if source is None or extent < 0 else min(size, extent * source.shape[axis])
        for axis, size, extent in zip((-2, -1), target.shape[-2:], block, strict=True)
    ]
    ones = ArraySpec.strided(target.dtype, (*target.shape[:-2], *covered), target.strides)
    return convert_call(OperandSpec(ones, source, None, block), target, factor, hardware, values=False)


def pack_call(codes: ArraySpec, target: ArraySpec, hardware: Hardware) -> KernelCall:
    """`Transforms.pack`."""
    codes, target = codes.T, target.T
    arguments = Arguments(hardware, [codes, target])
    tile = 32 if DTYPES[codes.dtype].bits <= 16 else 16, PACKED_K
    matrices = arguments.matrix(0, codes), arguments.matrix(1, target)
    passed = *matrices, arguments.batch_shape(codes.shape), sizes(arguments, codes), *tile, arguments.wide
    return KernelCall(convert.pack, passed, tile_count(codes.shape, *tile), {"num_warps": 4})


def unpack_call(
    data: ArraySpec, codes: ArraySpec, order: Sequence[int], flip: int, offset: int, hardware: Hardware
) -> KernelCall:
    """`Transforms.unpack`. The order is an argument, three bits to an element, so one kernel serves every format."""
    arguments = Arguments(hardware, [data, codes])
    places = sum(nibble << 3 * element for element, nibble in enumerate(order))
    pointers = arguments.matrix(0, data).pointer, arguments.matrix(1, codes).pointer
    numbers = map(arguments.integer, (codes.size, places, flip, offset))
    passed = *pointers, *numbers, _TILE_ELEMENTS, arguments.wide
    return KernelCall(convert.unpack, passed, ceil_div(codes.size, _TILE_ELEMENTS), {"num_warps": 4})
