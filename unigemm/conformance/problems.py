"""Makes the problem of a case."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from unigemm.conformance.catalogue import Case
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.host_numbers import Array
from unigemm.layout import Shape
from unigemm.problem import GemmProblem
from unigemm.quantized import Quantized
from unigemm.random_problems import random_problem
from unigemm.transfer import upload


def literal_array(given: Any, shape: Shape, dtype: str) -> Array:
    """An array as literals.toml gives it, ready to broadcast to `shape`."""
    if given == "identity":
        return np.eye(shape[-2], shape[-1])
    if given == "every byte":
        return np.arange(256, dtype=np.uint8).view(DTYPES[dtype].numpy).reshape(shape)
    values = np.atleast_2d(np.array(given, np.float64))
    for axis in (-2, -1):
        values = values.repeat(shape[axis] // values.shape[axis], axis) if values.shape[axis] > 1 else values
    return values


def _from_packed(arguments: Mapping[str, Any], device: Device) -> Quantized:
    def array(dtype: str, shape: Shape, values: float) -> Any:
        stored = np.full(shape, values, dtype)
        return upload(stored.view(np.int32) if dtype == "uint32" else stored, device.library, device)

    return Quantized.from_packed(**{name: array(**x) if isinstance(x, dict) else x for name, x in arguments.items()})


def make_problem(case: Case, device: Device, seed: int = 0) -> GemmProblem:
    """The case's problem on `device`. Its data depends only on its name and `seed`."""
    arrays, literal = case.spec.arrays, case.literal
    given = {role: literal_array(literal[role], x.shape, x.dtype) for role, x in arrays.items() if role in literal}
    made = random_problem(case.spec, device, zlib.crc32(case.name.encode()) + seed, case.data, given=given)
    changes: dict[str, Any] = {"beta": literal["beta"]} if "beta" in literal else {}
    if "packed" in literal:
        changes["b"] = _from_packed(literal["packed"], device)
    if case.format:
        changes["b"] = Quantized.from_packed(**made.b.to_packed(case.format))
    return made.replace(**changes)
