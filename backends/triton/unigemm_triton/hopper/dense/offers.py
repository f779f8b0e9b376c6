"""What the plugin offers of the dense kernel. Triton is imported only when something is built."""

import functools

from unigemm import GemmSpec, Offer
from unigemm.device import Device
from unigemm.execution import chain
from unigemm.hookspec import Launch
from unigemm_triton.hopper.compiling import Usable
from unigemm_triton.hopper.dense.estimates import estimate_us
from unigemm_triton.hopper.dense.panels import Panels
from unigemm_triton.hopper.dense.support import formats_for
from unigemm_triton.hopper.dense.variants import Variant, variants_of

_usable = Usable()


def _build(spec: GemmSpec, variant: Variant, device: Device) -> Launch:
    with _usable.compiling(device):
        from unigemm_triton.hopper.dense.calls import calls_for

        calls = list(calls_for(spec, variant, device.hardware))
        for call, _ in calls:
            call.compile(device.hardware)
    launches = [(call.bind(device), places) for call, places in calls]
    return chain(launches) if len(launches) > 1 else launches[0][0]  # a lone launch costs the host less as it is


def offers(spec: GemmSpec, device: Device) -> list[Offer]:
    """Each variant that takes `spec` as it is."""
    found = []
    for formats in formats_for(spec, device.hardware) if _usable.on(device) else ():
        panels = Panels(spec, formats) if formats.parts > 1 else None
        for variant in variants_of(formats):
            time_us = estimate_us(spec, variant, panels, device.hardware)
            build = functools.partial(_build, spec, variant, device)
            found.append(Offer(variant.name, time_us, build, panels.b.end if panels else 0))
    return found
