"""Times rival ways to compute one product, on cold weights."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from unigemm.arrays import describe
from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.layout import ceil_div
from unigemm.problem import GemmProblem
from unigemm.quantized import Quantized
from unigemm.random_problems import random_offsets, random_problem
from unigemm.spec import GemmSpec
from unigemm.storage import stored_arrays

Name = TypeVar("Name", bound=Hashable)
Call = Callable[[], object]

_COLD_BYTES = 256 << 20  # several times any cache
_MOST_COPIES = 48
_ROUND_US = 1000  # a round launches enough to last this long, so that a timer's own cost does not show
_MOST_LAUNCHES = 96

_open_streams = contextlib.ExitStack()


class Timing(NamedTuple):
    """The time of one call."""

    device_us: float  # the median of the rounds
    spread_us: float  # their interquartile range
    host_us: float  # to submit it


def _cloned(array: Any, library: Library, device: Device) -> Any:
    if array is None:
        return None
    if isinstance(array, Quantized):
        stored = array._stored
        parts = [_cloned(part, library, device) for part in stored.arrays]
        if not stored.operand.packing:
            return Quantized(*parts, block=array.block)
        return Quantized._from_storage(stored_arrays(stored.operand, parts), array.shape, array.block)
    source, layout, _, _ = describe(array, "b", DTYPES)
    clone, pointer = library.empty(layout, device, "a copy of the weights")
    low, high = layout.span
    if high > low:
        with device.current():
            device.copy(pointer + low, source + low, high - low, library.stream_reader(device)())
    return clone


def cold_problems(spec: GemmSpec, device: Device, library: Library | None = None) -> list[GemmProblem]:
    """Random problems with one `a` and one `out`, and enough copies of `b` to keep each out of the cache.

    Weights of a few megabytes or less would need more copies than are made, and may stay in the cache. Where
    a launch reads only some groups of `b`, the problems also differ in their offsets.
    """
    library = library.owner(device) if library else device.library
    first = random_problem(spec, device, 0, "normal", library)
    problems = [first.replace(out=first._result()[0])]
    spans = sum(array.span[1] - array.span[0] for array in spec.right.arrays if array)
    copies, count = (min(_MOST_COPIES, math.ceil(_COLD_BYTES / max(x, 1))) for x in (spans, spans * spec.share_read))
    weights = [first.b, *(_cloned(first.b, library, device) for _ in range(copies - 1))]
    for turn in range(1, count):
        offsets = random_offsets(spec, device, turn, library)
        problems.append(problems[0].replace(b=weights[turn % copies], offsets=offsets))
    with device.current():
        device.synchronize(library.stream_reader(device)())
    return problems


@functools.cache
def _stream(device: Device) -> int:
    """One stream for all timing, since array libraries keep a pool of memory for each stream that they have seen."""
    return _open_streams.enter_context(device.new_stream())


def _in_turn(calls: Sequence[Call], count: int) -> None:
    for turn in range(count):
        calls[turn % len(calls)]()


def time_in_turns(
    rivals: Mapping[Name, Sequence[Call]],
    device: Device,
    library: Library,
    rounds: int = 7,
    round_us: float = _ROUND_US,
) -> dict[Name, Timing]:
    """Times each rival, given as one call for each of the `cold_problems`.

    Rivals take turns in alternating order, so that a drifting clock affects all alike. On a GPU each round replays a
    graph, which leaves the host's time out. The calls must use `library`'s current stream.
    """
    stream, on_gpu = _stream(device), device.kind != "cpu"
    rounds_of: dict[Name, tuple[Call, int]] = {}
    host_us: dict[Name, float] = {}
    with device.current(), library.using(stream, device), contextlib.ExitStack() as graphs:
        for name, calls in rivals.items():
            calls[0]()  # any first use, with its checks, stays out of the times and out of the graph
            once_us = device.time_us(calls[0], stream)
            count = max(1, min(_MOST_LAUNCHES, round(round_us / max(once_us, 1e-3))))
            # A graph always starts from the first copy, so it must go through them all for that one to be cold.
            count = ceil_div(count, len(calls)) * len(calls) if on_gpu or count > 1 else count
            work: Call = functools.partial(_in_turn, calls, count)
            work()
            device.synchronize(stream)
            start = time.perf_counter()
            work()
            host_us[name] = (time.perf_counter() - start) * 1e6 / count
            rounds_of[name] = graphs.enter_context(device.graph_of(work, stream)) if on_gpu else work, count
        samples: dict[Name, list[float]] = {name: [] for name in rivals}
        for turn in range(max(rounds, 2)):
            for name in list(rivals)[:: -1 if turn % 2 else 1]:
                work, count = rounds_of[name]
                if on_gpu:
                    work()  # keeps the GPU busy while the timed replay is submitted
                samples[name].append(device.time_us(work, stream) / count)
    quartiles = {name: statistics.quantiles(times, n=4, method="inclusive") for name, times in samples.items()}
    return {name: Timing(middle, high - low, host_us[name]) for name, (low, middle, high) in quartiles.items()}
