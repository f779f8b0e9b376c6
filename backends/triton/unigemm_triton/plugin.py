"""The plugin that offers our kernels and transforms. Triton is imported only when one of them is built."""

import functools
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from unigemm import GemmSpec, Offer, Refusal, hookimpl
from unigemm.absent import AbsentDevice
from unigemm.device import Device
from unigemm.hookspec import Availability, Launch, Transforms
from unigemm_triton import tiles
from unigemm_triton.hopper import offers as hopper
from unigemm_triton.hopper.dense import offers as dense
from unigemm_triton.hopper.streamed import offers as streamed

TAKES_OFFSETS = True

_NO_TRITON = Refusal(
    "Triton is not installed",
    'install the extra for your GPU: pip install ".[cuda13]", ".[cuda12]" or ".[rocm]" in the unigemm checkout',
)


@functools.cache
def _refusal(device: Device) -> Refusal | None:
    if device.kind not in ("cuda", "hip"):
        return Refusal("it runs only on GPUs")
    return None if isinstance(device, AbsentDevice) or find_spec("triton") else _NO_TRITON


def _build_product(spec: GemmSpec, tile: tiles.Tile, device: Device) -> Launch:
    from unigemm_triton.calls import product_call

    return product_call(spec, tile, device.hardware).bind(device)


@hookimpl
def unigemm_offers(spec: GemmSpec, device: Device) -> Sequence[Offer] | Refusal:
    if refusal := _refusal(device):
        return refusal
    own = hopper.offers(spec, device) or [*dense.offers(spec, device), *streamed.offers(spec, device)]
    tile = tiles.choose(spec, device.hardware)
    if isinstance(tile, Refusal):
        return own or tile
    build = functools.partial(_build_product, spec, tile, device)
    portable = Offer(tile.name, tiles.estimate_us(spec, tile, device.hardware), build)
    return [portable] if isinstance(own, Refusal) else [*own, portable]


@hookimpl
def unigemm_transforms(device: Device) -> Transforms | Refusal:
    from unigemm_triton.transforms import GpuTransforms

    return _refusal(device) or GpuTransforms(device)


def availability(devices: Sequence[Device]) -> Availability:
    if not find_spec("triton"):
        return Availability(missing=_NO_TRITON)
    usable = any(_refusal(device) is None for device in devices)
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    kernels = f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"
    return Availability(
        {"triton": version("triton"), "kernels": kernels}, None if usable else Refusal("there is no GPU")
    )
