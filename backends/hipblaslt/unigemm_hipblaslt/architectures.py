"""The AMD architectures that unigemm knows. The rates are nominal peaks, and serve only to rank kernels."""

from unigemm.device import Hardware

_OCP = ("float8_e4m3fn", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


def _hardware(
    model: str,
    arch: str,
    *,
    units: int,
    memory_gib: int,
    lds_kib: int,
    tb_per_s: float,
    tflops: tuple[float, float, float, float],
    fp8: tuple[str, ...] = (),
) -> Hardware:
    """`tflops` is for operands of 8, 16, 32 and 64 bits."""
    by_width = (("int8", *fp8), ("float16", "bfloat16"), ("float32",), ("float64",))
    rates = {dtype: rate * 1e6 for dtypes, rate in zip(by_width, tflops, strict=True) for dtype in dtypes}
    return Hardware("hip", model, arch, units, memory_gib << 30, lds_kib << 10, tb_per_s * 1e6, rates)


# One typical card of each. On RDNA, HIP counts pairs of compute units.
_TYPICAL_CARDS = (
    _hardware("MI250X", "gfx90a", units=110, memory_gib=64, lds_kib=64, tb_per_s=1.6, tflops=(190, 190, 48, 48)),
    _hardware(
        "MI300X",
        "gfx942",
        units=304,
        memory_gib=192,
        lds_kib=64,
        tb_per_s=5.3,
        tflops=(2600, 1300, 160, 160),
        fp8=_FNUZ,
    ),
    _hardware(
        "MI355X", "gfx950", units=256, memory_gib=288, lds_kib=160, tb_per_s=8, tflops=(5000, 2500, 160, 80), fp8=_OCP
    ),
    _hardware(
        "RX 9070 XT",
        "gfx1201",
        units=32,
        memory_gib=16,
        lds_kib=64,
        tb_per_s=0.64,
        tflops=(390, 195, 48, 0.8),
        fp8=_OCP,
    ),
)
ARCHITECTURES = {card.arch: card for card in _TYPICAL_CARDS}
_RELATIVES = {"gfx1200": "gfx1201"}


def describe_card(model: str, arch: str, units: int, memory_bytes: int, lds_bytes: int) -> Hardware:
    """A card that is present. One of an unknown architecture is taken to have no fp8, which is always safe."""
    typical = ARCHITECTURES.get(_RELATIVES.get(arch, arch), ARCHITECTURES["gfx90a"])
    rates = {dtype: rate * units / typical.units for dtype, rate in typical.flops_per_us.items()}
    simulated = model.startswith("simulated")
    return Hardware("hip", model, arch, units, memory_bytes, lds_bytes, typical.bytes_per_us, rates, simulated)
