"""The transforms for a GPU. Triton is imported only when one is built, since planning asks for them early."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unigemm import GemmSpec
from unigemm.device import Device
from unigemm.execution import chain
from unigemm.hookspec import Packing, Step
from unigemm.layout import ArraySpec, Block, OperandSpec
from unigemm_triton.hopper import offers as hopper

if TYPE_CHECKING:
    from unigemm_triton.quantize_calls import Pass


class GpuTransforms:
    """`unigemm.hookspec.Transforms` on one device."""

    def __init__(self, device: Device) -> None:
        self.device, self.hardware = device, device.hardware

    def convert(self, source: OperandSpec, target: ArraySpec, factor: float = 1.0) -> Step:
        from unigemm_triton.calls import convert_call

        return Step(convert_call(source, target, factor, self.hardware).bind(self.device))

    def spread(self, source: ArraySpec | None, block: Block, target: ArraySpec, factor: float = 1.0) -> Step:
        from unigemm_triton.calls import spread_call

        launch = spread_call(source, block, target, factor, self.hardware).bind(self.device)
        return Step(chain([(launch, [(0, 0), (0, 0), (0, 0), (1, 0)])]))

    def epilogue(self, spec: GemmSpec, sums: ArraySpec) -> Step:
        from unigemm_triton.calls import epilogue_call

        return Step(epilogue_call(spec, sums, self.hardware).bind(self.device))

    def keep_group(self, spec: GemmSpec, source: ArraySpec, group: int) -> Step:
        from unigemm_triton.calls import keep_group_call

        return Step(keep_group_call(spec, source, group, self.hardware).bind(self.device))

    def extremes(self, source: ArraySpec) -> Step:
        from unigemm_triton.quantize_calls import extremes_passes

        return self._in_turn(*extremes_passes(source, self.hardware))

    def quantize(self, source: ArraySpec, target: OperandSpec, dtype: str, method: str, factor: float) -> Step:
        from unigemm_triton.quantize_calls import quantize_passes

        passes, workspace_bytes = quantize_passes(source, target, dtype, method, factor, self.hardware)
        return Step(passes[0].call.bind(self.device)) if len(passes) == 1 else self._in_turn(passes, workspace_bytes)

    def pack(self, codes: ArraySpec, target: ArraySpec) -> Step:
        from unigemm_triton.calls import pack_call

        return Step(pack_call(codes, target, self.hardware).bind(self.device))

    def unpack(self, data: ArraySpec, codes: ArraySpec, order: Sequence[int], flip: int, offset: int) -> Step:
        from unigemm_triton.calls import unpack_call

        return Step(unpack_call(data, codes, order, flip, offset, self.hardware).bind(self.device))

    def packing(self, weights: OperandSpec) -> Packing | None:
        return hopper.packing(weights, self.device)

    def _in_turn(self, passes: Sequence["Pass"], workspace_bytes: int) -> Step:
        return Step(chain([(call.bind(self.device), places) for call, places in passes]), workspace_bytes)
