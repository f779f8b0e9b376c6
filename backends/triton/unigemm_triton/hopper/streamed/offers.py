"""What the plugin offers of the streamed kernel. Triton is imported only when something is built."""

import functools

from unigemm import GemmSpec, Offer
from unigemm.device import Device
from unigemm.hookspec import Launch
from unigemm_triton.hopper.compiling import Usable
from unigemm_triton.hopper.streamed.schedule import Schedule, schedules
from unigemm_triton.hopper.streamed.support import formats_for

_MOST_OFFERS = 4  # the runners-up are for tuning

_usable = Usable()


def _build(spec: GemmSpec, schedule: Schedule, device: Device) -> Launch:
    with _usable.compiling(device):
        from unigemm_triton.hopper.streamed.calls import product_call

        call = product_call(spec, schedule)
        call.compile(device.hardware)
    return call.bind(device)


def offers(spec: GemmSpec, device: Device) -> list[Offer]:
    """The quickest few kernels that take `spec` as it is."""
    formats = formats_for(spec) if _usable.on(device) else None
    found = schedules(spec, formats, device.hardware) if formats else []
    return [
        Offer(schedule.variant.name, schedule.time_us, functools.partial(_build, spec, schedule, device))
        for schedule in found[:_MOST_OFFERS]
    ]
