"""Reads the JSON of stored results back into dataclasses, whose annotations say what each field may hold."""

import dataclasses
import typing
from collections.abc import Sequence
from types import UnionType
from typing import Any

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec
from unigemm.workloads.listed import checked_spec
from unigemm.workloads.text import LARGEST_COUNT, blaming, printable, shown


def typed(name: str, value: Any, kind: Any) -> Any:
    """A JSON value as the type that its field declares. Fields of later releases are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType:
        return None if value is None else typed(name, value, arguments[0])
    if kind is GemmSpec:
        with blaming(name):
            return checked_spec(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(name, value, kind)
    if origin in (Sequence, list) and isinstance(value, list):
        return (list if origin is list else tuple)(
            typed(f"{name}[{at}]", x, arguments[0]) for at, x in enumerate(value)
        )
    if origin is dict and isinstance(value, dict):
        return {printable(key): typed(f"an entry of {name}", item, arguments[1]) for key, item in value.items()}
    if kind is str and isinstance(value, str):
        return printable(value)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and type(value) is int and 0 <= value <= LARGEST_COUNT:
        return value
    if kind is float and type(value) in (int, float) and 0 <= value < 1e300:
        return float(value)
    raise InvalidProblem(f"{name} is {shown(value)}, which unigemm does not write; the file is damaged")


def _record(name: str, value: dict[str, Any], kind: Any) -> Any:
    fields = dataclasses.fields(kind)
    required = (field.name for field in fields if field.default is field.default_factory)
    given = dict.fromkeys(required) | value
    return kind(**{f.name: typed(f"{name}.{f.name}", given[f.name], f.type) for f in fields if f.name in given})
