"""Mixture-of-experts products on a Hopper GPU, through the public interface, beside torch._grouped_mm in bfloat16.

    python benchmarks/grouped.py [--peers FILE] [--only TEXT ...]

FILE is a Python module with `PEERS`, a dict of `make(ends, m, n, k) -> (run, expected)`. `ends` lists each expert's
end row, and `run()` launches one product on new random operands and returns a result that should be near `expected`.
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
from typing import NamedTuple

import numpy as np
import torch
from int4 import WORST_ERROR, load_peers, random
from timing import cold_copies, device_us

import unigemm

FP8 = "float8_e4m3fn"
HUMMING = "w4a8/humming_pdl"


class Case(NamedTuple):
    experts: int
    m: int
    n: int
    k: int
    routing: str = "skewed"

    def __str__(self):
        return f"{self.experts} experts {self.m}x{self.n}x{self.k} {self.routing}"

    @property
    def ends(self):
        """Each expert's end row. Skewed shares go as 1 / rank, and the ranks are shuffled."""
        rng = np.random.default_rng(0)
        shares = 1 / np.arange(1, self.experts + 1) if self.routing == "skewed" else np.ones(self.experts)
        return rng.multinomial(self.m, rng.permutation(shares / shares.sum())).cumsum().tolist()


# For our contender and its rival, the least ratio of the rival's time over ours.
TARGETS = {
    Case(64, m, 1536, 4096): {("bf16", "torch"): 1.0, ("fp8 x int4", "torch"): least, ("fp8 x int4", HUMMING): 1.0}
    for m, least in ((256, 3.0), (8192, 2.0))
}
CASES = [
    *TARGETS,
    *(Case(64, m, 1536, 4096, "uniform") for m in (256, 8192)),
    *(Case(8, m, 7168, 4096) for m in (32, 4096)),
    *(Case(128, m, 2048, 768) for m in (64, 16384)),
    *(Case(256, m, 512, 7168) for m in (512, 8192)),
]


def by_expert(x, w, ends):
    """The product, one expert at a time."""
    rows = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return torch.cat([x[own].float() @ weights.float() for own, weights in zip(rows, w, strict=True)])


def make_torch(ends, m, n, k):
    x, w, offsets = random(m, k), random(len(ends), n, k).mT, torch.tensor(ends, dtype=torch.int32, device="cuda")
    return functools.partial(torch._grouped_mm, x, w, offsets), lambda: by_expert(x, w, ends)


def make_ours(weights, block, ends, m, n, k):
    x, w, offsets = random(m, k), random(len(ends), n, k).mT, torch.tensor(ends, dtype=torch.int32, device="cuda")
    if weights:
        x, w = unigemm.quantize(x, FP8, block=(1, -1)), unigemm.quantize(w, weights, block=block)
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    plan = unigemm.plan(unigemm.GemmProblem(x, w, offsets=offsets, out=out))
    return plan, lambda: by_expert(*(operand.dequantize() if weights else operand for operand in (x, w)), ends)


OURS = {
    "bf16": functools.partial(make_ours, None, None),
    "fp8": functools.partial(make_ours, FP8, (-1, 1)),
    "fp8 x int4": functools.partial(make_ours, "int4", (128, 1)),
}


def makers(case, path):
    """For each contender, a function that makes a product on new operands."""
    peers = {name: make for name, make in load_peers(path).items() if name == HUMMING and case in TARGETS}
    found = {"torch": make_torch} | OURS | peers
    return {name: functools.partial(make, case.ends, case.m, case.n, case.k) for name, make in found.items()}


def warm(case, path):
    """Fills the compilers' disk caches."""
    for make in makers(case, path).values():
        make()
        torch.cuda.empty_cache()


def measure(case, path):
    """Each contender's time, and our kernels."""
    rivals = {}
    for name, make in makers(case, path).items():
        run, expected = make()
        expected = expected() if callable(expected) else expected
        error = float((run().float() - expected).norm() / expected.norm())
        if not error < WORST_ERROR:
            raise SystemExit(f"{case}: {name} is off by {error}")
        used_bytes = len(set(case.ends) - {0}) * case.n * case.k // 2
        rivals[name] = [run, *(make()[0] for _ in range(cold_copies(used_bytes) - 1))]
    return device_us(rivals, 2), [rivals[name][0].kernel for name in OURS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="the module that makes other libraries' products")
    parser.add_argument("--only", nargs="*", default=[""], help='parts of the names of cases, such as "4096 skewed"')
    options = parser.parse_args()
    cases = [case for case in CASES if any(text in str(case) for text in options.only)]
    workers = min(len(cases), len(os.sched_getaffinity(0)))
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(warm, path=options.peers), cases))

    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for case in cases:
        times, kernels = measure(case, options.peers)
        figures = "  ".join(f"{name} {time:.1f} us ({times['torch'] / time:.2f}x)" for name, time in times.items())
        print(f"{case!s:36} {figures}  [{'; '.join(kernels)}]", flush=True)
        for (ours, rival), least in TARGETS.get(case, {}).items():
            if rival in times:
                ratio = times[rival] / times[ours]
                print(f"    {ours}: {ratio:.2f}x {rival}; target {least:g}x: {'met' if ratio >= least else 'MISSED'}")


if __name__ == "__main__":
    main()
