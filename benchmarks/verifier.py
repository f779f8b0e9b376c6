"""How often the verifier is wrong, both ways, beside Composable Kernel's fixed table.

python benchmarks/verifier.py right --device cuda:0   # correct kernels on random problems
python benchmarks/verifier.py wrong                   # planted faults, on the CPU
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import unigemm
from unigemm import GemmSpec

DATA = ("normal", "constant", "positive", "heavy", "tiny", "huge", "cancelling")
FP8 = "a=float8_e4m3fn d=bfloat16"
FAMILIES = [
    *("a=float64", "a=float32", "a=float16", "a=bfloat16", "a=float16 d=float32", "a=bfloat16 d=float32"),
    *("a=int8", "a=int8 a_block=[1,-1] b_block=[-1,1] d=float16", "a=float32 precision=fast"),
    *("a=float32 c=float32 alpha=0.3 beta=-2 activation=silu", "a=bfloat16 bias=bfloat16 activation=gelu_tanh"),
    *("a=float16 c=float16 bias=float16 activation=relu", "a=bfloat16 b=int8 b_block=[-1,1]"),
    *(FP8, f"{FP8} d=float32", f"{FP8} d=float32 precision=fast", f"{FP8} b=float8_e5m2", "a=float8_e4m3fnuz"),
    *(f"{FP8} a_block=[1,-1] b_block=[-1,1]", f"{FP8} a_block=[1,128] b_block=[128,128] d=float32"),
    *(f"{FP8} a_scale=float32 out_scale=float32 d=float8_e4m3fn", f"{FP8} b=int4 d=float16 alpha=0.0625"),
    *(f"{FP8} b=int4 a_block=[1,-1] b_block=[128,1] d=float32", "a=bfloat16 b=int4 b_block=[128,1] b_scale=bfloat16"),
    "a=float16 b=uint4 b_block=[64,1] b_scale=float16 b_zero=int8",
]
LONGEST_K = 65536


def random_spec(family, rng):
    """Sizes are log-uniform, within a budget that keeps the float64 comparison quick."""
    k = min(LONGEST_K, round(2 ** rng.uniform(0, 16.5)))
    side = min(512, max(16, 2**19 // k))
    m, n = (round(side ** rng.random()) for _ in range(2))
    n, k = (-(-n // 16) * 16, -(-k // 16) * 16) if rng.random() < 0.7 else (n | 1, (k - 1) | 1)
    if "int4" in family:  # as in a model, a few sets of weights meet many batch sizes
        n, k = rng.choice([(16, LONGEST_K), (72, 4096), (512, 384), (37, 1001)])
    return GemmSpec.parse(f"m={m} n={n} k={k} {family}")


def judge_right_results(family, seeds, device):
    counts, notes = Counter(), []
    for seed in seeds:
        data, spec = DATA[seed % len(DATA)], random_spec(family, random.Random(seed))
        problem = spec.random(device, seed, init=data)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", unigemm.KernelWarning)
            result = unigemm.run(problem)
        found = unigemm.verify(problem, result)
        set_aside = [str(warning.message) for warning in caught if warning.category is unigemm.KernelWarning]
        counts.update([(data, found.verdict), *[(data, "set aside")] * len(set_aside)])
        counts[data, "ck"] += not unigemm.verify(problem, result, tolerances="ck")
        if set_aside or found.verdict == "failed" or (data == "normal" and not found.ok):
            notes.append(f"seed {seed}, {data}, {spec}, {unigemm.plan(problem)}: {found} {set_aside}")
    return counts, notes


def right(device, count, jobs):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    counts = Counter()
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        shares = [(family, range(index, count, len(FAMILIES))) for index, family in enumerate(FAMILIES)]
        for future in concurrent.futures.as_completed(
            [pool.submit(judge_right_results, *x, device) for x in shares[::-1]]
        ):
            counts += future.result()[0]
            for note in future.result()[1][:5]:
                print(note, flush=True)
    columns = ("passed", "suspect", "failed", "set aside", "ck")
    print("| Data | Passed | Suspect | Failed | Kernels set aside | Failed by CK's table |\n" + "|---" * 6 + "|")
    for data in DATA:
        print(f"| {data} | " + " | ".join(f"{counts[data, column]:,}" for column in columns) + " |")
    return not (counts["normal", "suspect"] or any(counts[data, x] for data in DATA for x in ("failed", "set aside")))


def wrong(seeds):
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from planted_faults import planted

    print("| Result | Operands' size | Faults | Caught | Named | Caught by CK's table |\n" + "|---" * 6 + "|")
    met = True
    for dtype in ("float32", "float16", "bfloat16"):
        for magnitude in (1, 0.01):
            counts = Counter()
            for seed in range(seeds):
                for name, problem, cause, result in planted(seed, dtype, magnitude=magnitude):
                    if cause:
                        found = unigemm.verify(problem, result)
                        named = cause in str(found)
                        ck = not unigemm.verify(problem, result, tolerances="ck")
                        counts.update(faults=1, caught=not found.ok, named=named, ck=ck)
                        if not named:
                            print(f"seed {seed}, {dtype}, {name}: {found}", file=sys.stderr)
            print(f"| {dtype} | {magnitude} | " + " | ".join(str(int(n)) for n in counts.values()) + " |", flush=True)
            met &= counts["named"] == counts["faults"]
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", choices=["right", "wrong"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=10_000, help="of right results")
    parser.add_argument("--seeds", type=int, default=10, help="for each planted fault")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    met = right(options.device, options.count, options.jobs) if options.results == "right" else wrong(options.seeds)
    print("target met" if met else "target MISSED")
