"""Products by int4 weights on a Hopper GPU, through the public interface, beside other libraries' kernels.

    python benchmarks/int4.py [--peers FILE] [--json FILE] [--only TEXT ...] [--step compile|time]

FILE is a Python module with `PEERS`, a dict of `make(m, n, k, group) -> (run, expected)`: `run()` launches one
product on new random operands, on torch's current stream, and returns a result that should be near `expected`.
`RIVALS` names the entries that are used. Without it, only unigemm and torch's dense fp8 product are timed.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from timing import cold_copies, device_us, kept_apart, wall_us

import unigemm

TUNED = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 8192)]
UNTUNED = [(4608, 3584), (2560, 8192), (768, 4096), (16384, 3072)]
# For each type of activation, the peers and the values of m at which each comes near the fastest.
ANY_M = range(2**31)
RIVALS = {
    "fp8": {"w4a8/humming_pdl": ANY_M, "w4a8/vllm_cutlass_tuned": ANY_M, "w4a8/mslk": ANY_M},
    "bf16": {
        "w4a16/humming_pdl": ANY_M,
        "w4a16/machete_tuned": ANY_M[16:],
        "w4a16/mslk": ANY_M[128:],
        "w4a16/marlin": ANY_M[:129],
        "w4a16/torch_int4pack": ANY_M[:5],
    },
}
FOLDING = ("w4a8/vllm_cutlass_tuned", "w4a8/mslk")  # they round code times scale to fp8
NO_GROUP_32 = (*FOLDING, "w4a16/machete_tuned", "w4a16/mslk")
# unigemm's contenders: the group (None for the case's own), whether there are zero points, and the precision.
OURS = {
    "unigemm": (None, False, "full"),
    "unigemm zeros": (None, True, "full"),
    "unigemm fast": (None, False, "fast"),
    "unigemm columns": (-1, False, "full"),
    "unigemm columns fast": (-1, False, "fast"),
}
DENSE = {"dense fp8": False, "dense fp8 fast": True}
ROUNDS = 9
WORST_ERROR = 1e-2  # in norm; bfloat16 results alone are off by 2e-3
WORST_FOLDED_ERROR = 4e-2  # against the weights as they were before folding


class Case(NamedTuple):
    a: str
    m: int
    n: int
    k: int
    group: int = 128

    def __str__(self):
        return f"{self.a} {self.m}x{self.n}x{self.k} group {self.group}"

    @property
    def tuned(self):
        return (self.n, self.k) in TUNED and self.group == 128


CASES = [
    *(Case("fp8", m, *shape) for m in (1, 4, 16, 32, 64, 128, 512, 3840) for shape in TUNED),
    *(Case("bf16", m, *shape) for m in (1, 4, 16, 64, 128, 512, 3840) for shape in TUNED),
    *(Case(a, m, *shape) for a in RIVALS for m in (3, 24, 200, 1000) for shape in UNTUNED),
    *(Case(a, m, *TUNED[0], 32) for a in RIVALS for m in (3, 24, 200, 1000)),
]


def any_peer(name):
    return "/" in name


def exact_peer(name):
    return any_peer(name) and name not in FOLDING


class Target(NamedTuple):
    """The least ratio of the fastest rival's time over ours: on the tuned shapes its geometric mean, else its worst."""

    title: str
    rivals: str
    least: float
    is_rival: Callable[[str], bool]
    a: str | None = None
    sizes: tuple[int, ...] = ()
    ours: str = "unigemm"


EXACT, LARGE = "those that apply scales exactly", (512, 3840)
TARGETS = [
    Target("fp8, m = 1, 4, 16", "all", 1.5, any_peer, "fp8", (1, 4, 16)),
    Target("fp8, m = 32, 64, 128", EXACT, 1.2, exact_peer, "fp8", (32, 64, 128)),
    Target("fp8, m = 512, 3840", EXACT, 1.05, exact_peer, "fp8", LARGE),
    Target('the same, "fast"', "those that fold scales", 1.0, FOLDING.__contains__, "fp8", LARGE, "unigemm fast"),
    Target("the same, column scales", "dense fp8", 0.95, "dense fp8".__eq__, "fp8", LARGE, "unigemm columns"),
    Target(
        "the same with both", "dense fp8 in either mode", 0.95, DENSE.__contains__, "fp8", LARGE, "unigemm columns fast"
    ),
    Target("bf16, m = 1, 4, 16", "all", 1.4, any_peer, "bf16", (1, 4, 16)),
    Target("bf16, m = 64, 128, 512, 3840", "all", 1.0, any_peer, "bf16", (64, 128, *LARGE)),
    Target("other shapes", EXACT, 0.9, exact_peer),
    Target('other shapes, "fast"', "all", 0.9, any_peer, ours="unigemm fast"),
]


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.cache
def weights(n, k, group, zeros, copy):
    """They serve every m."""
    return unigemm.quantize(random(n, k).T, "int4", block=(group, 1), symmetric=not zeros)


def make_ours(name, a, copies, m, n, k, group):
    own_group, zeros, precision = OURS[name]
    x = unigemm.quantize(random(m, k), "float8_e4m3fn", block=(1, -1)) if a == "fp8" else random(m, k)
    w = weights(n, k, own_group or group, zeros, next(copies))
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    plan = unigemm.plan(unigemm.GemmProblem(x, w, out=out, precision=precision))
    return plan, lambda: (x.dequantize() if a == "fp8" else x.float()) @ w.dequantize()


def make_dense(name, m, n, k, group):
    x, w = (random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    one, out = torch.ones((), device="cuda"), torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    options = {"out_dtype": out.dtype, "use_fast_accum": DENSE[name], "out": out}
    return functools.partial(torch._scaled_mm, x, w.T, one, one, **options), lambda: x.float() @ w.float().T


@functools.cache
def load_peers(path):
    if path is None:
        return {}
    location = importlib.util.spec_from_file_location("peers", path)
    module = importlib.util.module_from_spec(location)
    location.loader.exec_module(module)
    return module.PEERS


def makers(case, peers):
    """For each contender, a function that makes a product on new operands."""
    names = ["unigemm", "unigemm zeros"] if (case.n, case.k) == TUNED[0] else ["unigemm"]
    dense = case.tuned and case.a == "fp8" and case.m >= 512
    names += ["unigemm fast"] * (case.a == "fp8" and case.m >= 200) + [
        "unigemm columns",
        "unigemm columns fast",
    ] * dense
    found = {name: functools.partial(make_ours, name, case.a, itertools.count()) for name in names}
    found |= {name: functools.partial(make_dense, name) for name in DENSE if dense}
    for name, sizes in RIVALS[case.a].items():
        if name in peers and case.m in sizes and not (case.group == 32 and name in NO_GROUP_32):
            found[name] = peers[name]
    return {name: functools.partial(make, *case[1:]) for name, make in found.items()}


def warm(case, path):
    """Fills the compilers' disk caches. Peers that tune themselves must do that later, alone on the GPU."""
    for name, make in makers(case, load_peers(path)).items():
        if "unigemm" in name or "humming" in name:
            with contextlib.suppress(Exception):  # `measure` reports it
                make()
    weights.cache_clear()
    torch.cuda.empty_cache()


def measure(case, peers):
    """Each contender's time back to back, and for few tokens also with a plain kernel after each product."""
    rivals = {}
    for name, make in makers(case, peers).items():
        try:
            run, expected = make()
            rivals[name] = [run, *(make()[0] for _ in range(cold_copies(case.n * case.k // 2, 24) - 1))]
        except Exception as error:
            if not any_peer(name):
                raise
            print(f"{case}: {name} does not run: {str(error).splitlines()[0]}")
            continue
        expected = expected() if callable(expected) else expected
        error = float((run().float() - expected).norm() / expected.norm())
        if not error < (WORST_FOLDED_ERROR if name == "unigemm fast" else WORST_ERROR):
            raise SystemExit(f"{case}: {name} is off by {error}")
    row = {"case": case, "kernel": rivals["unigemm"][0].kernel}
    row["back to back"] = device_us(rivals, 48 if case.m <= 256 else 4, ROUNDS)
    if case.tuned and case.m in (1, 16, 128):
        row["apart"] = device_us(kept_apart(rivals), 48, ROUNDS)
    return row


def ratio(times, ours, is_rival):
    """The fastest rival's time over ours."""
    rivals = [time for name, time in times.items() if is_rival(name)]
    return min(rivals) / times[ours] if rivals else None


def summary(rows):
    """The lines of a table of the targets."""
    yield from ("| Case | Rivals | Geometric mean | Range | Target |", "|---" * 5 + "|")
    for title, rivals, least, is_rival, a, sizes, ours in TARGETS:
        ratios = []
        for row in rows:
            case, times = row["case"], row["back to back"]
            if (case.tuned and case.a == a and case.m in sizes) if a else not case.tuned:
                # With few rows or bf16, "fast" is the same kernel and is not timed again.
                ratios += filter(None, [ratio(times, ours if ours in times else "unigemm", is_rival)])
        if ratios:
            mean, low, high = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            target = f"{least}{'' if a else ' at worst'}" + ", **missed**" * ((mean if a else low) < least)
            yield f"| {title} | {rivals} | {mean:.3f} | {low:.2f} to {high:.2f} | {target} |"


def host_times():
    plan, _ = make_ours("unigemm", "fp8", itertools.count(), 1, 256, 256, 128)
    a, b, out = random(1, 256), random(256, 256), random(1, 256)
    times = wall_us({"plan": plan, "torch.mm": lambda: torch.mm(a, b, out=out)}, 300, torch.cuda.synchronize)
    print(f"host time of a Plan with out: {times['plan']:.2f} us, torch.mm {times['torch.mm']:.2f} us; target half")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="the module that makes other libraries' products")
    parser.add_argument("--json", default=os.devnull, help="where to write every time, a line for each case")
    parser.add_argument("--only", nargs="*", default=[""], help='parts of the names of cases, such as "fp8 16x"')
    parser.add_argument("--step", choices=["compile", "time"], help="only one; compiling may share the GPU with others")
    options = parser.parse_args()
    cases = [case for case in CASES if any(text in str(case) for text in options.only)]
    if options.step != "time":
        workers = min(len(cases), len(os.sched_getaffinity(0)), 16)
        with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(warm, path=options.peers), cases))
    if options.step == "compile":
        return

    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    host_times()
    rows = []
    with open(options.json, "w") as file:
        for case in cases:
            rows.append(measure(case, load_peers(options.peers)))
            print(json.dumps(rows[-1]), file=file, flush=True)
            times = "  ".join(f"{name} {time:.2f}" for name, time in rows[-1]["back to back"].items())
            print(f"{case!s:34} {times}", flush=True)
    print(*summary(rows), sep="\n")


if __name__ == "__main__":
    main()
