"""A cache whose lookups cost no more than a dict's."""

import threading
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class BoundedCache(dict[Hashable, Value]):
    """A dict that drops its oldest entry when `add` finds it full."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity, self._lock = capacity, threading.Lock()

    def add(self, key: Hashable, value: Value) -> Value:
        """Stores `value`, unless another thread got there first, and returns the entry."""
        with self._lock:
            if len(self) >= self._capacity:
                del self[next(iter(self))]
            return self.setdefault(key, value)
