"""Reads operands from, and writes results to, .npy and .safetensors files."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from unigemm.dtypes import DTYPES, FP8
from unigemm.errors import InvalidProblem
from unigemm.host_numbers import Array
from unigemm.tensor_files import list_tensors

_SUFFIXES = (".npy", ".safetensors")


def split_source(source: str) -> tuple[Path, str | None]:
    """The file in FILE or FILE.safetensors:TENSOR, and the tensor's name."""
    at = source.lower().find(".safetensors:")
    end = at + len(".safetensors")
    return (Path(source), None) if at < 0 else (Path(source[:end]), source[end + 1 :])


def _suffix(flag: str, path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidProblem(f"{flag} is {path}; name a {' or '.join(_SUFFIXES)} file")
    return path.suffix.lower()


def _read_tensor(path: Path, name: str | None) -> Array:
    tensors = list_tensors(path)
    names = list(tensors)
    name = names[0] if name is None and len(names) == 1 else name
    if name not in tensors:
        listed = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
        raise ValueError(f"write FILE:TENSOR with one of its {len(names)} tensors ({listed})")
    return tensors[name].read()


def read_array(flag: str, source: str, dtype: str | None = None) -> Array:
    """The array in a file. `dtype` says what the bytes are where .npy has not recorded it, as for bfloat16."""
    path, name = split_source(source)
    is_npy = _suffix(flag, path) == ".npy"
    try:
        if not is_npy:
            return _read_tensor(path, name)
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises anything from SyntaxError to MemoryError
        raise InvalidProblem(f"{flag} cannot be read from {path}: {error}") from error
    if array.dtype.kind == "V" and not array.dtype.names:
        if dtype not in {1: FP8, 2: ("bfloat16",)}.get(array.itemsize, ()):
            raise InvalidProblem(
                f"{path} does not record the dtype of its {array.itemsize}-byte elements; name it with {flag}-dtype"
            )
        return array.view(str(dtype))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_writable(flag: str, path: Path, inputs: Iterable[Path]) -> None:
    """Refuses, before any work is done, an output file that cannot be written or would destroy an input."""
    if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
        raise InvalidProblem(f"{flag} is {path}, which cannot be written; name a file in a folder that exists")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InvalidProblem(f"{flag} is {path}, which holds an input; name another file")


@contextlib.contextmanager
def replacing(flag: str, path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`. An earlier file stays whole if writing fails."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, "draft" + path.suffix.lower())
            yield draft
            draft.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidProblem(f"{flag} cannot be written to {path}: {error}") from error


def check_output(path: Path, dtype: str, sources: list[str]) -> None:
    """As `check_writable`, for a result of this dtype."""
    if _suffix("--output", path) == ".npy" and DTYPES[dtype].numpy.isbuiltin != 1:
        raise InvalidProblem(f"--output is {path}, but .npy cannot record {dtype}; name a .safetensors file")
    check_writable("--output", path, (split_source(source)[0] for source in sources))


def write_array(path: Path, array: Array) -> None:
    """Writes a result, as the tensor "d" in a .safetensors file."""
    with replacing("--output", path) as draft:
        if draft.suffix == ".npy":
            np.save(draft, array)
        else:
            safetensors.numpy.save_file({"d": np.asarray(array, order="C")}, draft)
