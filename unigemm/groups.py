"""A grouped product seen as plain ones: the rows of each group, and the product that gives them."""

import itertools
from collections.abc import Sequence

from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.host_memory import Fetch, host_view
from unigemm.layout import WHOLE, ArraySpec, alignment_of
from unigemm.spec import BY_GROUP, ROLES, GemmSpec


def group_rows(spec: GemmSpec, pointer: int, fetch: Fetch = host_view) -> list[slice]:
    """The rows of each group, and last those beyond them all, by the offsets at `pointer`."""
    ends = [0, *(fetch(pointer, spec.offsets)[0].tolist() if spec.offsets else ()), spec.m]
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        if not start <= end <= spec.m:
            raise InvalidProblem(
                f"offsets[{group}] is {end}, not within {start} to {spec.m}; give the row at which each group ends, "
                f"which is the running sum of their sizes"
            )
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


def group_steps(spec: GemmSpec) -> list[int]:
    """For each of `ROLES`, the bytes from one group's array to the next one's. 4-bit weights must be portable."""
    arrays = [getattr(spec, role) if role in BY_GROUP else None for role in ROLES]
    return [array.strides[0] * DTYPES[array.dtype].bits // 8 if array else 0 for array in arrays]


def group_pointers(pointers: Sequence[int], steps: Sequence[int], group: int) -> list[int]:
    """The pointers of `one_group`."""
    return [pointer + group * step for pointer, step in zip(pointers, steps, strict=False)]


def one_group(spec: GemmSpec) -> GemmSpec:
    """The plain product of all the rows by any one group's arrays."""
    matrices = {
        role: ArraySpec(array.dtype, array.shape[1:], array.strides[1:], alignment_of(array.alignment | step))
        for role, step in zip(ROLES, group_steps(spec), strict=True)
        if role in BY_GROUP and (array := getattr(spec, role))
    }
    return spec.replace(offsets=None, **matrices)


def no_group(spec: GemmSpec) -> GemmSpec:
    """A plain product that gives 0, as the rows beyond the last group must."""
    a, b = ArraySpec.dense(spec.a.dtype, (spec.m, 0)), ArraySpec.dense(spec.a.dtype, (0, spec.n))
    absent = dict.fromkeys({*ROLES, "offsets", "packing", "activation"} - {"a", "b", "d"})
    return spec.replace(k=0, a=a, b=b, a_block=WHOLE, b_block=WHOLE, beta=0.0, **absent)
