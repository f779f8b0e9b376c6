"""Seeded specs that cross every feature with every kind of layout."""

import random

from unigemm import GemmSpec
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8, OPERANDS, RESULTS, WIDE_FLOATS

FAMILIES = [
    *[(name, name) for name in (*WIDE_FLOATS, "int8")],
    *[("float8_e4m3fn", "float8_e4m3fn")] * 3,
    *[("float8_e4m3fn", "int4")] * 2,
    *[(a, None) for a in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float16", "bfloat16", "int8")],
    *[(None, None)] * 2,
]


def layout(rng, dtype, shape, *, negative_strides, writable=False):
    """Text for an array that may be transposed, padded, stepped, reversed, broadcast or unaligned."""
    if rng.random() < 0.45:
        return dtype
    order = list(range(len(shape)))
    if rng.random() < 0.5:
        order[-2:] = order[:-3:-1]
    if rng.random() < 0.15:
        rng.shuffle(order)
    strides, step = [0] * len(shape), rng.choice([1, 1, 1, 1, 2])
    for axis in reversed(order):
        broadcast = not writable and rng.random() < (0.3 if axis < len(shape) - 2 else 0.04)
        strides[axis] = 0 if broadcast else step * (-1 if negative_strides and rng.random() < 0.08 else 1)
        step *= 1 if broadcast else max(1, shape[axis]) + rng.choice([0, 0, 0, 3, 16])
    alignment = rng.choice([16, 16, 16, DTYPES[dtype].numpy.itemsize])
    return f"{dtype}:{','.join(map(str, strides))}@{alignment}"


def quantization(rng, role, dtype):
    if dtype not in (*FP8, "int8", *FOUR_BIT) or rng.random() < 0.25:
        return {}
    along_k = rng.choice([-1, -1, -1, 128, 128, 32, 16, 7] if role == "b" else [-1, -1, -1, -1, 128, 128, 5])
    other = rng.choice([1, 1, 1, -1, 128, 3])
    given = {
        f"{role}_block": (along_k, other) if role == "b" else (other, along_k),
        f"{role}_scale": rng.choice(["float32", "float32", "float32", "float16", "bfloat16", "float8_e4m3fn"]),
    }
    if dtype in ("int4", "uint4", "int8") and rng.random() < (0.15 if dtype == "int8" else 0.5):
        given[f"{role}_zero"] = rng.choice(["int8", "int8", "int8", "float16"])
    return given


def random_spec(seed, *, negative_strides=True, grouped=False):
    rng = random.Random(seed)
    a, b = rng.choice(FAMILIES)
    a, b = (a, b or rng.choice(FOUR_BIT)) if a else (rng.choice(OPERANDS), rng.choice([*OPERANDS, "int4"]))
    aligned = rng.random() < 0.5
    m = rng.choice([1, 3, 16, 32, 48, 130] if aligned else [0, 1, 2, 5, 17, 67, 131])
    n = rng.choice([16, 64, 144, 256] if aligned else [1, 2, 7, 33, 130])
    k = rng.choice([32, 128, 256, 384] if aligned else [0, 1, 3, 31, 129, 300])
    batch = rng.choice([(), (), (), (3,), (2,), (2, 3), (1, 2)])
    batch, groups = ((), rng.choice([1, 2, 3, 7])) if grouped else (batch, None)

    def array(dtype, *shape, **options):
        return layout(rng, dtype, (*batch, *shape), negative_strides=negative_strides, **options)

    usual = a if a in WIDE_FLOATS else "int32" if a == b == "int8" else "bfloat16"

    def result_dtype():
        return usual if rng.random() < 0.7 else rng.choice(RESULTS)

    epilogue = {
        "c": array(result_dtype(), m, n),
        "bias": result_dtype(),
        "alpha": rng.choice([0.5, -2.0, 0.3]),
        "activation": rng.choice(["relu", "silu", "gelu_tanh"]),
        "out_scale": rng.choice([0.25, "float32", "float16"]),
    }
    epilogue = {name: value for name, value in epilogue.items() if rng.random() < 0.25}
    return GemmSpec(
        *(m, n, k),
        batch=batch,
        groups=groups,
        offsets=groups and rng.choice(["int32", "int32", "int64", "int32:0,2@4"]),
        a=array(a, m, k),
        b=b if b in FOUR_BIT else array(b, *[groups] * grouped, k, n),
        d=array(result_dtype(), m, n, writable=True),
        beta=rng.choice([1, 0.5, -3]) if "c" in epilogue else None,
        precision=rng.choice(["full"] * 5 + ["normwise", "fast"]),
        **quantization(rng, "a", a),
        **quantization(rng, "b", b),
        **epilogue,
    )
