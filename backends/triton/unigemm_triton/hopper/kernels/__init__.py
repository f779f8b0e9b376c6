"""The kernels. `repack` is plain Triton, and the others make up one Gluon kernel.

That one is written for one thread: each scalar is that thread's own, and a tuple is an array of its registers. That
allows tiles of any width, and the compiler adds no barriers of its own. Branches must be the same for a whole warp;
what only some lanes do is predicated inside the instruction. Shared addresses are 32-bit integers and global ones
64-bit. `V` is always the `Variant`, as `Constants`.
"""

import hashlib
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

jit: Callable[[Callable[..., Any]], Any] = gluon.jit
compile_time: Callable[[Callable[..., Any]], Any] = gluon.constexpr_function


class Constants:
    """A dataclass as a kernel reads it: each field and property is a constexpr, and is part of the cache key."""

    def __init__(self, record: object) -> None:
        values = {name: getattr(record, name) for name in dir(record) if not name.startswith("_")}
        values = {name: Constants(value) if is_dataclass(value) else value for name, value in values.items()}
        vars(self).update({name: gl.constexpr(value) for name, value in values.items()})
        self._key = hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._key == other._key
