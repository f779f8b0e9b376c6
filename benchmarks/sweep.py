"""Device time beside torch over random dense products, back to back and with a plain kernel after each.

python benchmarks/sweep.py [SEED]
"""

import functools
import random
import statistics
import sys

import torch
from timing import cold_copies, device_us, kept_apart, random_tensor, report

import unigemm
from unigemm import GemmProblem, GemmSpec, Quantized

COUNT, SEED, ROUNDS = 420, 12, 5
FP8 = "float8_e4m3fn"


def random_specs(seed):
    """Each product's sizes are log-uniform up to 512, 2048 or 8192, so most are small."""
    draw, specs = random.Random(seed), []
    while len(specs) < COUNT:
        dtype = draw.choice(["bfloat16"] * 4 + ["float16"] * 3 + ["float32"] * 2 + [FP8])
        top = draw.choice([9, 11, 13])
        unit = 16 if dtype == FP8 else draw.choice([8, 8, 8, 8, 64, 1])
        m = round(2 ** draw.uniform(0, top))
        n, k = (max(1, round(2 ** draw.uniform(4, top) / unit)) * unit for _ in range(2))
        batch = draw.choice([1] * 7 + [draw.randint(2, 40)])
        if m * n * k * batch > 2**35 or n * k * batch > 2**26:
            continue
        if dtype == FP8:
            options = {"a_block": (1, -1), "b_block": (-1, 1), "d": "bfloat16"}
        elif batch > 1:
            options = {"batch": batch}
        else:
            options = {"b": f"{dtype}:{n},1"} if draw.random() < 0.3 else {}
        specs.append(GemmSpec(m, n, k, a=dtype, **options))
    return specs


def make_rivals(spec):
    a, out, rivals = random_tensor(spec.a), random_tensor(spec.d), {"ours": [], "torch": []}
    scales = spec.a_scale and (torch.rand(spec.m, 1, device="cuda"), torch.rand(1, spec.n, device="cuda"))
    for _ in range(cold_copies(spec.b.nbytes, 24)):
        b = random_tensor(spec.b)
        if scales:
            rivals["torch"].append(functools.partial(torch._scaled_mm, a, b, *scales, out_dtype=out.dtype, out=out))
            operands = Quantized(a, scales[0]), Quantized(b, scales[1])
        else:
            rivals["torch"].append(functools.partial(torch.matmul, a, b, out=out))
            operands = a, b
        rivals["ours"].append(unigemm.plan(GemmProblem(*operands, out=out)))
    return rivals


def main(seed):
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    ratios = {"back to back": [], "apart": []}
    for spec in random_specs(seed):
        rivals = make_rivals(spec)
        try:
            rivals["torch"][0]()
        except RuntimeError as error:
            print(f"{spec}: torch does not run it: {str(error).splitlines()[0]}")
            continue
        for way, calls in zip(ratios, (rivals, kept_apart(rivals)), strict=True):
            times = device_us(calls, 8, ROUNDS)
            report(f"{spec} on {rivals['ours'][0].kernel}, {way}", *times.values(), "torch", 1.03)
            ratios[way].append(times["ours"] / times["torch"])
    for way, found in ratios.items():
        gain, missed = 1 / statistics.geometric_mean(found), sum(ratio > 1.03 for ratio in found)
        print(f"{len(found)} products, {way}: {gain:.3f}x torch's speed; {missed} missed, the worst {max(found):.3f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else SEED)
