"""The calls of the dense kernels for given layouts. Making and compiling one needs no GPU."""

from collections.abc import Iterator, Sequence

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import WHOLE, ArraySpec, OperandSpec, ceil_div
from unigemm.spec import A_SCALE, B_SCALE, BIAS, WORKSPACE, A, B, C, D
from unigemm_triton import calls as portable
from unigemm_triton.arguments import Arguments, real
from unigemm_triton.hopper.calls import counts, tensor_map
from unigemm_triton.hopper.dense.kernels import parts, product
from unigemm_triton.hopper.dense.kernels.arrays import Arrays, Strided
from unigemm_triton.hopper.dense.kernels.items import Divisor, Work
from unigemm_triton.hopper.dense.panels import Panels, Split, split_of
from unigemm_triton.hopper.dense.variants import BOX_ROWS, STRIP_ROWS, Variant, item_grid
from unigemm_triton.hopper.kernels import Constants
from unigemm_triton.hopper.support import as_one_matrix
from unigemm_triton.launching import YIELDING, KernelCall, Number, Pointer
from unigemm_triton.tensor_map import TensorMap
from unigemm_triton.tiles import Tile

Places = list[tuple[int, int]]  # as `chain` takes them

_FLAG = WORKSPACE, 0
_BAND_ROWS = 2048
_NATIVE_TILE = Tile("float32", 128, 64, 16, 1, 4, 3)
# Lines, depth and warps, by the number of parts and by whether the lines run across the source.
_SPLIT_TILES = {(2, False): (2, 2048, 4), (2, True): (16, 256, 8), (3, False): (4, 512, 4), (3, True): (64, 64, 4)}


def _lines_apart(lines: ArraySpec) -> int:
    """From one matrix of a batch to the next, when they are read as one."""
    return lines.strides[0] // as_one_matrix(lines).strides[0] if any(lines.strides[:-2]) else 0


def _operand_maps(slot: int, lines: ArraySpec) -> tuple[TensorMap, ...]:
    """One for whole boxes, and one for a matrix's last."""
    heights = BOX_ROWS, (lines.shape[-2] - 1) % BOX_ROWS + 1
    return tuple(tensor_map(slot, as_one_matrix(lines), height) for height in heights)


def _strided(slot: int, array: ArraySpec | None) -> Strided | None:
    if array is None:
        return None
    strides = (0, *array.strides)[-3:]
    return Strided(Pointer(slot, "u8", 1), *(Number(stride * array.itemsize, "i64") for stride in strides))


def _work(spec: GemmSpec, variant: Variant) -> Work:
    down, across = item_grid(spec, variant)
    band = ceil_div(down, ceil_div(down, _BAND_ROWS // variant.height))
    sizes = spec.m, spec.n, ceil_div(spec.k, variant.step), spec.batch * down * across
    divisors = down * across, band * across, band, (down - 1) % band + 1
    return Work(
        *counts(*sizes),
        *(Divisor(Number(number, "i32"), Number(2**62 // number + 1, "i64")) for number in divisors),
        *counts((down - 1) // band, _lines_apart(spec.a), _lines_apart(spec.b.T)),
    )


def _product_call(spec: GemmSpec, variant: Variant, hardware: Hardware) -> KernelCall:
    """The product of fp8 operands, or of parts. No size, stride or alignment is compiled in."""
    maps = _operand_maps(A, spec.a) + _operand_maps(B, spec.b.T)
    d_map = tensor_map(D, spec.d, STRIP_ROWS) if variant.staged else maps[0]
    slots = {A_SCALE: spec.a_scale, B_SCALE: spec.right.T.scale, C: spec.c, BIAS: spec.bias, D: spec.d}
    alpha = None if spec.alpha == 1 else real(spec.alpha, "float32")
    arrays = Arrays._make([*map(_strided, slots, slots.values()), alpha, real(spec.beta, "float32")])
    work = _work(spec, variant)
    return KernelCall(
        product.dense_product,
        ((*maps, d_map), arrays, work, Pointer(WORKSPACE, "i32"), Constants(variant)),
        min(work.items.value, hardware.units // variant.sharers) * variant.sharers,
        {"num_warps": variant.warps, "maxnreg": variant.registers, "launch_pdl": True, YIELDING: variant.ordered},
        variant.shared_bytes,
        variant.sharers,
    )


def _split_call(split: Split, hardware: Hardware) -> KernelCall:
    """Splits lines in two if they get scales, and else in three. Pointers: source, parts, scales, flag."""
    source, scales = split.source, split.scales
    arguments = Arguments(hardware, [source, split.parts])
    lines, depth, warps = _SPLIT_TILES[2 if scales else 3, source.column_major]
    kernel, blocks = parts.split_in_three, portable.tile_count(source.shape, lines, depth)
    matrices = [arguments.matrix(0, source), arguments.matrix(1, split.parts)]
    if scales:
        kernel, blocks = parts.split_in_two, portable.tile_count(scales.shape, lines, 1)
        matrices.append(arguments.matrix(2, scales))
    sizes = arguments.batch_shape(source.shape), portable.sizes(arguments, source)
    passed = *matrices, Pointer(3, "i32"), *sizes, lines, depth, arguments.wide
    return KernelCall(kernel, passed, blocks, {"num_warps": warps, "launch_pdl": True})


def _if_unfit(calls: Sequence[KernelCall], places: Places) -> tuple[KernelCall, Places]:
    """One launch for independent calls of a kernel, which does nothing unless the flag is raised."""
    blocks, arguments = [call.blocks for call in calls], tuple(call.arguments for call in calls)
    passed = Pointer(len(places), "i32"), calls[0].kernel, tuple(counts(*blocks)), arguments
    return KernelCall(parts.if_unfit, passed, max(blocks), calls[0].options), [*places, _FLAG]


def _native_calls(
    panel: GemmSpec, places: Places, a: Split, b: Split, hardware: Hardware
) -> Iterator[tuple[KernelCall, Places]]:
    """The portable kernel is slow on operands that are contiguous along k, so copies take the place of their parts."""
    copies, places = [], places.copy()
    copy_places: Places = []
    for slot, split in (A, a), (B, b):
        if not split.source.column_major:
            lines = ArraySpec.dense("float32", split.source.shape, column_major=True)
            copies.append(portable.convert_call(OperandSpec(split.source), lines, 1.0, hardware, slot=len(copy_places)))
            copy_places += [places[slot]] * 3 + [(WORKSPACE, split.parts_at)]
            places[slot] = copy_places[-1]
            role, copy = ("a", lines) if slot == A else ("b", lines.T)
            panel = panel.replace(**{role: copy.broadcast_to(panel.arrays[role].shape)})
    if copies:
        yield _if_unfit(copies, copy_places)
    yield _if_unfit([portable.product_call(panel.replace(precision="full"), _NATIVE_TILE, hardware)], places)


def _float32_calls(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Iterator[tuple[KernelCall, Places]]:
    panels = Panels(spec, variant)
    lower_flag = portable.spread_call(None, WHOLE, ArraySpec.dense("float32", (1, 1)), 0.0, hardware)
    yield lower_flag, [_FLAG] * 4
    held: dict[int, tuple[int, Split]] = {}  # whose parts the workspace has, for a and for b
    for panel, offsets in panels:
        places = list(enumerate(offsets))
        a, b = split_of(panel.a, variant, panels.a.parts_at), split_of(panel.b.T, variant, panels.b.parts_at)
        in_parts = [*places, _FLAG]
        for slot, scale_slot, split in (A, A_SCALE, a), (B, B_SCALE, b):
            in_parts[slot], in_parts[scale_slot] = (WORKSPACE, split.parts_at), (WORKSPACE, split.scales_at)
            if held.get(slot) != (offsets[slot], split):
                held[slot] = offsets[slot], split
                yield _split_call(split, hardware), [places[slot], in_parts[slot], in_parts[scale_slot], _FLAG]
        narrow = panel.replace(a=a.parts, a_scale=a.scales, b=b.parts.T, b_scale=b.scales and b.scales.T)
        yield _product_call(narrow, variant, hardware), in_parts
        yield from _native_calls(panel, places, a, b, hardware)


def calls_for(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Iterator[tuple[KernelCall, Places]]:
    """The calls that make up a product, each with the places of its pointers."""
    if variant.parts > 1:
        yield from _float32_calls(spec, variant, hardware)
    else:
        yield _product_call(spec, variant, hardware), [(slot, 0) for slot in range(WORKSPACE + 1)]
