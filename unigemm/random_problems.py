"""Seeded problems for a spec."""

import math
from typing import Any

import numpy as np

from unigemm.arrays.library import Library, check_fits
from unigemm.device import Device
from unigemm.dtypes import DTYPES, FOUR_BIT, saturates
from unigemm.errors import InvalidProblem
from unigemm.host_memory import host_view
from unigemm.host_numbers import Array, round_to
from unigemm.layout import WHOLE, ArraySpec, OperandSpec
from unigemm.plugins import find_device
from unigemm.problem import GemmProblem
from unigemm.quantized import Quantized
from unigemm.spec import GemmSpec
from unigemm.transfer import upload

INITS = ("normal", "uniform", "exact", "ones")

# Longer arrays repeat this many draws, a prime, so that no row or tile repeats another.
_PERIOD = 1_000_003
# "exact" gives a this many bits: more than a cheaper mode keeps, but few enough that every sum is exact.
_EXACT_BITS = {"float64": 30, "float32": 13, "float16": 6, "bfloat16": 6}


class _Maker:
    def __init__(self, spec: GemmSpec, library: Library, device: Device, seed: int, init: str) -> None:
        self.spec, self.library, self.device, self.init = spec, library, device, init
        self.rng = np.random.default_rng(seed)

    def _draw(self, role: str, dtype: str, count: int) -> Array:
        """Values for an array; for 4-bit weights, codes."""
        rng, spec, kind = self.rng, self.spec, DTYPES[dtype]
        middle = (8 if spec.b_zero else 1) * (spec.b.dtype == "uint4" and role in ("b", "b_zero"))
        if self.init == "ones":
            return np.full(count, middle // 8 * 8 + (not role.endswith("zero")) + (dtype == "float4_e2m1fn"), float)
        if role.endswith("zero"):
            return middle + rng.integers(0, 2, count) * (1 if kind.integer else 0.5)
        if role.endswith("scale"):
            values = DTYPES[getattr(spec, role[0]).dtype] if role != "out_scale" else kind
            unit = 2.0 ** (2 - values.digits) if values.integer and self.init != "exact" else 1.0
            # Keeps results within the range of a narrow type.
            unit /= 2.0 ** round(math.log2(spec.k + 1) / 2) if role == "out_scale" and saturates(spec.d.dtype) else 1
            return unit * (2.0 ** -rng.integers(0, 2, count) if self.init == "exact" else rng.uniform(0.5, 1.5, count))
        if dtype == "float4_e2m1fn":
            return rng.choice([0.0, 2.0, 10.0], count) if self.init == "exact" else rng.integers(0, 16, count) * 1.0
        if self.init == "exact":
            steps = 2 ** _EXACT_BITS.get(dtype, 0) if role == "a" else 1
            return np.asarray(middle + rng.integers(-steps, steps + 1, count) / steps)
        if kind.integer:
            return np.floor(rng.uniform(max(kind.lowest, -128), min(kind.highest, 127) + 1, count))
        return rng.standard_normal(count) if self.init == "normal" else rng.uniform(-1, 1, count)

    def array(self, role: str, layout: ArraySpec, drawn_as: str | None = None) -> Any:
        low, high = layout.span
        check_fits(high - low, self.device, f"{role}, of shape {layout.shape},")
        count = (high - low) // layout.itemsize
        values = round_to(self._draw(role, drawn_as or layout.dtype, min(count, _PERIOD)), layout.dtype)
        memory = np.resize(values, count)
        return upload(host_view(memory.ctypes.data - low, layout, memory), self.library, self.device, layout)

    def operand(self, role: str, operand: OperandSpec) -> Any:
        values, four_bit = operand.values, operand.values.dtype in FOUR_BIT
        layouts = list(operand.arrays)
        if four_bit:
            shared = not any(any(array.strides[:-2]) for array in layouts if array)
            batch = () if shared else values.distinct_shape[:-2]
            layouts = [array and ArraySpec.dense(array.dtype, (*batch, *array.shape[-2:])) for array in layouts]
            layouts[0] = ArraySpec.dense("int8", (*batch, *values.shape[-2:]), column_major=True)
        parts = (role, values.dtype), (f"{role}_scale", None), (f"{role}_zero", None)
        arrays = [
            layout and self.array(name, layout, kind) for layout, (name, kind) in zip(layouts, parts, strict=True)
        ]
        if not (four_bit or operand.scale or operand.zero):
            return arrays[0]
        return Quantized(*arrays, block=operand.block if any(layouts[1:]) else WHOLE, dtype=values.dtype)


def random_problem(spec: GemmSpec, device: object, seed: int, init: str, library: Library | None = None) -> GemmProblem:
    """A problem with the shapes, strides and alignment of `spec`, in `library` or the device's own."""
    if init not in INITS:
        raise InvalidProblem(f"init is {init!r}; use one of {', '.join(INITS)}")
    place = find_device(device)
    maker = _Maker(spec, library.owner(place) if library else place.library, place, seed, init)
    check_fits(sum(array.nbytes for array in spec.arrays.values()), place, f"a problem of {spec.m}x{spec.n}x{spec.k}")
    a, b = maker.operand("a", spec.left), maker.operand("b", spec.right)
    bias = spec.bias and ArraySpec(spec.bias.dtype, spec.bias.shape[-1:], spec.bias.strides[-1:], spec.bias.alignment)
    out_scale: Any = None if spec.out_factor == 1 else spec.out_factor
    if spec.out_scale:
        out_scale = maker.array("out_scale", spec.out_scale._replace(shape=(1,), strides=(0,)))
    dense = spec.d == ArraySpec.dense(spec.d.dtype, spec.d.shape)
    return GemmProblem(
        a,
        b,
        c=spec.c and maker.array("c", spec.c),
        alpha=spec.alpha,
        beta=spec.beta,
        bias=bias and maker.array("bias", bias),
        activation=spec.activation,
        out_scale=out_scale,
        out_dtype=spec.d.dtype,
        out=None if dense else maker.library.empty(spec.d, place, "out")[0],
        precision=spec.precision,
    )
