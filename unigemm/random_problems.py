"""Seeded problems for a spec."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unigemm.arrays.library import Library, check_fits
from unigemm.device import Device
from unigemm.dtypes import FOUR_BIT
from unigemm.host_memory import host_view
from unigemm.host_numbers import Array, round_to
from unigemm.layout import WHOLE, ArraySpec, OperandSpec
from unigemm.plugins import find_device
from unigemm.problem import GemmProblem
from unigemm.quantized import Quantized
from unigemm.random_data import RandomData
from unigemm.spec import GemmSpec
from unigemm.transfer import upload

# Longer arrays repeat this many draws, a prime, so that no row or tile repeats another.
_PERIOD = 1_000_003
_SPARSE = 1000  # an array that spans this many times its own size has zeros in its gaps


def _without_rows(row: ArraySpec, *, by_group: bool = False) -> ArraySpec:
    """An array of one row as callers give it: a vector, or one for each group."""
    kept = (0, -1) if by_group else (-1,)
    return row._replace(shape=tuple(row.shape[i] for i in kept), strides=tuple(row.strides[i] for i in kept))


class _Maker:
    def __init__(self, data: RandomData, given: Mapping[str, Array], library: Library, device: Device) -> None:
        self.data, self.given, self.library, self.device = data, given, library, device

    def array(self, role: str, layout: ArraySpec) -> Any:
        low, high = layout.span
        check_fits(high - low, self.device, f"{role}, of shape {layout.shape},")
        count = (high - low) // layout.itemsize
        values = round_to(self.data.draw(role, min(count, _PERIOD)), layout.dtype)
        sparse = count > _SPARSE * layout.size
        memory = np.zeros(count, values.dtype) if sparse else np.resize(values, count)
        array = host_view(memory.ctypes.data - low, layout, memory)
        if role in self.given or sparse:
            array[...] = self.given[role] if role in self.given else np.resize(values, layout.shape)
        self.data.arrange(role, array)
        return upload(array, self.library, self.device, layout)

    def offsets(self, layout: ArraySpec) -> Any:
        vector = _without_rows(layout)
        memory = np.zeros(vector.span[1] - vector.span[0], np.uint8)
        array = host_view(memory.ctypes.data - vector.span[0], vector, memory)
        array[...] = self.data.offsets()
        return upload(array, self.library, self.device, vector)

    def operand(self, role: str, operand: OperandSpec, *, grouped: bool = False) -> Any:
        values, four_bit = operand.values, operand.values.dtype in FOUR_BIT
        layouts = list(operand.arrays)
        if four_bit:
            shared = not any(any(array.strides[:-2]) for array in layouts if array)
            batch = values.shape[:-2] if grouped else () if shared else values.distinct_shape[:-2]
            layouts = [array and ArraySpec.dense(array.dtype, (*batch, *array.shape[-2:])) for array in layouts]
            layouts[0] = ArraySpec.dense("int8", (*batch, *values.shape[-2:]), column_major=True)
        roles = role, f"{role}_scale", f"{role}_zero"
        arrays = [layout and self.array(name, layout) for name, layout in zip(roles, layouts, strict=True)]
        if not (four_bit or operand.scale or operand.zero):
            return arrays[0]
        return Quantized(*arrays, block=operand.block if any(layouts[1:]) else WHOLE, dtype=values.dtype)


def random_offsets(spec: GemmSpec, device: Device, seed: int, library: Library) -> Any:
    """Other offsets for a problem of `spec`, or None if it has none."""
    return spec.offsets and _Maker(RandomData(spec, seed, "normal"), {}, library, device).offsets(spec.offsets)


def random_problem(
    spec: GemmSpec,
    device: object,
    seed: int,
    init: str,
    library: Library | None = None,
    given: Mapping[str, Array] | None = None,
) -> GemmProblem:
    """A problem with the shapes, strides and alignment of `spec`, in `library` or the device's own.

    `given` has values, by role, that take the place of random ones. Offsets are always random.
    """
    place = find_device(device)
    maker = _Maker(RandomData(spec, seed, init), given or {}, library.owner(place) if library else place.library, place)
    check_fits(sum(array.nbytes for array in spec.arrays.values()), place, f"a problem of {spec.m}x{spec.n}x{spec.k}")
    a, b = maker.operand("a", spec.left), maker.operand("b", spec.right, grouped=bool(spec.offsets))
    bias = spec.bias and _without_rows(spec.bias, by_group=bool(spec.offsets))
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
        offsets=spec.offsets and maker.offsets(spec.offsets),
        precision=spec.precision,
    )
