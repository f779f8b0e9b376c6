"""Timing and reporting that the benchmarks share."""

import statistics
import time

ROUNDS = 15
# Operands are rotated through this many bytes, several times any L2 cache.
COLD_BYTES = 200 << 20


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


def device_us(rivals, launches=16, rounds=ROUNDS):
    """The device time of one launch for each rival, which is a list of calls on different operands."""
    import torch

    def replayer(calls):
        count = -(-launches // len(calls)) * len(calls)
        graph = capture(calls, count)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def replay():
            graph.replay()  # keeps the GPU busy while the timed one is submitted
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1000 / count

        return replay

    return in_turns({name: replayer(calls) for name, calls in rivals.items()}, rounds)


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
