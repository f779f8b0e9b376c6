"""What the plugin gives the core on Hopper. Triton is imported only when something is built."""

import functools
from collections.abc import Sequence

from unigemm import GemmSpec, Offer, Refusal
from unigemm.absent import AbsentDevice
from unigemm.device import Device, Hardware
from unigemm.errors import warn
from unigemm.hookspec import Launch, Packing, Step
from unigemm.layout import OperandSpec
from unigemm_triton.hopper.choice import schedules
from unigemm_triton.hopper.schedule import Schedule
from unigemm_triton.hopper.support import PACKING, formats_for, matrix_count, packed_bytes, record_for
from unigemm_triton.hopper.variants import Record

_MOST_OFFERS = 4  # the runners-up are for tuning, and for when a kernel is set aside


@functools.cache
def kernels_compile(device: Device) -> bool:
    """Whether the installed Triton compiles the product kernel. Gluon is experimental, and may change."""
    spec = GemmSpec(1, 4096, 4096, a="float8_e4m3fn", b="int4", b_block=(128, 1), b_scale="bfloat16", d="bfloat16")
    try:
        from unigemm_triton.hopper.calls import product_call

        found = _schedules(spec, device.hardware)
        if isinstance(found, list):
            product_call(spec, found[0]).compile(device.hardware)
    except Exception as error:
        warn(f"this Triton cannot compile the Hopper int4 kernel, so the slower portable one serves: {error}")
        return False
    return True


def _repack(weights: OperandSpec, record: Record, device: Device, packs: bool) -> Step:
    from unigemm_triton.hopper.calls import repack_call

    return Step(repack_call(weights, record, device.hardware, packs=packs).bind(device))


def packing(weights: OperandSpec, device: Device) -> Packing | None:
    """`Transforms.packing`."""
    record = record_for(weights, device.hardware)
    if record is None or not (isinstance(device, AbsentDevice) or kernels_compile(device)):
        return None
    k, n = weights.values.shape[-2:]
    pack, unpack = (functools.partial(_repack, weights, record, device, packs) for packs in (True, False))
    return Packing(PACKING, (matrix_count(weights) * packed_bytes(n, k, record), 0, 0), pack, unpack)


def _schedules(spec: GemmSpec, hardware: Hardware) -> list[Schedule] | Refusal | None:
    record = record_for(spec.right, hardware) if spec.packing in (None, PACKING) else None
    if record is None:
        return None
    formats = formats_for(spec, record)
    return formats if isinstance(formats, Refusal) else schedules(spec, formats, hardware)


def _build(spec: GemmSpec, schedule: Schedule, device: Device) -> Launch:
    from unigemm_triton.hopper.calls import product_call

    return product_call(spec, schedule).bind(device)


def offers(spec: GemmSpec, device: Device) -> Sequence[Offer] | Refusal | None:
    """The quickest few kernels, or why there is none; None if `b` is not in the packing."""
    found = _schedules(spec, device.hardware)
    if found is None or isinstance(found, Refusal):
        return found
    return [
        Offer(schedule.variant.name, schedule.time_us, functools.partial(_build, spec, schedule, device))
        for schedule in found[:_MOST_OFFERS]
    ]
