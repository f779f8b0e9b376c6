"""The results that known faults would give, near one element."""

from collections.abc import Iterator

import numpy as np

from unigemm.dtypes import FOUR_BIT
from unigemm.host_numbers import Array, apply_by_block, block_index
from unigemm.layout import ArraySpec, OperandSpec
from unigemm.spec import A, B, D
from unigemm.verification.tiles import TILE_ELEMENTS, Reader, Tile

Prediction = tuple[str, Array]  # a fault's name, and the result before it saturates and rounds

_SIDE = 32
_OTHER_FP8 = {
    "float8_e4m3fnuz": ("float8_e4m3fn", "FNUZ read as OCP"),
    "float8_e5m2fnuz": ("float8_e5m2", "FNUZ read as OCP"),
    "float8_e4m3fn": ("float8_e4m3fnuz", "OCP read as FNUZ"),
    "float8_e5m2": ("float8_e5m2fnuz", "OCP read as FNUZ"),
}


class Side:
    """The rows of a or the columns of b that are near the element, with each part of their quantization apart."""

    def __init__(self, reader: Reader, name: str, slot: int, operand: OperandSpec, tile: Tile) -> None:
        self.reader, self.name, self.slot, self.operand, self.tile = reader, name, slot, operand, tile
        self.codes = self.stored_as(operand.values)
        self.scale, self.zero = self._for_each(operand.scale, 1, 1.0), self._for_each(operand.zero, 2, 0.0)
        self.values = self.dequantized(self.codes)

    def stored_as(self, layout: ArraySpec) -> Array:
        """The codes that its memory holds if it is taken to have this layout."""
        return self.reader.read(OperandSpec(layout), self.slot, self.tile).reshape(self.tile.shape[-2:])

    def dequantized(self, codes: Array) -> Array:
        return np.asarray((codes - self.zero) * self.scale)

    def _for_each(self, grid: ArraySpec | None, offset: int, absent: float) -> Array:
        if grid is None:
            return np.asarray(absent)
        index = (*self.tile.batch, *self.tile.rows, *self.tile.cols)
        *batch, rows, cols = block_index(index, self.operand.block)
        numbers = self.reader.read(OperandSpec(grid), self.slot + offset, Tile(tuple(batch), [rows], [cols]))
        spread = np.ones(self.tile.shape)
        apply_by_block(np.multiply, spread, numbers, index, self.operand.block)
        return spread.reshape(self.tile.shape[-2:])


class Neighbourhood:
    """A small square of one matrix of the result, with all that went into it."""

    def __init__(self, reader: Reader, position: tuple[int, ...]) -> None:
        spec, self.reader = reader.spec, reader
        side = max(2, min(_SIDE, TILE_ELEMENTS // max(spec.k, 1)) // 2 * 2)
        *batch, row, col = position
        starts = (max(0, min(at - side // 2, size - side + 1)) // 2 * 2 for at, size in ((row, spec.m), (col, spec.n)))
        rows, cols = (
            [slice(max(start, lines.start), min(start + side, lines.stop))]
            for start, lines in zip(starts, (reader.rows, slice(0, spec.n)), strict=True)
        )
        self.tile = tile = Tile(tuple(slice(at, at + 1) for at in batch), rows, cols)
        self.a = Side(reader, "a", A, spec.left, tile._replace(cols=[slice(0, spec.k)]))
        self.b = Side(reader, "b", B, spec.right, tile._replace(rows=[slice(0, spec.k)]))
        self.got, self.ending = reader.result(tile), reader.ending(tile)
        self.sums = self.a.values @ self.b.values
        self.spread = np.sqrt(np.square(self.a.values) @ np.square(self.b.values))

    def with_values(self, side: Side, values: Array) -> Array:
        """The result if one operand had other values."""
        return self.ending.unlimited(values @ self.b.values if side is self.a else self.a.values @ values)


def _transposed(array: ArraySpec) -> ArraySpec | None:
    """The layout of `array` if its memory is read in the other order, where that stays within it."""
    if array.dtype in FOUR_BIT or min(array.shape[-2:]) < 2:
        return None
    if array.shape[-2] == array.shape[-1]:
        return array.T
    same, other = (
        ArraySpec.dense(array.dtype, array.shape[-2:], column_major=x)
        for x in (array.column_major, not array.column_major)
    )
    return array._replace(strides=(*array.strides[:-2], *other.strides)) if same.strides == array.strides[-2:] else None


def _pairs_swapped(x: Array, axis: int, padding: float) -> Array:
    lines = np.moveaxis(x, axis, 0)
    padded = np.concatenate([lines, np.full_like(lines[:1], padding)])
    return np.moveaxis(padded.take(np.arange(len(lines)) ^ 1, 0), 0, axis)


def _operand_faults(near: Neighbourhood, side: Side) -> Iterator[Prediction]:
    name, operand, codes = side.name, side.operand, side.codes
    dtype = operand.values.dtype
    changed: list[tuple[str, Array]] = []
    if layout := _transposed(operand.values):
        changed.append((f"{name} is read transposed", side.dequantized(side.stored_as(layout))))
    if operand.scale:
        changed += [(f"the scale of {name} is dropped", codes - side.zero)]
        changed += [(f"the scale of {name} is inverted", (codes - side.zero) / side.scale)]
    if dtype in FOUR_BIT:
        changed += [
            (f"the nibbles of {name} are swapped", side.dequantized(_pairs_swapped(codes, i, 0))) for i in (0, 1)
        ]
    if operand.zero:
        changed.append((f"the zero point of {name} is dropped", codes * side.scale))
    if operand.zero or dtype in ("int4", "uint4"):
        changed += [(f"the zero point of {name} is off by one", side.dequantized(codes + step)) for step in (-1, 1)]
    if dtype in _OTHER_FP8:
        other, mistake = _OTHER_FP8[dtype]
        changed.append((f"{name} is {mistake}", side.dequantized(side.stored_as(operand.values._replace(dtype=other)))))
    return ((fault, near.with_values(side, values)) for fault, values in changed)


def _joint_faults(near: Neighbourhood) -> Iterator[Prediction]:
    """Faults that both operands have at once."""
    a, b, finish = near.a, near.b, near.ending.unlimited
    if a.operand.scale and b.operand.scale:
        yield "the scales of a and b are dropped", finish((a.codes - a.zero) @ (b.codes - b.zero))
        yield (
            "the scales of a and b are inverted",
            finish((a.codes - a.zero) / a.scale @ ((b.codes - b.zero) / b.scale)),
        )
    stored = [side.operand.values for side in (a, b)]
    if all(array.dtype in _OTHER_FP8 for array in stored):
        left, right = (
            side.dequantized(side.stored_as(array._replace(dtype=_OTHER_FP8[array.dtype][0])))
            for side, array in zip((a, b), stored, strict=True)
        )
        yield f"a and b are {_OTHER_FP8[stored[0].dtype][1]}", finish(left @ right)
    for name, digits in (("TF32", 11), ("bfloat16", 8), ("float32", 24)):
        for rounding in (np.rint, np.trunc):
            parts = (np.frexp(side.values) for side in (a, b))
            left, right = (np.ldexp(rounding(fraction * 2**digits), power - digits) for fraction, power in parts)
            yield f"the operands are rounded to {name}", finish(left @ right)


def _epilogue_faults(near: Neighbourhood) -> Iterator[Prediction]:
    ending, nothing = near.ending, np.zeros(())
    changed = {
        "alpha (or a scale given as a number) is dropped": ending._replace(alpha=1.0),
        "alpha (or a scale given as a number) is inverted": ending._replace(alpha=1 / (ending.alpha or 1)),
        "the bias is dropped": ending._replace(bias=nothing),
        "the bias is inverted": ending._replace(bias=-ending.bias),
        "c is dropped": ending._replace(c=nothing),
        "beta is dropped": ending._replace(beta=1.0),
        "the activation is dropped": ending._replace(activation=None),
        "out_scale is dropped": ending._replace(outer=np.ones(())),
        "out_scale is inverted": ending._replace(outer=1 / ending.outer),
    }
    yield from ((fault, wrong.unlimited(near.sums)) for fault, wrong in changed.items())
    if layout := _transposed(near.reader.written):
        # What is stored there is compared with `got`, so the difference between the two readings is added.
        other = near.reader.read(OperandSpec(layout), D, near.tile)
        yield "d is written transposed", ending.unlimited(near.sums) + (near.got - other)


def _lost_terms(near: Neighbourhood) -> Iterator[Prediction]:
    """The tail of k, and the one term, whose loss best fits a corner of the neighbourhood."""
    a, b, k = near.a.values, near.b.values, near.reader.spec.k
    side = max(1, min(8, int((TILE_ELEMENTS / max(k, 1)) ** 0.5)))
    rows, cols = slice(0, side), slice(0, side)

    def corner(x: Array) -> Array:
        return np.broadcast_to(x, near.got.shape).reshape(near.sums.shape)[rows, cols]

    ending = near.ending._replace(
        c=corner(near.ending.c), bias=corner(near.ending.bias), outer=corner(near.ending.outer)
    )
    terms = a[rows].T[:, :, None] * b[:, None, cols]

    def best(sums: Array) -> int:
        return int(
            np.nan_to_num(np.abs(ending.limited(ending.unlimited(sums)) - corner(near.got))).sum((1, 2)).argmin()
        )

    if k > 1:
        kept = best(terms[:-1].cumsum(0)) + 1
        yield f"the tail of k is missing: {k - kept} of {k} terms", near.ending.unlimited(a[:, :kept] @ b[:kept])
        lost = best(corner(near.sums) - terms)
        yield f"the term at k={lost} is missing", near.ending.unlimited(near.sums - np.outer(a[:, lost], b[lost]))


def _uniform_factor(near: Neighbourhood) -> Iterator[Prediction]:
    ending = near.ending
    if ending.activation is None:
        added = ending.unlimited(np.zeros_like(near.sums))
        product = ending.unlimited(near.sums) - added
        factor = float(np.median(np.nan_to_num((near.got - added) / product)))
        yield (
            f"alpha or a scale is wrong: the product is {factor:.4g} times what it should be",
            added + factor * product,
        )


def candidate_faults(near: Neighbourhood) -> Iterator[Prediction]:
    """Each fault that the problem allows, the simplest first."""
    for side in (near.a, near.b):
        yield from _operand_faults(near, side)
    for faults in (_joint_faults, _epilogue_faults, _lost_terms, _uniform_factor):
        yield from faults(near)
