"""Chooses the portable product kernel's tile for a spec, and estimates its time."""

import math
from typing import NamedTuple

from unigemm import GemmSpec, Refusal
from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.layout import FULL_ALIGNMENT, PORTABLE, ceil_div, round_up
from unigemm.lowering.rewrites import HALVED

_FEW_ROWS = 32
_LAUNCH_US = 2.3
_STEP_US = 0.15  # of one trip through the k loop, however little it does
_MEMORY_EFFICIENCY = 0.55
_MATH_EFFICIENCY = {"dense": 0.45, "decoded": 0.3}
_LEAST_WAVE_US = 0.45  # of tiles that hold next to nothing
_LOST_OVERLAP_US = 0.5  # on Hopper, the next kernel starts early only after a single wave
_UNALIGNED_SLOWDOWN = {16: 1.0, 8: 1.3, 4: 3.0, 2: 4.0, 1: 4.0}  # by the bytes that one load can take

# A small 16-bit product is one wave of tiles that wait for memory, so it takes the smallest tile that makes one wave.
_SMALL_ROWS, _SMALL_COLUMNS = (16, 32, 64, 128), 64  # Hopper's matrix instruction takes 64 columns of b
_MOST_SHALLOW_K = 384  # up to which steps of 64 are quicker than steps of 128
# As (m, n, k, warps). Operands that load in narrow pieces need shallower tiles, or their addresses spill.
_NARROW_TILES = [(16, 32, 128, 4), (32, 64, 64, 4), (64, 64, 64, 8)]
_MOST_SMALL_BYTES = 3 << 20
# Its time on Hopper: to start, to store 64x64, and for 128 of k in 16 bits, by the tile's rows.
_SMALL_START_US, _SMALL_STORE_US = 1.2, 0.45
_SMALL_STEP_US = {16: 0.27, 32: 0.37, 64: 0.42, 128: 0.64}
_SMALL_SLOWDOWN = {16: 1.0, 8: 2.3, 4: 3.0, 2: 4.3, 1: 4.3}


class Tile(NamedTuple):
    """The work of one block of threads."""

    math: str  # the dtype that the matrix units multiply
    m: int
    n: int
    k: int  # one scale covers at least this much
    slices: int  # of k, which separate warps sum at the same time
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"portable {self.math} {self.m}x{self.n}x{self.k}" + (f" by {self.slices}" if self.slices > 1 else "")


# Native float32 is bound by reading shared memory, so a small product is spread thin, and a long k over slices.
# Each tile's time on Hopper for one step, and the share of it that each further block on a multiprocessor adds.
_FLOAT32_TILES = {
    Tile("float32", 4, 16, 16, 1, 2, 3): (0.15, 0.2),
    Tile("float32", 4, 16, 16, 8, 4, 3): (0.47, 0.85),
    Tile("float32", 4, 4, 16, 16, 4, 3): (0.31, 1.0),
    Tile("float32", 16, 16, 16, 1, 4, 4): (0.27, 0.85),
    Tile("float32", 32, 32, 32, 1, 4, 4): (1.33, 0.95),
}
_FLOAT32_START_US, _MOST_FLOAT32_WAVES = 1.1, 4


def _bucket(size: int, least: int, most: int) -> int:
    return min(most, max(least, 1 << (size - 1).bit_length()))


def row_tiles(spec: GemmSpec, height: int) -> int:
    """The most tiles that the rows can take. Each group starts a new one, as do the rows beyond the last."""
    started = min(spec.groups, spec.m - 1)
    return started + ceil_div(spec.m - started, height)


def _usual_rows(spec: GemmSpec) -> int:
    """The rows that one matrix of weights multiplies. Groups are uneven, so tiles are made for twice their mean."""
    return min(spec.m, ceil_div(2 * spec.m, spec.groups)) if spec.groups else spec.m


def choose(spec: GemmSpec, hardware: Hardware) -> Tile | Refusal:
    """The tile for `spec`, or why the kernel cannot take it. All sizes of m share a few tiles."""
    packed = spec.b.dtype in FOUR_BIT
    if packed and spec.packing not in (None, PORTABLE):
        return Refusal(f"the portable kernel does not read the {spec.packing} packing")
    if not (spec.left.exact_codes and spec.right.exact_codes):
        return Refusal("it takes only integer zero points, and only of 4-bit weights")
    dtype = hardware.math_dtype(spec)
    if dtype == "float64" and not spec.a.dtype == spec.b.dtype == dtype:
        return Refusal("Triton cannot widen to float64 on the way into a matrix instruction")
    rows = _usual_rows(spec)
    few_rows = rows <= _FEW_ROWS
    if hardware.kind == "hip":
        if packed and spec.a.dtype == HALVED[0] and HALVED[1] in hardware.fp8:
            # Taken as it is, it would be multiplied as float16, at half the rate.
            return Refusal(f"the fp8 instructions of {hardware.arch} take {HALVED[1]}")
        if dtype in FP8 and dtype != (hardware.fp8[0] if packed else spec.b.dtype):
            dtype = "float16"  # Triton 3.6 confuses two different fp8 types on CDNA, and cannot compile them for RDNA
    elif dtype in FP8 and few_rows:
        dtype = "float16"  # as fast while memory sets the pace, and cheaper to decode to
    width = DTYPES[dtype].bits // 8

    depth = {1: 128, 2: 128 if few_rows else 64, 4: 32, 8: 16}[width]
    along_k = (spec.a_block[1], spec.a_scale), (spec.b_block[0], spec.b_scale or spec.b_zero)
    groups = [extent for extent, grid in along_k if grid and extent > 0]
    depth = math.gcd(depth, *groups)
    # With less, Triton sums wrongly where an operand is widened on its way to the matrix units.
    if depth < 32 and groups:
        return Refusal("it needs each scale and zero point to cover a multiple of 32 of k")

    if packed and few_rows and width <= 2:
        side = _bucket(rows, 16, 32)
        if hardware.kind == "cuda":
            return Tile(dtype, side, side, depth, 4, 4, 4 if side == 16 else 3)
        if _is_cdna(hardware):
            # Each of a compute unit's four 64-wide waves takes a slice of k, with one matrix instruction's tile.
            return Tile(dtype, side, side, depth, 4, 4, 2)
    if hardware.kind == "cuda" and (tile := _small_tile(spec, hardware)):
        return tile
    most = 128 if width <= 2 else 64
    small = spec.batch * spec.m * spec.n <= hardware.units * 32 * 32
    m = _bucket(rows, 16, 32 if small else most)
    n = 32 if small else most if _tile_count(spec, m, most) >= hardware.units else 64
    n = _bucket(spec.n, 32, n)
    if packed and _is_cdna(hardware) and m == n == 128 and _suits_tall_tile(spec, hardware):
        m = 256
    stage_bytes = (m + n) * depth * max(width, spec.a.itemsize, spec.b.itemsize)
    if hardware.kind == "cuda":
        stages = max(1, min(4, hardware.shared_bytes // stage_bytes - 1))
    else:
        # The first stage is in registers. A third would leave no room in 64 KiB for a second workgroup.
        stages = 3 if hardware.shared_bytes > 64 << 10 and 2 * stage_bytes <= hardware.shared_bytes else 2
    return Tile(dtype, m, n, depth, 1, 8 if m * n >= 128 * 128 else 4, stages)


def _vector_bytes(spec: GemmSpec) -> int:
    return min(spec.a.vector_bytes, spec.b.vector_bytes)


def _is_plain(spec: GemmSpec) -> bool:
    """Whether the sums are of one type's values as they are, so that a tile may have any depth."""
    alike = spec.a.dtype == spec.b.dtype and spec.accumulator == "float32"
    return alike and not (spec.offsets or spec.scales_vary_along_k)


def is_plain_16_bit(spec: GemmSpec) -> bool:
    return _is_plain(spec) and spec.a.itemsize == 2


def _is_native_float32(spec: GemmSpec) -> bool:
    return _is_plain(spec) and spec.a.dtype == "float32" and spec.precision != "fast"


def _lies_along_k(spec: GemmSpec) -> bool:
    return not spec.a.column_major and (spec.b.column_major or spec.n == 1)


def _small_float32_us(spec: GemmSpec, hardware: Hardware) -> dict[Tile, float]:
    """The time of each tile that suits the product, if it is a small one in native float32, in lines, on Hopper."""
    if hardware.arch != "sm_90" or not _is_native_float32(spec) or _vector_bytes(spec) < spec.a.itemsize:
        return {}
    times = {}
    for tile, (step_us, crowding) in _FLOAT32_TILES.items():
        further = _waves(spec, tile, hardware) - 1
        # Across k, four columns are half of what one load fetches.
        if further < _MOST_FLOAT32_WAVES and (tile.n > 4 or _lies_along_k(spec)):
            steps_us = ceil_div(spec.k, tile.k * tile.slices) * step_us * (1 + crowding * further)
            times[tile] = _FLOAT32_START_US + max(further * _LEAST_WAVE_US + steps_us, _traffic_us(spec, hardware))
    return times


def _small_tile(spec: GemmSpec, hardware: Hardware) -> Tile | None:
    """The tile for a small, plain product, or one whose 16-bit operands load in narrow pieces."""
    if times := _small_float32_us(spec, hardware):
        return min(times, key=times.__getitem__)
    if not is_plain_16_bit(spec):
        return None
    if _vector_bytes(spec) < 8:
        return _narrow_tile(spec, hardware)
    m = next((rows for rows in _SMALL_ROWS if _tile_count(spec, rows, _SMALL_COLUMNS) <= hardware.units), None)
    if m is None:
        return None
    depth = 64 if spec.k <= _MOST_SHALLOW_K or m > 64 else 128
    # Loads run one step less ahead than there are stages, and one beyond k still takes time to set up.
    stages = min(4, max(1, ceil_div(spec.k, depth)) + 1)
    return _fit_stages(Tile(spec.a.dtype, m, _SMALL_COLUMNS, depth, 1, 4, stages), hardware)


def _narrow_tile(spec: GemmSpec, hardware: Hardware) -> Tile:
    # Where 32x64 would take most of the units, 64x64 is quicker, since it reads less from the cache.
    room = {(32, 64): hardware.units // 2} if spec.m > 32 else {}
    fitting = (shape for shape in _NARROW_TILES if _tile_count(spec, *shape[:2]) <= room.get(shape[:2], hardware.units))
    m, n, k, warps = next(fitting, _NARROW_TILES[0 if spec.m <= 16 else -1])
    return _fit_stages(Tile(spec.a.dtype, m, n, k, 1, warps, 3), hardware)


def _fit_stages(tile: Tile, hardware: Hardware) -> Tile:
    """The tile of plain operands, with no more stages than shared memory holds."""
    stage_bytes = (tile.m + tile.n) * tile.k * DTYPES[tile.math].bits // 8
    return tile._replace(stages=min(tile.stages, hardware.shared_bytes // stage_bytes))


def _is_cdna(hardware: Hardware) -> bool:
    """Whether it is one of AMD's cards with 64-wide waves."""
    return hardware.arch.startswith("gfx9")


def _tile_count(spec: GemmSpec, m: int, n: int) -> int:
    return spec.batch * row_tiles(spec, m) * ceil_div(spec.n, n)


def _waves(spec: GemmSpec, tile: Tile, hardware: Hardware) -> int:
    return ceil_div(_tile_count(spec, tile.m, tile.n), hardware.units)


def _traffic_us(spec: GemmSpec, hardware: Hardware) -> float:
    return spec.traffic_bytes / (hardware.bytes_per_us * _MEMORY_EFFICIENCY)


def _suits_tall_tile(spec: GemmSpec, hardware: Hardware) -> bool:
    """Eight 64-wide waves hold 256 rows, and so decode each weight half as often, if little else needs registers."""
    plain_rows = spec.a.vectorizable and not spec.a.column_major and spec.k % FULL_ALIGNMENT == 0
    spare_registers = plain_rows and not spec.scales_vary_along_k and spec.epilogue_dtype == "float32"
    return spare_registers and _usual_rows(spec) >= 256 and _tile_count(spec, 256, 128) >= hardware.units


def _small_us(spec: GemmSpec, tile: Tile, hardware: Hardware) -> float | None:
    """The time on Hopper, if the product is small and plain."""
    if not is_plain_16_bit(spec):
        return _small_float32_us(spec, hardware).get(tile)
    if _waves(spec, tile, hardware) != 1 or spec.traffic_bytes > _MOST_SMALL_BYTES:
        return None
    us_per_k = _SMALL_STEP_US[tile.m] / 128
    wide_us = us_per_k * round_up(spec.k, tile.k) + hardware.ideal_us(spec)
    # Narrow loads are slow enough to hide all else.
    steps_us = max(wide_us, us_per_k * spec.k * _SMALL_SLOWDOWN[_vector_bytes(spec)])
    return _SMALL_START_US + _SMALL_STORE_US * tile.m * tile.n / 64**2 + steps_us


def estimate_us(spec: GemmSpec, tile: Tile, hardware: Hardware) -> float:
    """The kernel's time: whole waves of tiles, each limited by memory or by arithmetic."""
    waves = _waves(spec, tile, hardware)
    hopper = hardware.arch == "sm_90"
    if hopper and (small_us := _small_us(spec, tile, hardware)):
        return small_us
    # The cost of decoding was measured on NVIDIA only, and is no reason to give up the fused kernel elsewhere.
    decoded = spec.b.dtype != tile.math and (hardware.kind == "cuda" or spec.b.dtype not in FOUR_BIT)
    efficiency = _MATH_EFFICIENCY["decoded" if decoded else "dense"]
    tile_us = 2 * tile.m * tile.n * spec.k / (hardware.flops_per_us[tile.math] / hardware.units * efficiency)
    time = max(waves * tile_us, _traffic_us(spec, hardware))
    time *= _UNALIGNED_SLOWDOWN[_vector_bytes(spec) if _lies_along_k(spec) or DTYPES[tile.math].bits > 8 else 1]
    launch_us = _LAUNCH_US + _LOST_OVERLAP_US * (hopper and waves > 1)
    return launch_us + max(time, (waves - 1) * _LEAST_WAVE_US) + _STEP_US * ceil_div(spec.k, tile.k * tile.slices)
