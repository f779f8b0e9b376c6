"""What NVIDIA's architectures can multiply, and roughly how fast."""

from typing import NamedTuple

from unigemm.device import Hardware


class _Rates(NamedTuple):
    """Sustained MFLOP in a microsecond, for one multiprocessor."""

    half: float
    single: float
    double: float


# By the first compute capability that each holds for.
_RATES = {
    0: _Rates(1.0, 0.18, 0.01),
    80: _Rates(2.4, 0.17, 0.17),
    86: _Rates(1.2, 0.45, 0.01),
    90: _Rates(5.9, 0.39, 0.43),
    100: _Rates(11.0, 0.45, 0.25),
    120: _Rates(1.3, 0.5, 0.01),
}
_FIRST_WITH_FP8 = 89


def flops_per_us(capability: int, multiprocessors: int) -> dict[str, float]:
    """`Hardware.flops_per_us` for a compute capability such as 90."""
    rates = _RATES[max(first for first in _RATES if first <= capability)]
    eight_bit = ("int8", "float8_e4m3fn", "float8_e5m2") if capability >= _FIRST_WITH_FP8 else ("int8",)
    by_dtype = {"float64": rates.double, "float32": rates.single, "float16": rates.half, "bfloat16": rates.half}
    by_dtype |= dict.fromkeys(eight_bit, 1.85 * rates.half)
    return {dtype: rate * 1e6 * multiprocessors for dtype, rate in by_dtype.items()}


def _card(model: str, capability: int, units: int, memory_gib: int, shared_kib: int, tb_per_s: float) -> Hardware:
    sizes = units, memory_gib << 30, shared_kib << 10
    return Hardware("cuda", model, f"sm_{capability}", *sizes, tb_per_s * 1e6, flops_per_us(capability, units))


TYPICAL_CARDS = (
    _card("A100", 80, units=108, memory_gib=80, shared_kib=163, tb_per_s=1.9),
    _card("H100", 90, units=132, memory_gib=80, shared_kib=227, tb_per_s=3.1),
    _card("B200", 100, units=148, memory_gib=180, shared_kib=227, tb_per_s=7.2),
)
