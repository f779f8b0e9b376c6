"""Reads and writes DLPack capsules."""

import ctypes
from typing import Any

from unigemm.arrays.library import Described
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.host_memory import host_view
from unigemm.layout import ArraySpec, alignment_of
from unigemm.plugins import find_device

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FIXED_WIDTH = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor inside a capsule, and its flags. The old format cannot say that memory may be written."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), _READ_ONLY
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags


def _dtype(code: int, bits: int) -> str:
    return _FIXED_WIDTH.get(code) or f"{_FAMILIES.get(code, f'(DLPack code {code}) ')}{bits}"


def describe_capsule(capsule: object, name: str) -> Described:
    """What a capsule holds. It stays unconsumed, so dropping it releases the producer's array."""
    tensor, flags = _open(capsule)
    kind = next((kind for kind, code in DEVICE_TYPES.items() if code == tensor.device_type), None)
    if kind is None or flags & _COPIED or tensor.lanes != 1:
        raise InvalidProblem(f"{name} cannot be shared as plain CPU, CUDA or HIP memory; convert it to NumPy or CuPy")
    dtype, shape = _dtype(tensor.code, tensor.bits), tensor.shape[: tensor.ndim] if tensor.ndim else []
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ArraySpec.dense(dtype, shape).strides
    pointer = tensor.data + tensor.byte_offset
    device = find_device("cpu" if kind == "cpu" else f"{kind}:{tensor.device_id}")
    spec = ArraySpec.strided(dtype, shape, strides, alignment_of(pointer))
    return Described(pointer, spec, device, not flags & _READ_ONLY)


def make_capsule(array: Described, owner: object, max_version: tuple[int, int] | None = None) -> Any:
    """A capsule for memory that `owner` keeps alive.

    NumPy exports a view of integers and manages its lifetime; only the dtype and the device are then corrected.
    """
    spec = array.spec
    integers = host_view(array.pointer, spec, owner).view(f"u{spec.itemsize}")
    capsule = integers.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code = next(c for c in (*_FAMILIES, *_FIXED_WIDTH) if _dtype(c, DTYPES[spec.dtype].bits) == spec.dtype)
    tensor.device_type, tensor.device_id = DEVICE_TYPES[array.device.kind], array.device.index
    return capsule
