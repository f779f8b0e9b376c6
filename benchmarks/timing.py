"""Timing and reporting that the benchmarks share."""

import math
import statistics
import time

ROUNDS = 15
# Operands are rotated through this many bytes, several times any L2 cache.
COLD_BYTES = 200 << 20
_SETTLING_US, _SUSTAINED_US = 300_000, 200_000


def cold_copies(nbytes, most=48):
    """How many sets of operands of this size keep each one out of the cache until its next turn."""
    return max(2, min(most, -(-COLD_BYTES // nbytes)))


def capture(calls, launches):
    """A CUDA graph of `launches` launches that rotate through `calls`."""
    import torch

    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):  # `torch.cuda.graph` would also collect garbage, which takes longer than all else
        graph.capture_begin()
        for turn in range(launches):
            calls[turn % len(calls)]()
        graph.capture_end()
    return graph


def in_turns(measures, rounds=ROUNDS):
    """The median of each measure. They take turns, in alternating order, so that drifting clocks affect all alike."""
    samples = {name: [] for name in measures}
    for turn in range(rounds + 1):
        for name in list(measures)[:: 1 if turn % 2 else -1]:
            samples[name].append(measures[name]())
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


class Replay:
    """A graph that launches each of `calls` equally often, and at least `launches` times in all."""

    def __init__(self, calls, launches):
        self.count = -(-launches // len(calls)) * len(calls)
        self.graph = capture(calls, self.count)

    def __call__(self, untimed=1, timed=1):
        """The time of one launch. The untimed replays keep the GPU busy while the others are submitted."""
        import torch

        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for replays, event in zip((untimed, timed), events, strict=True):
            for _ in range(replays):
                self.graph.replay()
            event.record()
        event.synchronize()
        return events[0].elapsed_time(event) * 1000 / (timed * self.count)


def device_us(rivals, launches=16, rounds=ROUNDS):
    """The device time of one launch for each rival, which is a list of calls on different operands."""
    return in_turns({name: Replay(calls, launches) for name, calls in rivals.items()}, rounds)


def kept_apart(rivals):
    """The rivals with a plain kernel after each call, so that no product overlaps with the next."""
    import torch

    plain = torch.zeros(4096, device="cuda")
    return {name: [lambda run=run: (run(), plain.add_(1)) for run in runs] for name, runs in rivals.items()}


def sustained_us(rivals, launches=16):
    """`device_us` for products that reach the power limit. Each rival runs alone until the clock has settled, twice.

    In short turns, the one that draws more power would also slow the other.
    """
    replays, samples = {name: Replay(calls, launches) for name, calls in rivals.items()}, {name: [] for name in rivals}
    for name in [*rivals, *reversed(rivals)]:
        replay = replays[name]
        once_us = replay() * replay.count
        samples[name].append(replay(math.ceil(_SETTLING_US / once_us), math.ceil(_SUSTAINED_US / once_us)))
    return {name: statistics.mean(times) for name, times in samples.items()}


def random_tensor(array, draw="randn"):
    """A tensor on the GPU that lies as a spec's array does."""
    import torch

    values = getattr(torch, draw)(array.span[1] // array.itemsize, device="cuda").to(getattr(torch, array.dtype))
    return values.as_strided(array.shape, [stride or 1 for stride in array.strides])


def wall_us(rivals, calls=1, before=lambda: None, rounds=ROUNDS):
    """The host's time for one call of each rival."""

    def timer(call):
        def measure():
            before()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            return (time.perf_counter() - start) * 1e6 / calls

        return measure

    return in_turns({name: timer(call) for name, call in rivals.items()}, rounds)


def report(case, ours, theirs, rival, most=None, unit="us"):
    """Prints one comparison. `most` is the target for our time over the rival's."""
    verdict = "" if most is None else f"  target {most:.3g}x: {'met' if ours <= most * theirs else 'MISSED'}"
    print(f"{case:58} {ours:9.2f} {unit}  {rival} {theirs:9.2f}  {ours / theirs:5.3f}x{verdict}", flush=True)
