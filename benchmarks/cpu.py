"""The reference backend beside numpy.matmul, and the cost of importing unigemm."""

import functools
import subprocess
import sys
import tempfile

import numpy as np
from timing import report, wall_us

import unigemm
from unigemm import GemmProblem, quantize

RNG = np.random.default_rng(0)


def compare(case, a, b, plain_a, plain_b, most, calls=1):
    times = wall_us(
        {"ours": lambda: unigemm.run(GemmProblem(a, b)), "numpy": lambda: plain_a @ plain_b}, calls, rounds=9
    )
    report(case, times["ours"] / 1000, times["numpy"] / 1000, f"numpy {plain_a.dtype}", most, "ms")


def narrow_weights(m, n, k, most):
    x, w = RNG.standard_normal((m, k), np.float32), RNG.standard_normal((n, k), np.float32).T
    x8 = quantize(x, "float8_e4m3fn", block=(1, -1))
    for name, a, b in [
        ("bfloat16", x.astype("bfloat16"), w.astype("bfloat16")),
        ("fp8", x8, quantize(w, "float8_e4m3fn", block=(-1, 1))),
        ("fp8 x int4, group 128", x8, quantize(w, "int4", block=(128, 1))),
        ("bfloat16 x int4, group 128", x.astype("bfloat16"), quantize(w, "int4", block=(128, 1))),
    ]:
        compare(f"{name} {m}x{n}x{k}", a, b, x, w, most)


def import_seconds():
    """With compiled bytecode, as pip installs it, even where the checkout may keep none."""
    with tempfile.TemporaryDirectory() as bytecode:
        python = [sys.executable, "-E", "-X", f"pycache_prefix={bytecode}", "-c"]
        names = "numpy", "unigemm"
        times = wall_us({x: functools.partial(subprocess.check_call, [*python, f"import {x}"]) for x in names})
    return (times["unigemm"] - times["numpy"]) / 1e6


if __name__ == "__main__":
    for dtype, side, most in (("float32", 1024, 1.1), ("float64", 1024, 1.1), ("float32", 64, None)):
        a, b = (RNG.standard_normal((side, side)).astype(dtype) for _ in range(2))
        compare(f"{dtype} {side} cubed", a, b, a, b, most, calls=5)
    narrow_weights(1024, 4096, 4096, 1.5)
    narrow_weights(8, 4096, 4096, None)
    added = import_seconds()
    print(f"import unigemm adds {added:.3f} s to NumPy's import  target 0.1 s: {'met' if added <= 0.1 else 'MISSED'}")
