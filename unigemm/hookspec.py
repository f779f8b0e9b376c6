"""The contract between the core and its plugins, which register under the entry-point group `unigemm`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import pluggy

from unigemm.device import Device
from unigemm.layout import ArraySpec, Block, OperandSpec
from unigemm.spec import GemmSpec

hookspec = pluggy.HookspecMarker("unigemm")
hookimpl = pluggy.HookimplMarker("unigemm")

# Puts work on a stream, given its pointers and last its workspace. It may be called from several threads at once,
# and during graph capture: it must not synchronise, allocate device memory or keep the pointers.
Launch = Callable[[Sequence[int], int], None]
# A Launch may have an attribute `fix`, which makes a quicker call for one set of pointers and one stream. That call
# needs no current device, and returns 0 once it has launched. Otherwise it has done nothing, and the Launch is used.
Fix = Callable[[Sequence[int], int], Callable[[], int]]


class Refusal(NamedTuple):
    """Why a plugin has nothing to give."""

    reason: str
    remedy: str = ""  # such as the command that installs what is missing

    def __str__(self) -> str:
        return f"{self.reason} ({self.remedy})" if self.remedy else self.reason


class Offer(NamedTuple):
    """A kernel that takes a spec as it is. Its pointers come in the order of `spec.roles`."""

    kernel: str  # its name, which `algo=` pins
    time_us: float  # an estimate, launch included; `Hardware.ideal_us` gives the floor
    build: Callable[[], Launch]  # called only for the chosen offer, so compile there
    workspace_bytes: int = 0


class Step(NamedTuple):
    """A transform, ready to launch."""

    launch: Launch
    workspace_bytes: int = 0


class Packing(NamedTuple):
    """A plugin's own way to store 4-bit weights. Pointers: three source arrays, then three target arrays.

    A stack of matrices is stored one after another, each as it would be alone.
    """

    name: str
    nbytes: tuple[int, int, int]  # of its codes, scales and zero points
    pack: Callable[[], Step]  # from the portable packing
    unpack: Callable[[], Step]


class Transforms(Protocol):
    """The elementwise work around a product. Arrays in one call have the same number of axes, two or more."""

    def convert(self, source: OperandSpec, target: ArraySpec, factor: float = 1.0) -> Step:
        """`target = (values - zero) * scale * factor`, rounded once, and 0 where `target` is the larger.

        Pointers: values, scale, zero, target. 4-bit values are in the portable packing.
        """

    def spread(self, source: ArraySpec | None, block: Block, target: ArraySpec, factor: float = 1.0) -> Step:
        """Fills each block of `target` with one element of `source` times `factor`, or with `factor` alone.

        Blocks that `source` does not reach get 0. Pointers: source, target.
        """

    def epilogue(self, spec: GemmSpec, sums: ArraySpec) -> Step:
        """Finishes `spec` from the product of its unscaled values. No scale varies along k.

        Pointers: the spec's own, with `sums` in the place of `a`.
        """

    def keep_group(self, spec: GemmSpec, source: ArraySpec, group: int) -> Step:
        """Copies one group's rows of `source` to `spec.d`. For the group after the last, it zeroes the rows left.

        Pointers: source, offsets, d.
        """

    def extremes(self, source: ArraySpec) -> Step:
        """Writes the least and the greatest element as two float32. Pointers: source, target."""

    def quantize(self, source: ArraySpec, target: OperandSpec, dtype: str, method: str, factor: float) -> Step:
        """`values = round(source / (scale * factor)) + zero` in float32, with 4-bit codes one to an int8.

        `method` is "symmetric" or "asymmetric" to find the scales first, or "given". Zero points are always written:
        8 for uint4 unless asymmetric. A scale with stride 0 along the batch is found over the whole batch.
        Pointers: source, values, scale, zero.
        """

    def pack(self, codes: ArraySpec, target: ArraySpec) -> Step:
        """Writes integer codes in the portable packing. Pointers: codes, target."""

    def unpack(self, data: ArraySpec, codes: ArraySpec, order: Sequence[int], flip: int, offset: int) -> Step:
        """Turns one contiguous row of bytes into one of twice as many int8 codes, `(nibble ^ flip) - offset`.

        Code i is nibble `order[i % 8]` of the little-endian 32-bit word `i // 8`; bytes past the end count as 0.
        Pointers: data, codes.
        """

    def packing(self, weights: OperandSpec) -> Packing | None:
        """The plugin's own packing for portable weights on this device, if it has a better one."""


class Availability(NamedTuple):
    """What `unigemm info` shows for a backend. A plugin may give one from a function `availability(devices)`."""

    versions: Mapping[str, str] = MappingProxyType({})
    missing: Refusal | None = None


@hookspec
def unigemm_devices() -> Sequence[Device] | Refusal:
    """The plugin's devices, or why it has none. Not called for work on the CPU."""
    raise NotImplementedError


@hookspec
def unigemm_offers(spec: GemmSpec, device: Device, algo: str | None) -> Sequence[Offer] | Refusal:
    """Kernels that take `spec` as it is, or why none does. Asked for each rewrite of a problem, so keep it quick.

    A plugin need not take `algo`, the name of the kernel that is wanted. One that has more kernels than it lists
    offers that one, under that name. It is asked about grouped products only if it sets `TAKES_OFFSETS = True`.
    """
    raise NotImplementedError


@hookspec
def unigemm_transforms(device: Device) -> Transforms | Refusal:
    """The steps that lowering and quantization use on `device`, or why the plugin has none."""
    raise NotImplementedError
