"""Chooses the portable product kernel's tile for a spec, and estimates its time."""

import math
from typing import NamedTuple

from unigemm import GemmSpec, Refusal
from unigemm.device import Hardware
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.layout import PORTABLE, ceil_div

_LAUNCH_US = 2.3
_STEP_US = 0.15  # of one trip through the k loop, however little it does
_MEMORY_EFFICIENCY = 0.55
_MATH_EFFICIENCY = {"dense": 0.45, "decoded": 0.3}
_UNALIGNED_SLOWDOWN = 4.0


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


def _bucket(size: int, least: int, most: int) -> int:
    return min(most, max(least, 1 << (size - 1).bit_length()))


def choose(spec: GemmSpec, hardware: Hardware) -> Tile | Refusal:
    """The tile for `spec`, or why the kernel cannot take it. Only a few sizes of m get tiles of their own."""
    packed = spec.b.dtype in FOUR_BIT
    if packed and spec.packing not in (None, PORTABLE):
        return Refusal(f"the portable kernel does not read the {spec.packing} packing")
    if not (spec.left.exact_codes and spec.right.exact_codes):
        return Refusal("it takes only integer zero points, and only of 4-bit weights")
    dtype = hardware.math_dtype(spec)
    if dtype == "float64" and not spec.a.dtype == spec.b.dtype == dtype:
        return Refusal("Triton cannot widen to float64 on the way into a matrix instruction")
    nvidia, few_rows = hardware.kind == "cuda", spec.m <= 32
    if dtype in FP8 and nvidia and few_rows:
        dtype = "float16"  # as fast while memory sets the pace, and cheaper to decode to
    width = DTYPES[dtype].bits // 8

    depth = {1: 128, 2: 128 if few_rows else 64, 4: 32, 8: 16}[width]
    along_k = (spec.a_block[1], spec.a_scale), (spec.b_block[0], spec.b_scale or spec.b_zero)
    groups = [extent for extent, grid in along_k if grid and extent > 0]
    depth = math.gcd(depth, *groups)
    # With less, Triton sums wrongly where an operand is widened on its way to the matrix units.
    if depth < 32 and groups:
        return Refusal("it needs each scale and zero point to cover a multiple of 32 of k")

    if packed and few_rows and nvidia and width <= 2:
        return Tile(dtype, _bucket(spec.m, 16, 32), 32, depth, 4, 4, 3)
    most = 128 if width <= 2 else 64
    small = spec.batch * spec.m * spec.n <= hardware.units * 32 * 32
    m = _bucket(spec.m, 16, 32 if small else most)
    n = 32 if small else most if spec.batch * ceil_div(spec.m, m) * ceil_div(spec.n, most) >= hardware.units else 64
    stage_bytes = (m + n) * depth * max(width, spec.a.itemsize, spec.b.itemsize)
    stages = max(1, min(4 if nvidia else 2, hardware.shared_bytes // stage_bytes - 1))
    return Tile(dtype, m, n, depth, 1, 8 if m * n >= 128 * 128 else 4, stages)


def estimate_us(spec: GemmSpec, tile: Tile, hardware: Hardware) -> float:
    """The kernel's time: whole waves of tiles, each limited by memory or by arithmetic."""
    tiles = spec.batch * ceil_div(spec.m, tile.m) * ceil_div(spec.n, tile.n)
    efficiency = _MATH_EFFICIENCY["dense" if spec.b.dtype == tile.math else "decoded"]
    tile_us = 2 * tile.m * tile.n * spec.k / (hardware.flops_per_us[tile.math] / hardware.units * efficiency)
    traffic_us = sum(array.nbytes for array in spec.arrays.values()) / (hardware.bytes_per_us * _MEMORY_EFFICIENCY)
    time = max(ceil_div(tiles, hardware.units) * tile_us, traffic_us)
    along_k = not spec.a.column_major and (spec.b.column_major or spec.n == 1)
    if not (spec.a.vectorizable and spec.b.vectorizable and (along_k or DTYPES[tile.math].bits > 8)):
        time *= _UNALIGNED_SLOWDOWN
    return _LAUNCH_US + time + _STEP_US * ceil_div(spec.k, tile.k * tile.slices)
