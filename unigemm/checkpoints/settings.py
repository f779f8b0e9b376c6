"""Finds a checkpoint's quantization config, and reads its values with their types checked."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from unigemm.errors import InvalidProblem, Unsupported
from unigemm.layout import Block

T = TypeVar("T")

_KINDS = {int: "a whole number", bool: "true or false", str: "text", list: "a list", dict: "an object"}
# Files that hold a config by themselves, and the method of one that names none.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_MUST_AGREE = ("bits", "group_size", "checkpoint_format", "quant_algo")


class Settings(NamedTuple):
    """A JSON object, and where it is from. A null counts as absent."""

    values: dict[str, Any]
    origin: str

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`, which is required if there is no default."""
        value = default if self.values.get(key) is None else self.values[key]
        if kind is int and isinstance(value, float) and value.is_integer():
            return cast(T, int(value))
        if type(value) is not kind:
            found = "missing" if value is None else json.dumps(value)
            raise InvalidProblem(f"{key} is {found} in {self.origin}; give {_KINDS[kind]}")
        return value

    def section(self, key: str) -> "Settings":
        """The object under `key`, or an empty one."""
        return Settings(self.get(key, dict, {}), f"{key} of {self.origin}")

    def choice(self, key: str, known: Collection[T], default: T | None = None) -> T:
        """The value of `key`, in lower case, which must be one that unigemm reads."""
        given = self.get(key, type(next(iter(known))), default)
        value = cast(T, given.lower() if isinstance(given, str) else given)
        if value not in known:
            listed = ", ".join(map(json.dumps, known))
            raise Unsupported(f"{key} is {json.dumps(given)} in {self.origin}, but unigemm reads only {listed}")
        return value

    def require_empty(self, key: str) -> None:
        """Refuses a feature that changes what the weights mean."""
        if self.values.get(key):
            raise Unsupported(f"{key} is set in {self.origin}, which unigemm does not apply; export without it")

    def group_block(self) -> Block:
        """The block of the [k, n] operand that `group_size` stands for."""
        size = self.get("group_size", int)
        if size < 1 and size != -1:
            raise InvalidProblem(f"group_size is {size} in {self.origin}; give 1 or more, or -1 for whole columns")
        return size, 1

    def tile_block(self, key: str) -> Block:
        """The block of the [k, n] operand for a pair of extents along n and k."""
        extents = self.get(key, list)
        if len(extents) != 2 or not all(type(extent) is int and extent > 0 for extent in extents):
            raise InvalidProblem(f"{key} is {json.dumps(extents)} in {self.origin}; give two sizes, as [128, 128]")
        return extents[1], extents[0]

    def matches(self, pattern: str, layer: str) -> bool:
        """Whether one of its regular expressions matches the start of a layer's name."""
        try:
            return re.match(pattern, layer) is not None
        except re.error as error:
            raise InvalidProblem(f"{pattern!r} in {self.origin} is no regular expression: {error}") from error


def read_settings(path: Path) -> Settings:
    """The object in a JSON file, or an empty one if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.is_symlink() or path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidProblem(f"{path} cannot be read as JSON ({error}); correct it or download it again") from error
    if not isinstance(values, dict):
        raise InvalidProblem(f"{path} holds a {type(values).__name__}; give a JSON object")
    return Settings(values, str(path))


def quantization_settings(model: Settings, folder: Path) -> Settings:
    """The quantization config in the model's own, completed from the files that some quantizers write beside it."""
    nested = (part.section("quantization_config") for part in (model, model.section("text_config")))
    found = next((section for section in nested if section.values), model.section("compression_config"))
    for name, method in _OWN_FILES.items():
        own = read_settings(folder / name)
        own = own.section("quantization") if "quantization" in own.values else own
        values = {_OLD_NAMES.get(key, key): value for key, value in own.values.items() if value is not None}
        for key in _MUST_AGREE:
            if key in values and found.values.get(key) not in (None, values[key]):
                raise InvalidProblem(
                    f"{key} is {json.dumps(values[key])} in {own.origin}, but {json.dumps(found.values[key])} in "
                    f"{found.origin}; correct the one that is wrong"
                )
        if values:
            given = {key: value for key, value in found.values.items() if value is not None}
            origin = f"{found.origin} with {name}" if given else own.origin
            found = Settings({"quant_method": method} | values | given, origin)
    return found
