"""The tables of tolerances."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from unigemm.dtypes import DTYPES, RESULTS, dtype_name
from unigemm.errors import InvalidProblem


class Tolerance(NamedTuple):
    """An element may be off by `atol + rtol * |exact|`."""

    rtol: float
    atol: float


def _last_place(name: str) -> Tolerance:
    dtype = DTYPES[name]
    return Tolerance(0.0, 0.5) if dtype.integer else Tolerance(2.0 ** (1 - dtype.digits), dtype.tiniest)


# What rounding to each result dtype may cost. The error of the sum itself comes on top (bounds.py).
TOLERANCES: Mapping[str, Tolerance] = MappingProxyType({name: _last_place(name) for name in RESULTS})

# Composable Kernel's table, which is all that it allows.
CK_TOLERANCES: Mapping[str, Tolerance] = MappingProxyType(
    {
        "float64": Tolerance(1e-6, 1e-6),
        **dict.fromkeys(("float32", "float16"), Tolerance(1e-3, 1e-3)),
        "bfloat16": Tolerance(5e-2, 5e-2),
        **dict.fromkeys(("int8", "int32"), Tolerance(0.1, 0.1)),
        **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz"), Tolerance(0.1, 16.1)),
        **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), Tolerance(0.15, 8192.1)),
    }
)


class Allowance(NamedTuple):
    """The tolerance in force for one result."""

    tolerance: Tolerance
    fixed: bool  # whether nothing is added for the error of the sum
    rounded: bool = False  # whether it is measured from the exact value as the result's dtype rounds it


# For data whose sums are exact.
EXACTLY = Allowance(Tolerance(0.0, 0.0), fixed=True, rounded=True)


def allowance(tolerances: Any, dtype: str) -> Allowance:
    """Reads a `tolerances=` argument: None, "ck", or a mapping from dtypes to (rtol, atol) that amends TOLERANCES."""
    if tolerances is None:
        return Allowance(TOLERANCES[dtype], False)
    if isinstance(tolerances, str) and tolerances == "ck":
        return Allowance(CK_TOLERANCES[dtype], fixed=True, rounded=True)
    try:
        pairs = {name: Tolerance(*map(float, pair)) for name, pair in tolerances.items()}
    except (AttributeError, TypeError, ValueError):
        pairs = None
    if pairs is None or not all(pair.rtol >= 0 and pair.atol >= 0 for pair in pairs.values()):
        raise InvalidProblem(f'tolerances is {tolerances!r}; give "ck", or a mapping from dtypes to (rtol, atol)')
    amended = {dtype_name(name, "an entry of tolerances", RESULTS): pair for name, pair in pairs.items()}
    return Allowance(amended.get(dtype, TOLERANCES[dtype]), False)
