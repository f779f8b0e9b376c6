"""Chooses how the kernel divides a product: of a few shapes of block, those that a model of its time finds quickest."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import FULL_ALIGNMENT, ceil_div, round_up
from unigemm_triton.hopper.support import matrix_count, packed_bytes, suits_copy_engine
from unigemm_triton.hopper.variants import FRAGMENT_TOKENS, STEP, TILE_COLUMNS, Formats, Shape, Variant

# (tiles, strips, ways) for single warps: blocks from 1 to 16 tiles wide, so that any n fills the multiprocessors.
_WARP_BLOCKS = (1, 1, 8), (1, 2, 4), (1, 3, 4), (2, 2, 4), (3, 2, 4), (2, 4, 2), (2, 8, 1)
# Clusters do not span the GPU's groups of multiprocessors, so large ones leave some idle.
_REACH = {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.85}
_MOST_OVERLAPPED_BLOCKS = 4  # of tokens; with more, blocks that have a whole multiprocessor were quicker

# Measured on an H100. They only rank shapes; the kernel is right with any.
_START_US = 0.5
_ALONE_US = 0.9  # more, where a block cannot start until the previous kernel's has left
_WAVE_US = 0.85
_CLUSTER_US = {1: 0.0, 2: 0.25, 4: 0.5, 8: 0.9}
_PARKED_US_PER_KIB = {False: 0.012, True: 0.033}  # by whether the sums cross to another block
_LEAST_STEP_NS = 73.0
_L2_BYTES_PER_NS = 97.0  # for each multiprocessor
_MEMORY_EFFICIENCY = 0.91
_OVERLAP = 4.7  # the norm that blends time for memory with time for arithmetic


class Schedule(NamedTuple):
    """A variant of the kernel, and how it covers a product. `kernels.items.Work` describes the counts."""

    variant: Variant
    token_blocks: int
    height: int
    column_blocks: int
    share: int
    extra: int
    blocks: int
    time_us: float


def _few_token_shapes(tokens: int) -> Iterator[Shape]:
    for split in (1, 2):
        if tokens <= 16:
            yield from (Shape(False, tokens, *block, split) for block in _WARP_BLOCKS)
        yield from (Shape(True, tokens, tiles, 8, 1, split) for tiles in (1, 2))
    yield from (Shape(True, tokens, 1, 4, 2, split) for split in _REACH)


def _many_token_shapes(tokens: int, staged: bool) -> Iterator[Shape]:
    if tokens <= 128:
        for split in (1, 2, 4, 8) if tokens <= 64 else (1, 2, 4):
            yield Shape(True, tokens, 1, 4, 2, split)
        yield Shape(True, tokens, 1, 8, 1, 2)
    if tokens <= 64:
        yield Shape(True, tokens, 1, 8, 1)
        return
    for strips in (8, 12) if tokens <= 128 else (8,):
        for sharers in (2, 1) if tokens >= 128 else (1,):
            yield Shape(True, tokens, 1, strips, 1, sharers=sharers, staged=staged)


def _variant(shape: Shape, formats: Formats) -> Variant:
    """The kernel for a shape, with the options that were quicker for it."""
    plain = Variant(**vars(shape), **vars(formats))
    fp8 = plain.a_bytes == 1
    overlaps = shape.split <= 2 and shape.tokens <= (64 if fp8 else 32)
    # Promoting fp8 sums takes so long that warpgroups fall into step, and leave the tensor cores idle together.
    wide = shape.strips * shape.tokens > 8 * 128
    alone = shape.tokens == 128 and shape.parts == shape.sharers == 1 and plain.scaling == "group"
    return dataclasses.replace(plain, resident=1 + overlaps, ordered=fp8 and plain.promoted and (wide or alone))


def variants_for(spec: GemmSpec, formats: Formats) -> list[Variant]:
    """The kernels that may serve `spec`. All values of m together draw on one fixed set."""
    if spec.offsets:
        shapes = [Shape(True, 192 if spec.a.itemsize == 1 else 128, 1, 8, 1, grouped=True)]
    elif spec.m <= 32:
        shapes = list(_few_token_shapes(max(FRAGMENT_TOKENS, 1 << (spec.m - 1).bit_length())))
    else:
        whole_vectors = spec.d.itemsize == 2 and 2 * spec.n % FULL_ALIGNMENT == 0
        staged = whole_vectors and not spec.batch_shape and suits_copy_engine(spec.d)
        shapes = [Shape(True, 32, 1, 4, 2, split) for split in _REACH]
        for tokens in (64, 96, 128, 192):
            shapes += _many_token_shapes(tokens, staged) if tokens < 2 * spec.m else ()
    variants = (_variant(shape, formats) for shape in shapes)
    return [variant for variant in variants if variant.stages > max(2, variant.ways)]


def _four_tiles_ns(variant: Variant, tokens: int) -> float:
    """How long a multiprocessor takes to multiply four records."""
    if not variant.warpgroups:
        return (70 + 3.9 * tokens) * (1.15 if variant.multipliers == 12 else 1)
    extra_groups = (variant.record.groups - 1) * variant.promoted * (8 + 0.27 * tokens)
    if variant.a_bytes == 1:
        return extra_groups + max(74 + 1.18 * tokens, 1.62 * tokens)
    return extra_groups + max(116 + 1.72 * tokens, 2.52 * tokens)


def _with_memory_us(waves_us: float, matrices: int, spec: GemmSpec, variant: Variant, hardware: Hardware) -> float:
    """The time of the waves, blended with that which memory takes for so many matrices of weights."""
    memory_us = matrices * packed_bytes(spec.n, spec.k, variant.record) / (hardware.bytes_per_us * _MEMORY_EFFICIENCY)
    return math.pow((_START_US + waves_us) ** _OVERLAP + memory_us**_OVERLAP, 1 / _OVERLAP)


def _estimate_us(spec: GemmSpec, schedule: Schedule, waves: int, hardware: Hardware) -> float:
    """Waves of items, whose steps arithmetic or L2 limits, blended with the time that memory takes for the weights."""
    variant, token_blocks, height, column_blocks, share, extra, _, _ = schedule
    step_bytes = height * STEP * variant.a_bytes / variant.sharers + (share + (extra > 0)) * variant.record.nbytes
    busy = token_blocks * column_blocks * variant.split / (waves * hardware.units)
    # L2 is quicker where many blocks read the same tokens at once.
    l2_ns = step_bytes * busy / (_L2_BYTES_PER_NS * min(1, max(column_blocks, 8) / 64) ** (1 / 3))
    step_ns = max(_LEAST_STEP_NS, _four_tiles_ns(variant, variant.tokens) * variant.block_tiles / 4, l2_ns)
    wave_us = ceil_div(spec.k, STEP * variant.split) * step_ns / 1000 + _WAVE_US + _CLUSTER_US[variant.split]
    if variant.parts > 1:
        wave_us += variant.multipliers * variant.parked_bytes / 1024 * _PARKED_US_PER_KIB[variant.split > 1]
    blended = _with_memory_us(waves * wave_us, matrix_count(spec.right), spec, variant, hardware)
    starts = waves if variant.parts > 1 else 1
    return blended + _ALONE_US * starts * (variant.resident == 1)


def _grouped_schedule(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Schedule:
    """The groups' sizes are not known here, so the count of blocks is a bound, and the time that of usual sizes."""
    column_blocks = ceil_div(spec.n, TILE_COLUMNS * variant.block_tiles)
    used = min(spec.groups, spec.m)
    most, usual = (
        1 + used + spec.m // variant.tokens,
        max(used + spec.m // variant.tokens // 2, spec.m // variant.tokens + 1),
    )
    step_ns = _four_tiles_ns(variant, spec.m // usual + variant.box_tokens) * variant.block_tiles / 4
    wave_us = ceil_div(spec.k, STEP) * step_ns / 1000 + _WAVE_US
    time_us = _with_memory_us(ceil_div(usual * column_blocks, hardware.units) * wave_us, used, spec, variant, hardware)
    blocks = min(most * column_blocks, hardware.units)
    return Schedule(variant, most, variant.box_tokens, column_blocks, variant.block_tiles, 0, blocks, time_us)


def schedule_for(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Schedule | None:
    """How `variant` covers `spec` and how long that takes, or None if it does not suit it."""
    if variant.grouped:
        return _grouped_schedule(spec, variant, hardware)
    tiles, steps = ceil_div(spec.n, TILE_COLUMNS), ceil_div(spec.k, STEP)
    token_blocks, column_blocks = ceil_div(spec.m, variant.tokens), ceil_div(tiles, variant.block_tiles)
    height = round_up(ceil_div(spec.m, token_blocks), 16 if variant.sharers > 1 else 1)
    token_blocks *= spec.batch
    at_once = int(hardware.units * _REACH[variant.split]) // variant.cluster * variant.sharers
    if not at_once or variant.split > steps:
        return None
    waves = ceil_div(token_blocks * column_blocks, at_once)
    if (variant.split > 2 and waves > 1) or (variant.resident > 1 and spec.m > _MOST_OVERLAPPED_BLOCKS * height):
        return None
    if variant.sharers > 1 and (column_blocks % variant.sharers or waves == 1 or token_blocks == 1):
        return None
    if variant.staged or variant.sharers > 1:
        share, extra = variant.block_tiles, 0
    else:  # narrower blocks take no longer, and have every multiprocessor read memory
        column_blocks = min(tiles, waves * at_once // token_blocks)
        share, extra = divmod(tiles, column_blocks)
    busy = token_blocks * column_blocks * variant.split
    blocks = busy if variant.parts > 1 else min(busy, at_once)
    if variant.resident > 1:
        # Idle blocks hold the places that are left. The next kernel would otherwise put two of its blocks in them.
        blocks = max(blocks, at_once * variant.split)
    schedule = Schedule(variant, token_blocks, height, column_blocks, share, extra, blocks, 0.0)
    return schedule._replace(time_us=_estimate_us(spec, schedule, waves, hardware))


def schedules(spec: GemmSpec, formats: Formats, hardware: Hardware) -> list[Schedule]:
    """Every way to run `spec`, the quickest first."""
    found = (schedule_for(spec, variant, hardware) for variant in variants_for(spec, formats))
    return sorted((schedule for schedule in found if schedule), key=lambda schedule: schedule.time_us)
