"""Reads single tensors from .safetensors files."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unigemm.errors import InvalidProblem, Unsupported
from unigemm.host_numbers import Array
from unigemm.layout import Shape

_NUMPY_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    name: str
    dtype: str  # NumPy's name if it has one, else the file's
    shape: Shape
    path: Path
    offset: int
    version: tuple[int, int]  # of the file, when its header was read

    def read(self) -> Array:
        """Its elements, as a new array."""
        if self.dtype not in _NUMPY_NAMES.values():
            raise Unsupported(f"{self.name} has dtype {self.dtype}, which unigemm does not read; save it as another")
        try:
            if _version(self.path) == self.version:
                return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)
        except OSError as error:
            raise InvalidProblem(f"{self.name} cannot be read: {error}") from error
        raise InvalidProblem(f"{self.path} has changed since it was opened; open it again")


def list_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a file, of which only the header is read."""
    import safetensors

    try:
        # The library checks the header against the file's size, but cannot give NumPy an fp8 array.
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, version = file.tell(), _version(path)
    except OSError as error:
        raise InvalidProblem(f"{path} cannot be opened: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise InvalidProblem(f"{path} is not a whole safetensors file ({error}); copy or download it again") from error
    header.pop("__metadata__", None)
    return {
        name: Tensor(
            name=name,
            dtype=_NUMPY_NAMES.get(entry["dtype"], entry["dtype"]),
            shape=tuple(entry["shape"]),
            path=path.absolute(),
            offset=start + entry["data_offsets"][0],
            version=version,
        )
        for name, entry in sorted(header.items())
    }
