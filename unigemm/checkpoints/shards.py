"""Finds the files of a checkpoint, and sees that none is missing."""

import re
from pathlib import Path

from unigemm.checkpoints.settings import read_settings
from unigemm.errors import InvalidProblem
from unigemm.tensor_files import Tensor, list_tensors

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_ONLY_SAFETENSORS = "unigemm reads only safetensors, since loading a pickle such as .bin or .pt can run any code"


def _merged(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        for name, tensor in list_tensors(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InvalidProblem(f"{name} is in both {tensors[name].path} and {file}; name the one file to load")
    return tensors


def _indexed(index: Path) -> dict[str, Tensor]:
    listed = read_settings(index).get("weight_map", dict)
    for name, file in listed.items():
        if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
            raise InvalidProblem(f"{index} puts {name} in {file!r}; give the name of a file in the same folder")
    shards = {file: list_tensors(index.parent / file) for file in sorted(set(listed.values()))}
    for name, file in listed.items():
        if name not in shards[file]:
            raise InvalidProblem(f"{index} puts {name} in {file}, which lacks it; download them again, together")
    # A scale that the index leaves out still belongs to its layer.
    unlisted = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return unlisted | {name: shards[file][name] for name, file in listed.items()}


def _named(folder: Path, suffix: str) -> list[Path]:
    """The model's own file with that suffix, or else all that have it. macOS leaves hidden twins of files."""
    found = sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(suffix))
    return [path for path in found if path.name == f"model{suffix}"] or found


def find_tensors(source: Path) -> dict[str, Tensor]:
    """The tensors in a folder, in one file, or in the shards that an index lists."""
    if not source.exists():
        raise InvalidProblem(f"{source} does not exist; give a checkpoint's folder or file, downloaded beforehand")
    if not source.is_dir():
        if not source.name.lower().endswith((_SUFFIX, _INDEX_SUFFIX)):
            raise InvalidProblem(f"{source} is not a {_SUFFIX} file or an index of them; {_ONLY_SAFETENSORS}")
        return _indexed(source) if source.suffix.lower() == ".json" else list_tensors(source)
    indices, files = _named(source, _INDEX_SUFFIX), _named(source, _SUFFIX)
    if len(indices) > 1:
        raise InvalidProblem(f"{source} has the indices {', '.join(path.name for path in indices)}; name one of them")
    if indices:
        return _indexed(indices[0])
    if not files:
        raise InvalidProblem(f"{source} has no {_SUFFIX} file; {_ONLY_SAFETENSORS}")
    names = {file.name for file in files}
    for shard in filter(None, map(_SHARD.fullmatch, sorted(names))):
        for number in range(1, int(shard[4]) + 1):
            if (name := f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}") not in names:
                raise InvalidProblem(f"{source} lacks the shard {name}; download it")
    return _merged(files)
