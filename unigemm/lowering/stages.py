"""The transforms that lead from a spec to its lowered form and back, and the program that runs them."""

import functools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import NamedTuple

from unigemm.device import Device
from unigemm.execution import chain
from unigemm.hookspec import Step, Transforms
from unigemm.layout import PORTABLE, WHOLE, ArraySpec, OperandSpec, round_up, verbatim
from unigemm.lowering.rewrites import HALVED, Lowered
from unigemm.spec import ROLES, GemmSpec
from unigemm.storage import packing_of

SCRATCH_ALIGNMENT = 256  # what vendor libraries ask of a workspace
_LAUNCH_US = 2.5
_COPY_EFFICIENCY = 0.7  # of the device's bandwidth


class Stage(NamedTuple):
    """One transform."""

    description: str
    traffic_bytes: int
    buffers: Sequence[str]  # its pointers: roles of the problem, or names of scratch buffers
    build: Callable[[Transforms], Step]


def transform_us(traffic_bytes: int, device: Device) -> float:
    """An estimate for one transform."""
    return _LAUNCH_US + traffic_bytes / (device.hardware.bytes_per_us * _COPY_EFFICIENCY)


def _cut(array: ArraySpec, target: ArraySpec) -> ArraySpec:
    """`array` without the batch axes over which `target` is shared."""
    return array._replace(shape=(*target.distinct_shape[:-2], *array.shape[-2:]))


def _size(array: ArraySpec) -> str:
    return "x".join(map(str, array.shape[-2:]))


class Stages:
    """What runs before and after the kernel of `lowered`, and the scratch buffers between them."""

    def __init__(self, source: GemmSpec, lowered: Lowered, device: Device) -> None:
        self.before: list[Stage] = []
        self.after: list[Stage] = []
        self.scratch: dict[str, int] = {}
        self._source, self._lowered, self.device = source, lowered, device
        self._inputs = {role: role for role in source.roles}
        if source.packing not in (PORTABLE, lowered.spec.packing):
            self._unpack()
        targets = {role: array for role, array in lowered.spec.arrays.items() if role in lowered.copied}
        for role, target in targets.items():
            self.scratch[f"new {role}"] = target.span[1]
            if role == "d":
                self._finish(target)
            elif role.endswith("scale"):
                self._spread(role, _cut(target, target))
            else:
                self._convert(role, _cut(target, target))
        self.kernel_buffers = [f"new {role}" if role in targets else self._inputs[role] for role in source.roles]

    @functools.cached_property
    def time_us(self) -> float:
        """An estimate for all the transforms."""
        return sum(transform_us(stage.traffic_bytes, self.device) for stage in (*self.before, *self.after))

    def _unpack(self) -> None:
        weights, roles = self._source.right, ["b", "b_scale", "b_zero"]
        for role, array in zip(roles, weights.arrays, strict=True):
            self._inputs[role] = f"portable {role}"
            self.scratch[self._inputs[role]] = array.span[1] if array else 0
        buffers = roles + [self._inputs[role] for role in roles]
        unpack = packing_of(weights, self.device).unpack
        self.before.append(Stage("repack b", 2 * weights.values.nbytes, buffers, lambda transforms: unpack()))

    def _convert(self, role: str, target: ArraySpec) -> None:
        values, scale, zero = getattr(self._source, role), None, None
        block, buffers = WHOLE, [self._inputs[role]] * 3
        if role in ("a", "b"):
            _, scale, zero, block, _ = self._source.left if role == "a" else self._source.right
            scale = scale if self._lowered.dequantized else None
            zero = None if getattr(self._lowered.spec, f"{role}_zero") else zero
            buffers[1:] = self._inputs[f"{role}_scale"], self._inputs[f"{role}_zero"]
        source = OperandSpec(_cut(values, target), scale and _cut(scale, target), zero and _cut(zero, target), block)
        factor = 0.5 if (values.dtype, target.dtype) == HALVED else 1.0
        if scale or zero or values.dtype != target.dtype:
            description = f"{'dequantize' if scale or zero else 'convert'} {role} to {target.dtype}"
        else:
            description = f"copy {role} to aligned {'columns' if target.column_major else 'rows'}"
        if values.shape[-2:] != target.shape[-2:]:
            description += f", padded to {_size(target)}"
        build = methodcaller("convert", *verbatim(source, target, factor), factor)
        self.before.append(Stage(description, values.nbytes + target.nbytes, [*buffers, f"new {role}"], build))

    def _spread(self, role: str, target: ArraySpec) -> None:
        scale, repeat, factor = getattr(self._source, role), WHOLE, 1.0
        if role == "out_scale":
            factor = self._source.out_factor
        else:
            given, wanted = (getattr(spec, f"{role[0]}_block") for spec in (self._source, self._lowered.spec))
            rows, cols = (-1 if old < 0 else old // new for old, new in zip(given, wanted, strict=True))
            repeat = rows, cols
        build = methodcaller("spread", scale and _cut(scale, target), repeat, target, factor)
        description = f"lay out {role} as {_size(target)} {target.dtype}"
        self.before.append(Stage(description, 2 * target.nbytes, [self._inputs[role], f"new {role}"], build))

    def _finish(self, written: ArraySpec) -> None:
        d, epilogue = self._source.d, self._lowered.epilogue
        result = ArraySpec.strided(written.dtype, d.shape, written.strides)
        if epilogue:
            buffers = ["new d", *(self._inputs[role] for role in ROLES[1:])]
            description, build = f"finish d from {result.dtype} sums", methodcaller("epilogue", epilogue, result)
        else:
            buffers = ["new d"] * 3 + ["d"]
            description, build = "copy d into place", methodcaller("convert", OperandSpec(result), d)
        self.after.append(Stage(description, result.nbytes + d.nbytes, buffers, build))

    def assemble(self, kernel: Step, transforms: Callable[[], Transforms]) -> Step:
        """One launch for it all, whose workspace holds every scratch buffer."""
        if not (self.before or self.after):
            return kernel
        places = {role: (slot, 0) for slot, role in enumerate(self._source.roles)}
        workspace, used = len(places), 0
        for name, nbytes in self.scratch.items():
            places[name] = workspace, used
            used += round_up(nbytes, SCRATCH_ALIGNMENT)
        steps = [(stage.build(transforms()), stage.buffers) for stage in (*self.before, *self.after)]
        steps.insert(len(self.before), (kernel, self.kernel_buffers))
        calls = [(step.launch, [*(places[name] for name in buffers), (workspace, used)]) for step, buffers in steps]
        return Step(chain(calls), used + max(step.workspace_bytes for step, _ in steps))
