"""How long the dense kernel takes. The constants are fitted to a few hundred products on an H100."""

import math
from typing import NamedTuple

from unigemm import GemmSpec
from unigemm.device import Hardware
from unigemm.layout import ceil_div
from unigemm_triton.hopper.dense.panels import Panels, Split
from unigemm_triton.hopper.dense.variants import Variant, item_grid


class _Costs(NamedTuple):
    """In microseconds."""

    launches: float
    item: float  # beyond its steps
    step: float  # of k, in a block that runs alone
    loaded_step: float  # what a full GPU adds to that, as its clock falls


# By the number of parts and the height of a block.
_COSTS = {
    (1, 192): _Costs(2.5, 1.1, 0.405, 0.13),
    (1, 128): _Costs(2.5, 0.7, 0.3, 0.1),
    (2, 128): _Costs(6.3, 3.2, 0.885, 0.11),
    (3, 128): _Costs(6.5, 2.2, 1.6, 0.245),
}
_HOST_US = 37.0  # for the launches of float32, which sets their pace outside a graph
_PAIRED_LOAD = 0.95  # the share of `loaded_step` that is left when blocks share their rows
_POWER_SLOWDOWN = {True: 1.01, False: 1.02}  # over fp8's sustained rate, which power limits; by whether paired
_PAIRED_US = 0.15
# Times that of moving the bytes once.
_MEMORY_SLOWDOWN = 1.16
_DIRECT_SLOWDOWN = {True: 0.8, False: 3.5}  # for results that threads store themselves, by whether in pairs
_C_SLOWDOWN = 1.6
_SPLIT_SLOWDOWN = {(2, False): 1.45, (2, True): 1.75, (3, False): 1.17, (3, True): 1.17}  # by parts, and if transposing
_UNALIGNED_SLOWDOWN = 1.2
_SCAN_US_PER_K = 0.0057  # a transposing split in two goes along k in short steps, twice


def _product_us(spec: GemmSpec, variant: Variant, hardware: Hardware) -> float:
    costs, paired = _COSTS[variant.parts, variant.height], variant.sharers > 1
    rounds = spec.batch * math.prod(item_grid(spec, variant)) / (hardware.units // variant.sharers)
    step_us = math.ceil(rounds) * costs.step + rounds * costs.loaded_step * (_PAIRED_LOAD if paired else 1)
    time = math.ceil(rounds) * costs.item + ceil_div(spec.k, variant.step) * step_us
    if variant.parts == 1:
        time = max(time, _POWER_SLOWDOWN[paired] * spec.flops / hardware.flops_per_us[spec.a.dtype])
    # The time for items covers staged results, and float32 stored in pairs.
    if not (variant.staged or (variant.paired and variant.parts > 1)):
        time += _DIRECT_SLOWDOWN[variant.paired] * 4 * spec.d.size / hardware.bytes_per_us
    if spec.c:
        time += _C_SLOWDOWN * 4 * spec.d.size / hardware.bytes_per_us
    memory_us = _MEMORY_SLOWDOWN * spec.traffic_bytes / hardware.bytes_per_us
    return costs.launches + paired * _PAIRED_US + math.pow(time**8 + memory_us**8, 1 / 8)


def _split_us(split: Split, variant: Variant, hardware: Hardware) -> float:
    source, k = split.source, split.source.shape[-1]
    slowdown = _SPLIT_SLOWDOWN[variant.parts, source.column_major] * (1 if source.vectorizable else _UNALIGNED_SLOWDOWN)
    scan_us = _SCAN_US_PER_K * k if split.scales and source.column_major else 0
    return scan_us + slowdown * (4 * source.size + split.parts.nbytes) / hardware.bytes_per_us


def estimate_us(spec: GemmSpec, variant: Variant, panels: Panels | None, hardware: Hardware) -> float:
    """The time of all the launches, if the operands do not call for native arithmetic."""
    if panels is None:
        return _product_us(spec, variant, hardware)
    splits_us = _split_us(panels.a, variant, hardware) + _split_us(panels.b, variant, hardware)
    return math.prod(panels.counts) * max(_HOST_US, splits_us + _product_us(panels.largest, variant, hardware))
