"""Seeded values for the arrays of a spec."""

import math

import numpy as np

from unigemm.dtypes import DTYPES, saturates
from unigemm.errors import InvalidProblem
from unigemm.host_numbers import Array
from unigemm.spec import GemmSpec

# No sum of these rounds. "exact" also has more bits than a cheaper mode keeps, and "integers" has every 4-bit code.
EXACT_INITS = ("exact", "integers", "ones")
INITS = ("normal", "uniform", *EXACT_INITS, "constant", "positive", "heavy", "tiny", "huge", "cancelling")

_EXACT_BITS = {"float64": 30, "float32": 13, "float16": 6, "bfloat16": 6}
_E2M1_CODES = {0: 0.0, 1: 2.0, -1: 10.0}


class RandomData:
    """Draws the values of each array in turn. For 4-bit weights they are codes."""

    def __init__(self, spec: GemmSpec, seed: int, init: str) -> None:
        if init not in INITS:
            raise InvalidProblem(f"init is {init!r}; use one of {', '.join(INITS)}")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InvalidProblem(f"seed is {seed!r}; give a whole number, 0 or more")
        self.spec, self.init, self.rng = spec, init, np.random.default_rng(seed)

    def draw(self, role: str, count: int) -> Array:
        """`count` values for the array of that role, not yet rounded to its dtype."""
        dtype = self.spec.arrays[role].dtype
        middle = 8 * (self.spec.b.dtype == "uint4" and self.spec.b_zero is not None and role in ("b", "b_zero"))
        if role.endswith("zero"):
            return middle + self.rng.integers(0, 2, count) * (self.init != "ones") / (1 if DTYPES[dtype].integer else 2)
        if role.endswith("scale"):
            return self._scales(role, count)
        if self.init == "ones":
            return np.full(count, _E2M1_CODES[1] if dtype == "float4_e2m1fn" else middle + 1.0)
        if self.init in EXACT_INITS and not (self.init == "integers" and DTYPES[dtype].bits == 4):
            steps = 2 ** _EXACT_BITS.get(dtype, 0) if role == "a" and self.init == "exact" else 1
            values = self.rng.integers(-steps, steps + 1, count) / steps
            if dtype == "float4_e2m1fn":
                return np.select([values == value for value in _E2M1_CODES], list(_E2M1_CODES.values()))
            return values + (middle or (dtype == "uint4"))
        if DTYPES[dtype].integer or dtype == "float4_e2m1fn":
            return self._codes(dtype, count)
        return self._floats(role, dtype, count)

    def offsets(self) -> Array:
        """Skewed as experts' loads are: sizes fall as 1 / rank. Exact data also leaves some rows beyond the last."""
        spec = self.spec
        shares = 1 / (1 + self.rng.permutation(spec.groups))
        rows = spec.m - spec.m // 8 * (self.init in EXACT_INITS)
        return self.rng.multinomial(rows, shares / shares.sum()).cumsum() if spec.groups else shares

    def _scales(self, role: str, count: int) -> Array:
        spec, exact = self.spec, self.init in EXACT_INITS
        if self.init == "ones":
            return np.ones(count)
        unit = 1.0
        if role == "out_scale" and saturates(spec.d.dtype):
            unit = 2.0 ** -round(math.log2(spec.k + 1) / 2)  # keeps results within the range of a narrow type
        elif role != "out_scale" and DTYPES[spec.arrays[role[0]].dtype].integer and not exact:
            unit = 2.0 ** (2 - DTYPES[spec.arrays[role[0]].dtype].digits)
        return unit * (2.0 ** -self.rng.integers(0, 2, count) if exact else self.rng.uniform(0.5, 1.5, count))

    def _codes(self, dtype: str, count: int) -> Array:
        kind = DTYPES[dtype]
        low, high = (0, 15) if dtype == "float4_e2m1fn" else (max(kind.lowest, -127), min(kind.highest, 127))
        if self.init in ("constant", "positive"):
            low, high = 1, min(high, 7 if dtype == "float4_e2m1fn" else high)
        return np.resize(np.floor(self.rng.uniform(low, high + 1, 1 if self.init == "constant" else count)), count)

    def _floats(self, role: str, dtype: str, count: int) -> Array:
        rng, kind = self.rng, DTYPES[dtype]
        if self.init in ("uniform", "constant"):
            return rng.uniform(-1, 1, count) if self.init == "uniform" else np.full(count, rng.uniform(0.1, 2))
        values = rng.standard_t(2, count) if self.init == "heavy" else rng.standard_normal(count)
        if self.init in ("tiny", "huge"):
            # Near the end of the dtype's range, or where only the products reach it.
            end = kind.tiniest * 2**kind.digits if self.init == "tiny" else kind.highest / 4
            values = values.clip(-4, 4) * end ** rng.choice([0.45, 0.5, 1] if role in "ab" else [1])
        return np.clip(np.abs(values) if self.init == "positive" else values, kind.lowest, kind.highest)

    def arrange(self, role: str, array: Array) -> None:
        """Gives a drawn array what structure its kind of data has: "cancelling" negates the first half of each sum."""
        half = self.spec.k // 2
        if self.init == "cancelling" and role == "a":
            array[..., half : 2 * half] = -array[..., :half].astype(np.float64)
        elif self.init == "cancelling" and role == "b":
            array[..., half : 2 * half, :] = array[..., :half, :]
