"""cuBLASLt's algorithms: their names, and what each can be configured to do."""

import ctypes
import functools
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from nvmath.bindings import cublasLt as lt

from unigemm import Refusal

_TILE_NAMES = {tile.value: tile.name.removeprefix("TILE_") for tile in lt.MatmulTile}
# What a pin may write in place of a number.
_WORDS = {
    "tile": {name.lower(): number for number, name in _TILE_NAMES.items()},
    "reduction": {"none": 0, "inplace": 1, "compute": 2, "output": 4},
    "cluster": {shape.name.removeprefix("SHAPE_").lower(): shape.value for shape in lt.ClusterShape},
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
_CLUSTERS = tuple(_WORDS["cluster"][shape] for shape in ("auto", "1x1x1", "2x1x1", "1x2x1", "2x2x1", "4x1x1", "1x4x1"))
_MOST_LISTED = 2048
_BEYOND = 2**15  # any setting


class Settings(NamedTuple):
    """An algorithm's id and its configuration. 0 is the default of each but `splitk`, where -1 lets it choose."""

    id: int
    tile: int = 0
    stages: int = 0
    splitk: int = 1
    reduction: int = 0
    swizzle: int = 0
    option: int = 0
    inner: int = 0
    cluster: int = 0

    def __str__(self) -> str:
        given = {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
        given |= {"tile": _TILE_NAMES.get(self.tile, self.tile)} if self.tile else {}
        return " ".join(f"{name}={value}" for name, value in given.items())


_ATTRIBUTES = (
    *("ID", "TILE_ID", "STAGES_ID", "SPLITK_NUM", "REDUCTION_SCHEME"),
    *("CTA_SWIZZLING", "CUSTOM_OPTION", "INNER_SHAPE_ID", "CLUSTER_SHAPE_ID"),
)


def parse_settings(name: str) -> Settings | Refusal:
    """The settings that a name such as "id=10 tile=16x16 splitk=256 reduction=inplace" stands for."""
    pairs = [word.partition("=")[::2] for word in name.lower().split()]
    given = dict(pairs)
    if "id" not in given or len(given) < len(pairs) or given.keys() - Settings._fields:
        others = "=, ".join(Settings._fields[1:])
        return Refusal(f"its algorithms are named by id=N, and at most one each of {others}=")
    numbers = {}
    for key, value in given.items():
        number = _WORDS.get(key, {}).get(value, int(value) if re.fullmatch(r"[-+]?\d{1,5}", value) else _BEYOND)
        if not 0 <= (abs(number) if key == "splitk" else number) < _BEYOND:
            return Refusal(f"{key}={value} is out of range")
        numbers[key] = number
    settings = Settings(**numbers)
    return settings._replace(splitk=settings.splitk or 1)


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, which starts with the algorithm itself."""

    _fields_ = (
        ("opaque", ctypes.c_uint64 * 8),
        ("workspace_bytes", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )

    @property
    def settings(self) -> Settings:
        return _read_settings(bytes(self.opaque))

    def configure(self, settings: Settings) -> None:
        """Changes all that differs from `settings`, whose id must be its own."""
        for name, value, old in zip(_ATTRIBUTES, settings, self.settings, strict=True):
            if value != old:
                attribute = lt.MatmulAlgoConfigAttribute[name]
                held = np.array(value, lt.get_matmul_algo_config_attribute_dtype(attribute))
                lt.matmul_algo_config_set_attribute(ctypes.addressof(self), attribute, held.ctypes.data, held.nbytes)

    def capability(self, name: str) -> list[int]:
        """The one value, or the list, of a CUBLASLT_ALGO_CAP attribute."""
        attribute, written = lt.MatmulAlgoCapAttribute[name], ctypes.c_size_t()
        values = np.zeros(1, lt.get_matmul_algo_cap_attribute_dtype(attribute))
        ask = functools.partial(lt.matmul_algo_cap_get_attribute, ctypes.addressof(self), attribute)
        if name.endswith("_IDS"):  # a list, whose size comes from asking for none of it
            ask(0, 0, ctypes.addressof(written))
            values = np.zeros(min(written.value // values.itemsize, _MOST_LISTED), values.dtype)
        if values.size:
            ask(values.ctypes.data, values.nbytes, ctypes.addressof(written))
        return [int(value) for value in values]

    def choices(self) -> dict[str, Sequence[int]]:
        """The values worth trying for each setting. Not every combination of them is valid."""
        return {
            "tile": self.capability("TILE_IDS") or [0],
            "stages": self.capability("STAGES_IDS") or [0],
            "splitk": _SPLITS if self.capability("SPLITK_SUPPORT")[0] else [1],
            "swizzle": range(self.capability("CTA_SWIZZLING_SUPPORT")[0] + 1),
            "option": range(self.capability("CUSTOM_OPTION_MAX")[0] + 1),
            "cluster": _CLUSTERS,
        }


@functools.lru_cache(1024)
def _read_settings(opaque: bytes) -> Settings:
    held, values = ctypes.create_string_buffer(opaque), []
    for name in _ATTRIBUTES:
        attribute = lt.MatmulAlgoConfigAttribute[name]
        value, written = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(attribute)), ctypes.c_size_t()
        where = value.ctypes.data, value.nbytes, ctypes.addressof(written)
        lt.matmul_algo_config_get_attribute(ctypes.addressof(held), attribute, *where)
        values.append(int(value[0]))
    return Settings(*values)._replace(splitk=values[3] or 1)


def _with_reduction(settings: Settings) -> Settings:
    return settings._replace(reduction=_WORDS["reduction"]["compute"] if settings.splitk > 1 else 0)


def _shuffled_product(algorithm: Algorithm, rng: random.Random) -> Iterator[Settings]:
    """Every combination once, by steps of a large prime, since there can be millions."""
    choices, count = algorithm.choices(), 1
    for values in choices.values():
        count *= len(values)
    start = rng.randrange(count)
    for step in range(count):
        number, picked = (start + step * 2_147_483_647) % count, {}
        for name, values in choices.items():
            number, position = divmod(number, len(values))
            picked[name] = values[position]
        yield _with_reduction(Settings(algorithm.settings.id, **picked))


def enumerate_settings(proposed: Sequence[Algorithm], everything: Sequence[Algorithm]) -> Iterator[Settings]:
    """First what differs from a `proposed` algorithm in one setting, then all combinations, each id in turn."""
    for name in ("splitk", "cluster", "option", "swizzle", "stages", "tile"):
        for algorithm in proposed[: 1 if name == "tile" else None]:
            for value in algorithm.choices()[name]:
                yield _with_reduction(algorithm.settings._replace(**{name: value}))
    rng = random.Random(0)
    for turn in itertools.zip_longest(*(_shuffled_product(algorithm, rng) for algorithm in everything)):
        yield from filter(None, turn)
