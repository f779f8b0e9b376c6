"""Whether an output shares memory with itself or with an input."""

from typing import Any

import numpy as np

from unigemm.dtypes import FOUR_BIT
from unigemm.host_memory import host_view
from unigemm.layout import ArraySpec

# NumPy's search for a shared element gives up after this many tries, and the arrays then count as overlapping.
_MAX_WORK: Any = 100_000


def overlaps_itself(array: ArraySpec) -> bool:
    """Whether two elements may have one address."""
    reach, nested = 0, True
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1:
            nested &= stride > reach
            reach += stride * (size - 1)
    if nested or not array.size:
        return False
    # Axes that interleave may still be disjoint: each must separate its first slice from all its others.
    for axis, size in enumerate(array.shape):
        before, after = [slice(0, 1)] * axis, [slice(0, size) for size in array.shape[axis + 1 :]]
        first, rest = (array.part([*before, cut, *after]) for cut in (slice(0, 1), slice(1, size)))
        base = 1 << 62
        if share_memory(base + first[0], first[1], base + rest[0], rest[1]):
            return True
    return False


def share_memory(pointer: int, array: ArraySpec, other_pointer: int, other: ArraySpec) -> bool:
    """Whether two arrays have a byte in common. Their memory is never read, so it may be a GPU's."""
    if other.dtype in FOUR_BIT:
        return False  # unigemm's own storage, which no caller can pass as an output
    try:
        return np.shares_memory(host_view(pointer, array), host_view(other_pointer, other), max_work=_MAX_WORK)
    except np.exceptions.TooHardError:
        return True
