"""Which kernels have been verified, or set aside, for each class of problem."""

import weakref
from collections.abc import Hashable

from unigemm.cache import BoundedCache
from unigemm.device import Device
from unigemm.layout import ArraySpec
from unigemm.spec import GemmSpec
from unigemm.validation import Form
from unigemm.verification.tolerances import Allowance


class Record:
    """What is known of one class of problem."""

    def __init__(self) -> None:
        self.verified: set[tuple[str, str, Hashable]] = set()  # backend, kernel and rewrites
        self.set_aside: dict[tuple[str, str], str] = {}  # the reason, by backend and kernel
        self.forms: weakref.WeakSet[Form] = weakref.WeakSet()  # those that remember a choice

    def usable(self, backend: str, kernel: str) -> bool:
        """Whether a kernel has not been set aside."""
        return (backend, kernel) not in self.set_aside

    def distrust(self, backend: str, kernel: str, reason: str) -> None:
        """Sets a kernel aside for the whole class."""
        self.set_aside[backend, kernel] = reason
        self.verified = {entry for entry in self.verified.copy() if entry[:2] != (backend, kernel)}
        for form in list(self.forms):
            form.trusted.clear()


RECORDS: BoundedCache[Record] = BoundedCache(16384)


def _bucket(size: int) -> int:
    return (size - 1).bit_length() if size else -1


def _array_class(array: ArraySpec) -> Hashable:
    strides = tuple(max(-1, min(stride, 2)) for stride in array.strides)
    return array.dtype, tuple(map(_bucket, array.shape)), strides, array.column_major, array.vectorizable


def class_of(spec: GemmSpec) -> Hashable:
    """`spec` with its sizes in power-of-two buckets, and its factors as 0, 1 or other."""
    factors = tuple(float(x) if x in (0, 1) else None for x in (spec.alpha, spec.beta, spec.out_factor))
    arrays = tuple((role, _array_class(array)) for role, array in spec.arrays.items())
    return arrays, factors, spec.a_block, spec.b_block, spec.packing, spec.activation, spec.precision


def record_for(spec: GemmSpec, device: Device, allowed: Allowance) -> Record:
    """The record of the class of `spec`."""
    key = device, allowed, class_of(spec)
    return RECORDS.get(key) or RECORDS.add(key, Record())


def forget_choices() -> None:
    """Has every problem and plan choose its kernel again."""
    for record in list(RECORDS.values()):
        for form in list(record.forms):
            form.trusted.clear()
            form.choices.clear()
