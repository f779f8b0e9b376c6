"""How a variant of the kernel covers a product, and a model of how long that takes."""

import math
from typing import NamedTuple

from unigemm.layout import ceil_div
from unigemm_triton.hopper.support import packed_bytes
from unigemm_triton.hopper.variants import STEP, TILE_COLUMNS, Variant

# Clusters do not span the GPU's groups of multiprocessors, so large ones leave some idle.
_REACH = {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.85}
_MOST_OVERLAPPED_BLOCKS = 4  # of tokens; with more, blocks that have a whole multiprocessor were quicker

# Measured on an H100. They only rank shapes; the kernel is right with any.
_START_US = 0.5
_ALONE_US = 0.9  # more, where a block cannot start until the previous kernel's has left
_WAVE_US = 0.85
_WIDE_WAVE_US_PER_TOKEN = 0.008  # beyond 128, where the epilogue no longer hides behind the other warpgroup
_UNEVEN_WAVES = 1.08  # for blocks that take one item each, and so no longer read the same tokens at the same time
_CLUSTER_US = {1: 0.0, 2: 0.25, 4: 0.5, 8: 0.9}
_PARKED_US_PER_KIB = {False: 0.012, True: 0.033}  # by whether the sums cross to another block
_REFILL_US = 0.6  # where the ring cannot take all of a block's weights before the previous kernel has ended
_UNUSED_US_PER_TOKEN = 0.01  # room for tokens that an overlapping block could have given to weights
_LEAST_STEP_NS = 73.0
_L2_BYTES_PER_NS = 97.0  # for each multiprocessor
_MEMORY_EFFICIENCY = 0.91
_OVERLAP = 4.7  # the norm that blends time for memory with time for arithmetic


class Card(NamedTuple):
    """What a schedule depends on in the GPU."""

    units: int
    bytes_per_us: float


class Size(NamedTuple):
    """What a schedule depends on in the product."""

    m: int
    n: int
    k: int
    batch: int = 1
    matrices: int = 1  # of weights: one for each group, or those of the batch that differ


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


def _four_tiles_ns(variant: Variant, tokens: int) -> float:
    """How long a multiprocessor takes to multiply four records."""
    if not variant.warpgroups:
        return (70 + 3.9 * tokens) * (1.15 if variant.multipliers == 12 else 1)
    extra_groups = (variant.record.groups - 1) * (8 + 0.27 * tokens * variant.promoted)
    if variant.a_bytes == 2:
        return extra_groups * variant.promoted + max(116 + 1.72 * tokens, 2.52 * tokens)
    if variant.scaling == "folded":
        return extra_groups + max(310, 1.37 * tokens)
    if not variant.promoted:
        return max(74 + 0.92 * tokens, 1.3 * tokens)
    # Zero points lengthen the widening, which then outlasts the other warpgroup's half of a wide batch.
    return extra_groups + 74 + 1.18 * tokens + 35 * (variant.record.zero is None and tokens > 192)


def _with_memory_us(waves_us: float, size: Size, variant: Variant, card: Card) -> float:
    """The time of the waves, blended with that which memory takes for the weights."""
    weights_bytes = size.matrices * packed_bytes(size.n, size.k, variant.record)
    memory_us = weights_bytes / (card.bytes_per_us * _MEMORY_EFFICIENCY)
    return math.pow((_START_US + waves_us) ** _OVERLAP + memory_us**_OVERLAP, 1 / _OVERLAP)


def _estimate_us(size: Size, schedule: Schedule, width: int, waves: int, card: Card) -> float:
    """Waves of items, whose steps arithmetic or L2 limits, blended with the time that memory takes for the weights."""
    variant, token_blocks, height, column_blocks, share, extra, _, _ = schedule
    step_bytes = height * STEP * variant.a_bytes + (share + (extra > 0)) * variant.record.nbytes
    busy = token_blocks * column_blocks * variant.split / (waves * card.units)
    # L2 is quicker where many blocks read the same tokens at once.
    l2_ns = step_bytes * busy / (_L2_BYTES_PER_NS * min(1, max(column_blocks, 8) / 64) ** (1 / 3))
    step_ns = max(_LEAST_STEP_NS, _four_tiles_ns(variant, width) * variant.block_tiles / 4, l2_ns)
    steps = ceil_div(size.k, STEP * variant.split)
    wave_us = steps * step_ns / 1000 + _WAVE_US + _CLUSTER_US[variant.split]
    wave_us += max(0, width - 128) * _WIDE_WAVE_US_PER_TOKEN
    if variant.parts > 1:
        parked_kib = variant.multipliers * variant.parked_bytes * width / variant.tokens / 1024
        wave_us += parked_kib * _PARKED_US_PER_KIB[variant.split > 1]
        wave_us *= _UNEVEN_WAVES if waves > 1 else 1
    time_us = _with_memory_us(waves * wave_us + _REFILL_US * (steps > variant.stages), size, variant, card)
    if variant.resident > 1:
        return time_us + (variant.tokens - width) * _UNUSED_US_PER_TOKEN
    return time_us + _ALONE_US * (waves if variant.parts > 1 else 1)


def _grouped_schedule(size: Size, variant: Variant, card: Card) -> Schedule:
    """The groups' sizes are not known here, so the count of blocks is a bound, and the time that of usual sizes."""
    column_blocks = ceil_div(size.n, TILE_COLUMNS * variant.block_tiles)
    used, full_blocks = min(size.matrices, size.m), size.m // variant.tokens
    most, usual = 1 + used + full_blocks, max(used + full_blocks // 2, full_blocks + 1)
    step_ns = _four_tiles_ns(variant, size.m // usual + variant.grain) * variant.block_tiles / 4
    waves_us = ceil_div(usual * column_blocks, card.units) * (ceil_div(size.k, STEP) * step_ns / 1000 + _WAVE_US)
    time_us = _with_memory_us(waves_us, size._replace(matrices=used), variant, card)
    blocks = min(most * column_blocks, card.units)
    return Schedule(variant, most, variant.grain, column_blocks, variant.block_tiles, 0, blocks, time_us)


def _schedule_at(width: int, size: Size, variant: Variant, card: Card) -> Schedule | None:
    """The schedule whose instructions take `width` tokens, or None if the variant does not suit the product."""
    down = ceil_div(size.m, width)
    most_down = 1 if variant.tokens <= 16 else _MOST_OVERLAPPED_BLOCKS if variant.resident > 1 else down
    at_once = int(card.units * _REACH[variant.split]) // variant.split
    if down > most_down or not at_once or variant.split > ceil_div(size.k, STEP):
        return None
    tiles = ceil_div(size.n, TILE_COLUMNS)
    token_blocks, column_blocks = size.batch * down, ceil_div(tiles, variant.block_tiles)
    waves = ceil_div(token_blocks * column_blocks, at_once)
    if variant.split > 2 and waves > 1:
        return None
    if variant.staged:
        share, extra = variant.block_tiles, 0
    else:  # narrower blocks take no longer, and have every multiprocessor read memory
        column_blocks = min(tiles, waves * at_once // token_blocks)
        share, extra = divmod(tiles, column_blocks)
    busy = token_blocks * column_blocks * variant.split
    blocks = busy if variant.parts > 1 else min(busy, at_once)
    if variant.resident > 1:
        # Idle blocks hold the places that are left. The next kernel would otherwise put two of its blocks in them.
        blocks = max(blocks, at_once * variant.split)
    schedule = Schedule(variant, token_blocks, ceil_div(size.m, down), column_blocks, share, extra, blocks, 0.0)
    return schedule._replace(time_us=_estimate_us(size, schedule, width, waves, card))


def schedule_for(size: Size, variant: Variant, card: Card) -> Schedule | None:
    """The quickest way for `variant` to cover a product, or None if it does not suit it."""
    if variant.grouped:
        return _grouped_schedule(size, variant, card)
    widths = range(variant.narrowest, variant.tokens + 1, variant.grain)
    found = (_schedule_at(width, size, variant, card) for width in widths)
    return min(filter(None, found), key=lambda schedule: schedule.time_us, default=None)
