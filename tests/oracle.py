"""The right answer to a problem, worked out from its definition with none of the product's arithmetic."""

import ml_dtypes
import numpy as np

import unigemm


def host(array):
    with np.errstate(invalid="ignore"):
        return unigemm.to_numpy(array).astype(np.float64)


def dequantized(operand):
    if not isinstance(operand, unigemm.Quantized):
        return host(operand)
    values = host(operand.values)
    if operand.dtype == "float4_e2m1fn":
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = np.concatenate([magnitudes, -magnitudes])[values.astype(int)]

    def per_element(grid, absent):
        if grid is None or isinstance(grid, float):
            return absent if grid is None else grid
        grid = np.atleast_2d(host(grid))
        for axis, extent in zip((-2, -1), operand.block, strict=True):
            if grid.shape[axis] > 1:
                grid = grid.take(np.arange(values.shape[axis]) // extent, axis)
        return grid

    return (values - per_element(operand.zero, 0)) * per_element(operand.scale, 1)


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.where(x < 0, 0, x),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def expected(problem):
    """The exact result, and the sum of the magnitudes that went into each element."""
    a, b = dequantized(problem.a), dequantized(problem.b)
    c, bias = (None if addend is None else host(addend) for addend in (problem.c, problem.bias))
    if problem.offsets is None:
        return _expected_plain(problem, a, b, c, bias)
    exact, size = np.zeros((2, len(a), b.shape[-1]))
    c = None if c is None else np.broadcast_to(c, exact.shape)
    start = 0
    for group, end in enumerate(host(problem.offsets).astype(int)):
        own_c, own_bias = None if c is None else c[start:end], bias if np.ndim(bias) < 2 else bias[group]
        exact[start:end], size[start:end] = _expected_plain(problem, a[start:end], b[group], own_c, own_bias)
        start = end
    return exact, size


def _expected_plain(problem, a, b, c, bias):
    x, size = problem.alpha * (a @ b), abs(problem.alpha) * (abs(a) @ abs(b))
    beta = 1 if problem.beta is None else problem.beta
    for factor, addend in ((beta, c), (1, bias)):
        if addend is not None and factor:
            x, size = x + factor * addend, size + abs(factor * addend)
    scale = 1 if problem.out_scale is None else problem.out_scale
    scale = scale if isinstance(scale, int | float) else host(scale).item()
    return scale * ACTIVATIONS[problem.activation](x), abs(scale) * size


def relative_slack(spec, gpu, lowered):
    """How much of an element's magnitudes the arithmetic of a short sum may lose."""
    if spec.accumulator == "float64" or (spec.accumulator == "int32" and spec.d.dtype == "int32"):
        return 1e-13
    if (gpu or lowered) and spec.a.dtype in ("float16", "bfloat16") and (spec.b_scale or spec.b_zero):
        return float(ml_dtypes.finfo(spec.a.dtype).eps) / 2
    folds = spec.precision == "fast" and spec.a.dtype.startswith("float8") and spec.b.dtype == "int4"
    if gpu and folds and spec.b_block[0] > 0:  # each weight may be rounded to e4m3
        return 2**-4
    coarse = spec.a.dtype.startswith("float8") or spec.precision == "fast"
    hardware_tanh = gpu and spec.activation == "gelu_tanh"
    return 2e-3 if gpu and coarse else 1e-5 if hardware_tanh else 2e-6


def assert_right(problem, result, want=None, *, lowered=False):
    """`want` is `expected(problem)`, for a problem that has since overwritten its c."""
    exact, size = want or expected(problem)
    got, dtype = unigemm.to_numpy(result), problem.spec.d.dtype
    assert got.dtype.name == dtype
    assert got.shape == exact.shape
    slack = relative_slack(problem.spec, problem.device != "cpu", lowered) * size
    if dtype.startswith("int"):
        exact, bound = exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), 0.5 + slack
    else:
        info = ml_dtypes.finfo(dtype)
        exact = exact.clip(float(info.min), float(info.max)) if info.bits == 8 else exact
        bound = float(info.eps) / 2 * (abs(exact) + slack) + float(info.smallest_subnormal) / 2 + slack
        overflows = abs(exact) + slack > float(info.max)
        got = np.where(overflows & np.isinf(host(got)) & (np.sign(host(got)) == np.sign(exact)), exact, host(got))
    wrong = ~(abs(host(got) - exact) <= bound)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong, the first at {np.argwhere(wrong)[0]}: "
        f"{host(got)[wrong][0]} for {exact[wrong][0]} in {problem}"
    )
