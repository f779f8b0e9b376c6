"""Finds the adapter for an array. No array library is imported before one of its arrays is seen."""

import importlib
from collections.abc import Callable, Collection, Hashable
from typing import Any

from unigemm.arrays.library import Described, Library
from unigemm.dtypes import dtype_name, is_number
from unigemm.errors import InvalidProblem

Reader = Callable[[Any, list[Any], list[int], int], Hashable]

_ADAPTERS = {"numpy.ndarray": "numpy_library", "torch.Tensor": "torch_library", "cupy.ndarray": "cupy_library"}
_libraries: dict[type, Library] = {}


def register(array_type: type, library: Library) -> None:
    """Makes a plugin's own array type known."""
    _libraries[array_type] = library


def _find_library(array_type: type) -> Library | None:
    if array_type not in _libraries:
        names = (f"{base.__module__}.{base.__name__}" for base in array_type.__mro__)
        general = "dlpack_library" if hasattr(array_type, "__dlpack__") else None
        module = next((_ADAPTERS[name] for name in names if name in _ADAPTERS), general)
        if module is None:
            return None
        register(array_type, importlib.import_module(f"{__name__}.{module}").LIBRARY)
    return _libraries[array_type]


def library_of(array: object, name: str) -> Library:
    """The adapter for `array`, or an error that calls it `name`."""
    library = _find_library(type(array))
    if library is None:
        raise InvalidProblem(f"{name} is a {type(array).__name__}; pass a NumPy, CuPy, torch or other DLPack array")
    return library


def describe(array: object, name: str, dtypes: Collection[str]) -> Described:
    """The place and layout of an array, whose dtype must be among `dtypes`."""
    described = library_of(array, name).describe(array, name)
    spec = described.spec
    dtype_name(spec.dtype, name, dtypes)
    if described.device.kind != "cpu" and spec.alignment < spec.itemsize:
        raise InvalidProblem(f"{name} starts in the middle of an element's bytes, which a GPU cannot read; pass a copy")
    return described


def _read_other(value: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
    """A number stands for itself. Anything else gets as far as validation, which names it."""
    return value if is_number(value) else type(value).__name__


class _Readers(dict[type, Reader]):
    def __missing__(self, array_type: type) -> Reader:
        library = _find_library(array_type)
        self[array_type] = getattr(array_type, "_read_operand", library.read if library else _read_other)
        return self[array_type]


# `Library.read` for each type of operand.
READERS = _Readers()
