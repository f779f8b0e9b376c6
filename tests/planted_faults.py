"""Results with one known fault each, computed with plain NumPy. benchmarks/verifier.py uses them too."""

import ml_dtypes
import numpy as np

from unigemm import GemmProblem, Quantized


def rounded(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return (x.clip(-top, top) if dtype.startswith("float8") else x).astype(dtype)


def narrow_sums(a, b, dtype):
    """Accumulates in `dtype`, 16 terms at a time as a matrix unit would."""
    total = np.zeros((len(a), b.shape[1]), dtype)
    for start in range(0, len(b), 16):
        total = (total.astype(float) + a[:, start : start + 16] @ b[start : start + 16]).astype(dtype)
    return total.astype(float)


def tf32(x):
    return ((x.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(float)


def dense_faults(rng, dtype, m, n, k, magnitude):
    stored = [(rng.standard_normal(shape) * magnitude).astype(dtype) for shape in ((m, k), (k, n))]
    bias = (rng.standard_normal(n) * magnitude**2 * k**0.5).astype(dtype)
    problem = GemmProblem(*stored, alpha=0.75, bias=bias)
    a, b, bias = (x.astype(float) for x in (*stored, bias))
    right = 0.75 * (a @ b) + bias
    stale = rng.standard_normal((m, n)) * magnitude**2
    faults = {
        "unwritten rows": ("unwritten rows", np.where(np.arange(m)[:, None] < m - 3, right, np.nan)),
        "unwritten column of zeros": ("unwritten column", np.where(np.arange(n) < n - 1, right, 0)),
        "unwritten columns of old data": ("unwritten columns", np.where(np.arange(n) < n - 5, right, stale)),
        "a transposed": ("a is read transposed", 0.75 * (a.reshape(k, m).T @ b) + bias),
        "b transposed": ("b is read transposed", 0.75 * (a @ b.reshape(n, k).T) + bias),
        "d transposed": ("d is written transposed", right.T.reshape(m, n)),
        "tail of k": (f"tail of k is missing: 37 of {k}", 0.75 * (a[:, :-37] @ b[:-37]) + bias),
        "last term": (f"tail of k is missing: 1 of {k}", 0.75 * (a[:, :-1] @ b[:-1]) + bias),
        "one term": ("term at k=99 is missing", right - 0.75 * np.outer(a[:, 99], b[99])),
        "alpha dropped": ("alpha (or a scale given as a number) is dropped", a @ b + bias),
        "alpha inverted": ("alpha (or a scale given as a number) is inverted", a @ b / 0.75 + bias),
        "bias dropped": ("bias is dropped", right - bias),
        "bias inverted": ("bias is inverted", right - 2 * bias),
        "bfloat16 sums": ("low-precision accumulation", 0.75 * narrow_sums(a, b, "bfloat16") + bias),
    }
    if dtype == "float32":
        faults["TF32"] = ("TF32", 0.75 * (tf32(a) @ tf32(b)) + bias)
        faults["float16 sums"] = ("low-precision accumulation", 0.75 * narrow_sums(a, b, "float16") + bias)
    return problem, right, faults


def quantized_faults(rng, dtype, m, n, k, magnitude):
    stored = rng.standard_normal((m, k)).astype("float8_e4m3fnuz")
    codes, zeros = rng.integers(0, 16, (k, n)), rng.integers(7, 10, (k // 128, n))
    row, group = ((rng.uniform(0.2, 0.6, shape) * magnitude).astype("float32") for shape in ((m, 1), zeros.shape))
    weights = Quantized(codes, group, zeros, block=(128, 1), dtype="uint4")
    problem = GemmProblem(Quantized(stored, row), weights, out_dtype=dtype)
    values, zero, scale = stored.astype(float), zeros.repeat(128, 0), group.repeat(128, 0).astype(float)
    a, b = values * row, (codes - zero) * scale
    faults = {
        "a scale dropped": ("scale of a is dropped", values @ b),
        "a scale inverted": ("scale of a is inverted", values / row @ b),
        "b scale dropped": ("scale of b is dropped", a @ (codes - zero)),
        "b scale inverted": ("scale of b is inverted", a @ ((codes - zero) / scale)),
        "nibbles swapped": ("nibbles of b are swapped", a @ ((codes[np.arange(k) ^ 1] - zero) * scale)),
        "zero point one high": ("zero point of b is off by one", a @ (b - scale)),
        "zero point one low": ("zero point of b is off by one", a @ (b + scale)),
        "FNUZ as OCP": ("a is FNUZ read as OCP", stored.view("float8_e4m3fn").astype(float) * row @ b),
    }
    return problem, a @ b, faults


def planted(seed, dtype, m=48, n=40, k=4096, magnitude=1.0):
    """Each fault's name, its problem, what the diagnosis must say, and its result. First come the right results."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore", invalid="ignore"):
        for family in (dense_faults, quantized_faults):
            problem, right, faults = family(rng, dtype, m, n, k, magnitude)
            yield "none", problem, None, rounded(right, dtype)
            yield from ((name, problem, cause, rounded(result, dtype)) for name, (cause, result) in faults.items())
