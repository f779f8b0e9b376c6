"""What AMD's architectures can multiply. The rates are nominal peaks, and serve only to rank kernels and rewrites."""

from unigemm.device import Hardware

_OCP = ("float8_e4m3fn", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


def _rates(fp8: tuple[str, ...], eight_bit: float, half: float, single: float, double: float) -> dict[str, float]:
    tflops = dict.fromkeys(("int8", *fp8), eight_bit) | dict.fromkeys(("float16", "bfloat16"), half)
    return {dtype: rate * 1e6 for dtype, rate in (tflops | {"float32": single, "float64": double}).items()}


# On RDNA, HIP counts pairs of compute units.
TYPICAL_CARDS = (
    Hardware("hip", "MI250X", "gfx90a", 110, 64 << 30, 64 << 10, 1.6e6, _rates((), 190, 190, 48, 48)),
    Hardware("hip", "MI300X", "gfx942", 304, 192 << 30, 64 << 10, 5.3e6, _rates(_FNUZ, 2600, 1300, 160, 160)),
    Hardware("hip", "MI355X", "gfx950", 256, 288 << 30, 160 << 10, 8e6, _rates(_OCP, 5000, 2500, 160, 80)),
    Hardware("hip", "RX 9070 XT", "gfx1201", 32, 16 << 30, 64 << 10, 0.64e6, _rates(_OCP, 390, 195, 48, 0.8)),
)
_BY_ARCH = {card.arch: card for card in TYPICAL_CARDS}
_BY_ARCH["gfx1200"] = _BY_ARCH["gfx1201"]


def describe_card(model: str, arch: str, units: int, memory_bytes: int, lds_bytes: int) -> Hardware:
    """A card that is present. One of an unknown architecture is taken to have no fp8, which is always safe."""
    typical = _BY_ARCH.get(arch, _BY_ARCH["gfx90a"])
    rates = {dtype: rate * units / typical.units for dtype, rate in typical.flops_per_us.items()}
    simulated = model.startswith("simulated")
    return Hardware("hip", model, arch, units, memory_bytes, lds_bytes, typical.bytes_per_us, rates, simulated)
