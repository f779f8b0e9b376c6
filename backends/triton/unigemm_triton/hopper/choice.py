"""Chooses among the shapes of block. Each has to be compiled, so one layer gets by with a handful for all m."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm_triton.hopper.schedule import Card, Schedule, Size, schedule_for
from unigemm_triton.hopper.support import matrix_count, suits_staging
from unigemm_triton.hopper.variants import Formats, Shape, Variant

HANDFUL = 6
# The values of m by which a layer's handful is chosen.
_SAMPLED_M = 1, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096
# (tiles, strips, ways) for single warps: blocks from 1 to 16 tiles wide, so that any n fills the multiprocessors.
_WARP_BLOCKS = (1, 1, 8), (1, 2, 4), (1, 3, 4), (2, 2, 4), (3, 2, 4), (2, 4, 2), (2, 8, 1)
_LEAST_FOLDED_TOKENS = 256  # folding takes about as long as promoting half as many tokens does
_SMALL_GROUP = 8  # mean rows, up to which low blocks that start beside the previous kernel were quicker
_LAYERS_KEPT = 1024


def _shapes(formats: Formats, staged: bool) -> Iterator[Shape]:
    if formats.a_bytes == 2:  # with room for 16 such tokens, the ring holds too few weights
        yield from (Shape(False, 8, *block, split) for split in (1, 2) for block in _WARP_BLOCKS)
    for tokens in 16, 32:
        for split in 1, 2:
            yield from (Shape(False, tokens, *block, split) for block in _WARP_BLOCKS if tokens == 16)
            yield from (Shape(True, tokens, tiles, 8, 1, split) for tiles in (1, 2))
    for tokens in 16, 32, 64, 128:
        yield from (Shape(True, tokens, 1, 4, 2, split) for split in (1, 2, 4, 8) if tokens * split <= 512)
    yield from (Shape(True, 64, 1, 8, 1, split) for split in (1, 2))
    yield from (Shape(True, 128, 1, 12, 1, staged=staged), Shape(True, 192, 1, 8, 1, staged=staged))
    if formats.a_bytes == 1:
        yield Shape(True, 256, 1, 8, 1, staged=staged)
    if formats.fast and formats.record.by_column:
        yield Shape(True, 256, 1, 4, 2)


def _variant(shape: Shape, formats: Formats) -> Variant:
    overlaps = shape.split <= 2 and shape.tokens <= 64 // formats.a_bytes
    fast = formats.fast and (formats.record.by_column or shape.tokens >= _LEAST_FOLDED_TOKENS)
    return dataclasses.replace(Variant(**vars(shape), **vars(formats)), resident=1 + overlaps, fast=fast)


@functools.lru_cache(_LAYERS_KEPT)
def _variants(formats: Formats, staged: bool) -> tuple[Variant, ...]:
    variants = (_variant(shape, formats) for shape in _shapes(formats, staged))
    return tuple(variant for variant in variants if variant.stages > max(2, variant.ways))


@functools.lru_cache(_LAYERS_KEPT)
def _handful(layer: Size, formats: Formats, staged: bool, card: Card) -> frozenset[Variant]:
    """Starts from the quickest variant for each m, and drops those that are missed least."""
    variants, slowdowns = _variants(formats, staged), []
    for m in _SAMPLED_M:
        found = (schedule_for(layer._replace(m=m), variant, card) for variant in variants)
        times = [schedule.time_us if schedule else math.inf for schedule in found]
        least = min(times)
        slowdowns.append([time / least for time in times])

    def loss(kept: set[int]) -> float:
        """The power makes one large slowdown count for more than several small ones."""
        return sum(min(row[index] for index in kept) ** 4 for row in slowdowns)

    kept = {row.index(1.0) for row in slowdowns}
    while len(kept) > HANDFUL:
        kept = min((kept - {index} for index in sorted(kept)), key=loss)
    for old in sorted(kept):  # one that was quickest for no m may serve several well
        kept = min((kept - {old} | {new} for new in (old, *range(len(variants)))), key=loss)
    return frozenset(variants[index] for index in kept)


def schedules(spec: GemmSpec, formats: Formats, hardware: Hardware) -> list[Schedule]:
    """Every way to run `spec`: the quickest of its layer's handful, then the others by their estimates.

    None of those is said to be quicker than the first, so that only tuning would choose one.
    """
    card = Card(hardware.units, hardware.bytes_per_us)
    size = Size(spec.m, spec.n, spec.k, spec.batch, spec.groups or matrix_count(spec.right))
    variants: tuple[Variant, ...]
    if spec.offsets:
        tokens = 32 if spec.m <= _SMALL_GROUP * spec.groups else 192 if formats.a_bytes == 1 else 128
        variants = (_variant(Shape(True, tokens, 1, 8, 1, grouped=True), formats),)
        handful = frozenset(variants)
    else:
        staged = suits_staging(spec.d)
        variants, handful = _variants(formats, staged), _handful(size._replace(m=0), formats, staged, card)
    found = sorted(
        filter(None, (schedule_for(size, variant, card) for variant in variants)), key=lambda each: each.time_us
    )
    first = next((schedule for schedule in found if schedule.variant in handful), found[0])
    others = (schedule for schedule in found if schedule is not first)
    return [first, *(schedule._replace(time_us=max(schedule.time_us, first.time_us * 1.001)) for schedule in others)]
