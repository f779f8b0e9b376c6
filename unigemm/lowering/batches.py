"""Simpler ways to describe a batch. They move no data."""

from collections.abc import Callable

from unigemm.layout import ArraySpec, simplest_block
from unigemm.spec import GemmSpec


def _mergeable(array: ArraySpec, axis: int) -> bool:
    outer, inner = array.shape[axis : axis + 2]
    return outer == 1 or inner == 1 or array.strides[axis] == array.strides[axis + 1] * inner


def _merged(array: ArraySpec, axis: int) -> ArraySpec:
    shape, strides = array.shape, array.strides
    stride = strides[axis + 1] if shape[axis + 1] > 1 else strides[axis]
    return array._replace(
        shape=(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]),
        strides=(*strides[:axis], stride, *strides[axis + 2 :]),
    )


def _without(array: ArraySpec, axis: int) -> ArraySpec:
    shape, strides = array.shape, array.strides
    return array._replace(shape=shape[:axis] + shape[axis + 1 :], strides=strides[:axis] + strides[axis + 1 :])


def _for_each(spec: GemmSpec, change: Callable[[ArraySpec, int], ArraySpec], axis: int) -> GemmSpec:
    return spec.replace(**{role: change(array, axis) for role, array in spec.arrays.items()})


def has_one_batch_stride(array: ArraySpec) -> bool:
    """Whether one stride steps through all the matrices of `array`."""
    return all(_mergeable(array, axis) for axis in range(len(array.shape) - 3))


def merge_batch_axes(spec: GemmSpec) -> GemmSpec:
    """The same product over as few batch axes as its strides allow."""
    for axis in reversed(range(len(spec.batch_shape))):
        if spec.batch_shape[axis] == 1:
            spec = _for_each(spec, _without, axis)
        elif axis + 1 < len(spec.batch_shape) and all(_mergeable(array, axis) for array in spec.arrays.values()):
            spec = _for_each(spec, _merged, axis)
    return spec


def fold_batch(spec: GemmSpec) -> GemmSpec:
    """Takes the last batch axis into m, where one `b` serves it all and the rows line up; else returns `spec`."""
    if not spec.batch_shape:
        return spec
    axis, rows = len(spec.batch_shape) - 1, spec.a_block[0]
    by_row = ["a", "c", "d"]
    if rows > 0 or any(grid and grid.strides[axis] for grid in (spec.a_scale, spec.a_zero)):
        by_row += ["a_scale", "a_zero"]
        rows = spec.m if rows < 0 else rows
    arrays = spec.arrays
    if spec.m % rows or not all(
        _mergeable(array, axis) if role in by_row else not array.strides[axis] for role, array in arrays.items()
    ):
        return spec
    folded = {role: (_merged if role in by_row else _without)(array, axis) for role, array in arrays.items()}
    block = simplest_block((rows, spec.a_block[1]), folded["a"].shape)
    return spec.replace(m=spec.m * spec.batch_shape[-1], a_block=block, **folded)
