"""Few tokens by 16-bit or fp8 weights on a Hopper GPU, by default settings, beside torch.mm and torch._scaled_mm.

Each ratio is torch's time over ours: on cold weights back to back, on cold weights with a plain kernel after each
product, and on one set of weights that may stay in L2.
"""

import functools
import statistics
from typing import NamedTuple

import torch
from int4 import WORST_ERROR, random
from timing import device_us, kept_apart

import unigemm

# The kernel prefetches its first weights to L2, where those outlive the rest. So more is rotated than elsewhere.
COLD_BYTES = 800 << 20
MOST_COPIES = 64
ROUNDS = 7
TARGET, LEAST = 1.2, 1 / 1.03


class Case(NamedTuple):
    kind: str  # "fp8" has one scale for each operand, and "fp8 lines" one for each row of a and each column of b
    m: int
    n: int
    k: int

    def __str__(self):
        return f"{self.kind} {self.m}x{self.n}x{self.k}"


DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
TARGETED = [Case(kind, m, n, 4096) for kind in (*DTYPES, "fp8 lines") for n in (4096, 6144) for m in (1, 16)]
UNTUNED = [
    Case(kind, *sizes)
    for kind in ("bf16", "bf16 row-major", "fp8")
    for sizes in ((3, 4608, 3584), (8, 1280, 5120), (24, 18944, 3584), (48, 5120, 13824), (100, 3584, 3584))
]


def rivals_for(case):
    """Our calls and torch's, each on weights of its own. The first of each is checked."""
    kind, m, n, k = case
    dtype = DTYPES[kind.split()[0]]
    x, out = (
        random(m, k).to(dtype),
        torch.empty(m, n, device="cuda", dtype=dtype if dtype.itemsize > 1 else torch.bfloat16),
    )
    scales = [torch.rand(shape if "lines" in kind else (), device="cuda") + 0.5 for shape in ((m, 1), (1, n))]

    def ours(w):
        operands = map(unigemm.Quantized, (x, w), scales) if dtype.itemsize == 1 else (x, w)
        return unigemm.plan(unigemm.GemmProblem(*operands, out=out))

    def theirs(w):
        if dtype.itemsize == 1:
            return functools.partial(torch._scaled_mm, x, w, *scales, out_dtype=out.dtype, out=out)
        return functools.partial(torch.mm, x, w, out=out)

    rivals, copies = {}, min(MOST_COPIES, -(-COLD_BYTES // (n * k * dtype.itemsize)))
    for name, make in (("ours", ours), ("torch", theirs)):
        weights = (random(copies, k, n) if "row-major" in kind else random(copies, n, k).mT).to(dtype)
        rivals[name] = [make(w) for w in weights]
        expected = x.float() @ weights[0].float() * (scales[0] * scales[1] if dtype.itemsize == 1 else 1)
        error = float((rivals[name][0]().float() - expected).norm() / expected.norm())
        if not error < WORST_ERROR:
            raise SystemExit(f"{case}: {name} is off by {error}")
    return rivals


def measure(case, least):
    """Prints a case, and returns its ratio back to back."""
    rivals = rivals_for(case)
    cold = device_us(rivals, rounds=ROUNDS)
    followed = kept_apart(rivals)
    apart, warm = (
        device_us(each, rounds=ROUNDS) for each in (followed, {name: runs[:1] for name, runs in rivals.items()})
    )
    ratio, *others = (times["torch"] / times["ours"] for times in (cold, apart, warm))
    verdict = f"target {least:.2f}x: {'met' if ratio >= least else 'MISSED'}"
    print(
        f"{case!s:30} {cold['ours']:6.2f} us, torch {cold['torch']:6.2f}: {ratio:.3f}x; {verdict}; "
        f"apart {others[0]:.2f}x, warm {others[1]:.2f}x  [{rivals['ours'][0].kernel[:32]}]",
        flush=True,
    )
    return ratio


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name, cases, least in (("targeted", TARGETED, TARGET), ("untuned", UNTUNED, LEAST)):
        ratios = [measure(case, least) for case in cases]
        print(f"{name}: {statistics.geometric_mean(ratios):.3f}x, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
