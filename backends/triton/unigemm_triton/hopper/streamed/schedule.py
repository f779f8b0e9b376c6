"""Chooses how the kernel divides a product: of a few shapes of block, those that a model of its time finds quickest."""

from collections.abc import Iterator
from typing import NamedTuple

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import ceil_div, round_up
from unigemm_triton.hopper.streamed.estimates import grouped_us, plain_us
from unigemm_triton.hopper.streamed.variants import MOST_STAGES, Formats, Shape, Variant
from unigemm_triton.hopper.variants import BOX_ROW_BYTES

# Tokens, warpgroups and boxes.
_PLAIN_BLOCKS = (16, 1, 4), (16, 1, 2), (32, 1, 2), (64, 1, 2), (64, 2, 2), (128, 1, 2), (128, 2, 1)
_GROUPED_BLOCKS = (32, 1, 2), (64, 1, 2), (128, 2, 1), (256, 2, 1)
_MOST_STREAMED_TOKENS = 128  # for one matrix of weights; with more, arithmetic begins to set the pace
# Clusters do not span the GPU's groups of multiprocessors, so large ones leave some idle.
_REACH = {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.91}
_LEAST_COLUMNS = 4  # in a block
_LONG_ITEM_BYTES = 8192  # of one column


class Schedule(NamedTuple):
    """A variant of the kernel, and how it covers a product. `kernels.items.Work` describes the counts."""

    variant: Variant
    items: int
    column_blocks: int
    width: int  # of the widest block of columns
    blocks: int
    time_us: float


def _variants(spec: GemmSpec, formats: Formats) -> Iterator[Variant]:
    if formats.grouped:
        shapes = [Shape(tokens, warpgroups, 1, boxes) for tokens, warpgroups, boxes in _GROUPED_BLOCKS]
    else:
        # The kernel takes a plain product's tokens whole or in halves.
        fitting = (block for block in _PLAIN_BLOCKS if spec.m / 2 <= block[0] < max(2 * spec.m, 32))
        shapes = [Shape(tokens, warpgroups, split, boxes) for tokens, warpgroups, boxes in fitting for split in _REACH]
    return (Variant(**vars(shape), **vars(formats)) for shape in shapes)


def weight_box_bytes(width: int) -> int:
    """The room for a box of so many columns. Boxes are swizzled eight rows at a time."""
    return round_up(width, 8) * BOX_ROW_BYTES


def stages_for(variant: Variant, width: int) -> int:
    """As many as fit. The tensor cores read all the variant's columns, and so beyond the last box if it is narrow."""
    weight_bytes, token_bytes = weight_box_bytes(width), variant.boxes * variant.token_box_bytes
    overhang = max(0, weight_box_bytes(variant.columns) - weight_bytes - token_bytes)
    return min(MOST_STAGES, (variant.staging_at - overhang) // (variant.boxes * weight_bytes + token_bytes))


def _plain_schedule(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Schedule | None:
    at_once = int(hardware.units * _REACH[variant.split]) // variant.split
    token_blocks, column_blocks = ceil_div(spec.m, variant.tokens), ceil_div(spec.n, variant.columns)
    in_one_wave = token_blocks * column_blocks <= at_once
    if variant.split > 1 and not (in_one_wave and variant.split <= ceil_div(spec.k, variant.depth)):
        return None
    width = variant.columns
    if variant.any_width:  # narrower blocks take no longer, and have every multiprocessor read memory
        places = round_up(token_blocks * column_blocks, at_once)
        column_blocks = min(ceil_div(spec.n, _LEAST_COLUMNS), places // token_blocks)
        width = ceil_div(spec.n, column_blocks)
    items = token_blocks * column_blocks
    blocks = min(items, at_once) * variant.split
    time_us = plain_us(spec, variant, items, width, blocks, hardware)
    return Schedule(variant, items, column_blocks, width, blocks, time_us)


def _grouped_schedule(spec: GemmSpec, variant: Variant, hardware: Hardware) -> Schedule:
    column_blocks = ceil_div(spec.n, variant.columns)
    items = min(spec.m, ceil_div(spec.m, variant.tokens) + spec.groups) * column_blocks
    # Long items that wait for memory get a block each, so that the GPU deals them out as others end.
    dealt = spec.k * variant.itemsize >= _LONG_ITEM_BYTES and spec.m <= spec.groups * _MOST_STREAMED_TOKENS
    blocks = items if dealt else min(items, hardware.units * variant.resident)
    return Schedule(variant, items, column_blocks, variant.columns, blocks, grouped_us(spec, variant, hardware))


def schedules(spec: GemmSpec, formats: Formats, hardware: Hardware) -> list[Schedule]:
    """Every way to run `spec`, the quickest first."""
    if not formats.grouped and spec.m > _MOST_STREAMED_TOKENS:
        return []
    schedule_for = _grouped_schedule if formats.grouped else _plain_schedule
    found = (schedule_for(spec, variant, hardware) for variant in _variants(spec, formats))
    return sorted((schedule for schedule in found if schedule), key=lambda schedule: schedule.time_us)
