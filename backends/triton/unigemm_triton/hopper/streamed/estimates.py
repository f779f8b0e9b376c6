"""How long the kernel takes. The constants were fitted on an H100; they only rank kernels.

Those for plain products give the mean of two times on cold weights: back to back, and with other kernels between.
"""

import math

import numpy as np

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import ceil_div
from unigemm_triton.hopper.streamed.variants import Variant, plain_height
from unigemm_triton.hopper.variants import BOX_ROW_BYTES

_START_US = 1.95
_ALONE_US = 0.4  # more, where a block cannot start until the previous kernel's has left
_CLUSTER_US = {1: 0.0, 2: 0.03, 4: 0.03, 8: 0.28}
_WRITE_NS, _PARK_NS = 4.2, 9.8  # for each token of an item
_ROW_NS = 0.9  # to copy one row of a box
_BOX_NS = 41.0  # to multiply a box, and then for each token by the operands' bytes:
_TOKEN_NS = {1: 0.82, 2: 0.56}
_L2_BYTES_PER_NS = {False: 88.0, True: 75.0}  # for each multiprocessor, by whether the product is grouped
_MEMORY_EFFICIENCY = 1.054  # of the hardware's rate, which allows for writing too
_IDLE_SLOWDOWN = 0.26  # of memory, by the share of multiprocessors that get no item
_HALVED_SLOWDOWN = 0.19  # of memory, where two blocks of tokens read the same weights
_GROUPED_ALONE_SLOWDOWN = 0.015  # of memory, with the few stages that tall blocks have
_MATH_EFFICIENCY = 0.9
_OVERLAP = 3.4  # the norm that blends the time for memory with the blocks' own

_CACHEABLE_BYTES = 40 << 20
_SURE_TOKENS = 16
_FEW_COLUMNS = 1024  # with which cuBLASLt leaves multiprocessors idle
_DOUBT_US_PER_TOKEN = {False: 0.008, True: 0.1}  # by whether cuBLASLt is at its best
_ROW_MAJOR_DOUBT = 0.025
_MOST_DOUBT_US = 2.0


def cacheable(spec: GemmSpec) -> bool:
    """Whether L2 could hold all the weights."""
    return spec.b.nbytes <= _CACHEABLE_BYTES


def _total_us(variant: Variant, busy_us: float, memory_us: float) -> float:
    start_us = _START_US + _ALONE_US * (variant.resident == 1) + _CLUSTER_US[variant.split]
    return start_us + math.pow(busy_us**_OVERLAP + memory_us**_OVERLAP, 1 / _OVERLAP)


def _doubt_us(spec: GemmSpec, row_major: bool, memory_us: float) -> float:
    """What leaves close cases to cuBLASLt, which was up to a third quicker in them on warm weights or after a pause."""
    at_its_best = cacheable(spec) and spec.n > _FEW_COLUMNS
    for_tokens = max(0, spec.m - _SURE_TOKENS) * _DOUBT_US_PER_TOKEN[at_its_best]
    for_layout = row_major * (_MOST_DOUBT_US if at_its_best else _ROW_MAJOR_DOUBT * memory_us)
    return max(min(for_tokens, _MOST_DOUBT_US), for_layout)


def plain_us(spec: GemmSpec, variant: Variant, items: int, width: int, blocks: int, hardware: Hardware) -> float:
    """Waves of items, whose boxes the copy engine, L2 or arithmetic limits, blended with the time that memory takes."""
    height, waves = plain_height(spec.m, variant), ceil_div(items * variant.split, blocks)
    row_ns = max(_ROW_NS, BOX_ROW_BYTES * blocks / (hardware.units * _L2_BYTES_PER_NS[False]))
    math_ns = (_BOX_NS + _TOKEN_NS[variant.itemsize] * variant.tokens) * variant.warpgroups
    boxes = ceil_div(spec.k, variant.depth * variant.split) * variant.boxes
    sum_us = boxes * max((width + height) * row_ns, math_ns) / 1000
    end_us = (height * _WRITE_NS / variant.split + (variant.split > 1) * variant.tokens * _PARK_NS) / 1000
    idle = 0 if variant.any_width else 1 - items * variant.split / (waves * hardware.units)
    memory_us = spec.traffic_bytes / (hardware.bytes_per_us * _MEMORY_EFFICIENCY)
    slowed_us = memory_us * (1 + _IDLE_SLOWDOWN * idle + _HALVED_SLOWDOWN * (height < spec.m))
    busy_us = waves * (sum_us + end_us) - end_us
    return _total_us(variant, busy_us, slowed_us) + end_us + _doubt_us(spec, variant.row_major, memory_us)


def grouped_us(spec: GemmSpec, variant: Variant, hardware: Hardware) -> float:
    """The same for groups. The offsets are not known, so their shares of the rows are taken to go as 1 / rank."""
    shares = 1 / np.arange(1, spec.groups + 1)
    rows = spec.m * shares / shares.sum()
    used, token_blocks = 1 - np.exp(-rows), np.ceil(rows / variant.tokens)
    fetched, multiplied = (np.ceil(rows / token_blocks / unit) * unit for unit in (variant.copied_tokens, variant.rung))
    flops_per_ns = hardware.flops_per_us[spec.a.dtype] / hardware.units / 1000 * _MATH_EFFICIENCY
    math_ns = 2 * variant.columns * multiplied * variant.box_depth / flops_per_ns
    box_ns = np.maximum((variant.columns + fetched) * BOX_ROW_BYTES / _L2_BYTES_PER_NS[True], math_ns)
    item_ns = ceil_div(spec.k, variant.box_depth) * box_ns + variant.tokens * _WRITE_NS
    busy_us = (used * token_blocks * item_ns).sum() * ceil_div(spec.n, variant.columns) / hardware.units / 1000
    memory_us = (spec.a.nbytes + spec.d.nbytes + spec.b.nbytes * used.mean()) / hardware.bytes_per_us
    return _total_us(variant, busy_us, memory_us * (1 + _GROUPED_ALONE_SLOWDOWN * (variant.resident == 1)))
