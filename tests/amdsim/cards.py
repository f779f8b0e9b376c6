"""The cards that can be simulated."""

from dataclasses import dataclass

import ml_dtypes


@dataclass(frozen=True)
class Card:
    arch: str
    wave_size: int
    compute_units: int
    lds_bytes: int
    #: What the instructions mean by "fp8" and "bf8".
    fp8: type = ml_dtypes.float8_e4m3fn
    bf8: type = ml_dtypes.float8_e5m2
    memory_bytes: int = 16 << 30

    @property
    def is_cdna(self):
        return self.arch.startswith("gfx9")


CARDS = {
    card.arch: card
    for card in (
        Card("gfx90a", 64, 110, 64 << 10),
        Card("gfx942", 64, 304, 64 << 10, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
        Card("gfx950", 64, 256, 160 << 10),
        Card("gfx1201", 32, 32, 64 << 10),
    )
}
