"""The types in which a model's layers run, from the quantization that its config describes."""

import fnmatch
import itertools
import re
from pathlib import Path
from typing import Any

from unigemm.dtypes import WIDE_FLOATS
from unigemm.errors import InvalidProblem
from unigemm.layout import WHOLE, Block
from unigemm.spec import checked_block
from unigemm.workloads.recipes import (
    DEFAULT_DTYPE,
    E4M3,
    PER_COLUMN,
    PER_ROW,
    Recipe,
    named_recipe,
    scaled,
    weights_only,
)
from unigemm.workloads.text import blaming, load_json, one_of, opened, shown, whole

_EXEMPTING = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_MOST_PATTERNS = 1000
_MOST_WILDCARDS = 4  # in one pattern, whose time to match grows as a power of them
_FP4 = "float4_e2m1fn"
_NARROW_TYPES = {"int4": "int4", "int8": "int8", "float8": E4M3, "float4": _FP4}


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """A nested part of a config, which may be absent."""
    part = config.get(name) or {}
    if not isinstance(part, dict):
        raise InvalidProblem(f"{name} is {shown(part)}, not an object")
    return part


def _groups(settings: dict[str, Any], default: int = 128) -> Block:
    size = settings.get("group_size", default)
    return PER_COLUMN if size in (-1, None) else (whole("group_size", size, 1), 1)


def _fp8(settings: dict[str, Any], wide: str) -> Recipe:
    if not settings.get("weight_block_size"):
        return scaled(E4M3, wide)
    n, k = checked_block("weight_block_size", settings["weight_block_size"])
    return scaled(E4M3, wide, (1, k), (k, n))


def _integer_groups(settings: dict[str, Any], wide: str) -> Recipe:
    dtype = one_of("bits", settings.get("bits", 4), {"4": "int4", "8": "int8"})
    zero = settings.get("zero_point", not settings.get("sym", True))
    return weights_only(dtype, wide, _groups(settings), zero=bool(zero) and dtype == "int4")


def _mxfp4(settings: dict[str, Any], wide: str) -> Recipe:
    return weights_only(_FP4, wide, (32, 1)) | {"b_scale": "float32"}


def _nvfp4(wide: str) -> Recipe:
    return weights_only(_FP4, wide, (16, 1)) | {"b_scale": E4M3}


def _compressed_tensors(settings: dict[str, Any], wide: str) -> Recipe:
    groups = section(settings, "config_groups")
    if len(groups) != 1:
        raise InvalidProblem(f"config_groups has {len(groups)} schemes, and unigemm reads one")
    scheme = section(groups, next(iter(groups)))
    weights, inputs = section(scheme, "weights"), section(scheme, "input_activations")
    dtype = one_of("the weights' type", f"{weights.get('type')}{weights.get('num_bits')}", _NARROW_TYPES)
    if dtype == _FP4:
        return _nvfp4(wide) if weights.get("group_size") == 16 else _mxfp4(settings, wide)
    if weights.get("block_structure"):
        block = checked_block("block_structure", weights["block_structure"])[::-1]
    else:
        block = WHOLE if weights.get("strategy") == "tensor" else _groups(weights, -1)
    recipe = weights_only(dtype, wide, block, zero=dtype == "int4" and not weights.get("symmetric", True))
    if not inputs:
        return recipe
    a = one_of("the activations' type", f"{inputs.get('type')}{inputs.get('num_bits')}", _NARROW_TYPES)
    a_block = WHOLE if inputs.get("strategy") == "tensor" else _groups(inputs, -1)[::-1]
    return scaled(a, wide, a_block, block) if a == dtype else recipe | {"a": a, "a_block": a_block}


def _modelopt(settings: dict[str, Any], wide: str) -> Recipe:
    recipes = {
        "fp8": scaled(E4M3, wide),
        "fp8_per_channel_per_token": scaled(E4M3, wide, PER_ROW, PER_COLUMN),
        "nvfp4": _nvfp4(wide),
        "w4a16_awq": named_recipe("w4a16", wide),
        "w4a8_awq": named_recipe("w4a8", wide),
    }
    return one_of("quant_algo", settings.get("quant_algo"), recipes)


_METHODS = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings, wide: scaled(E4M3, wide, PER_ROW, PER_COLUMN),
    "gptq": _integer_groups,
    "awq": _integer_groups,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}


def _settings(config: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """The quantization, which ModelOpt may keep in a file of its own."""
    settings, beside = section(config, "quantization_config"), path and path.with_name("hf_quant_config.json")
    if settings or not (beside and beside.is_file()):
        return settings
    with blaming(beside.name), opened(beside) as file:
        return section(section({"it": load_json(file)}, "it"), "quantization")


class ModelTypes:
    """The recipes of a model's quantized layers and of its others. `dtype` overrides the config."""

    def __init__(self, config: dict[str, Any], path: Path | None, dtype: str | None) -> None:
        stated = config.get("dtype") or config.get("torch_dtype")
        self.wide = stated if stated in WIDE_FLOATS else DEFAULT_DTYPE
        self.notes: list[str] = []
        settings = {} if dtype else _settings(config, path)
        self.quantized = named_recipe(dtype or self.wide, self.wide)
        if self.quantized["a"] in WIDE_FLOATS:
            self.wide = self.quantized["a"]
        if stated not in WIDE_FLOATS and not dtype:
            self.notes.append(f"the config names no dtype, so {self.wide} is assumed")
        self.plain: Recipe = {"a": self.wide}
        if settings:
            try:
                method = one_of("quant_method", settings.get("quant_method", "modelopt"), _METHODS)
                self.quantized = method(settings, self.wide)
            except InvalidProblem as error:
                raise InvalidProblem(f"{error}; or choose the types with --dtype") from None
        if self.quantized.get("b") == _FP4:
            self.notes.append(f"fp4 weights are listed with {self.wide} activations")
        lists = [settings[key] for key in _EXEMPTING if isinstance(settings.get(key), list)]
        names = {name for names in lists for name in names if isinstance(name, str)}
        # Some configs list every module by name, which would make thousands of patterns.
        self._exempt = {name for name in names if re.fullmatch(r"[\w.]+", name)}
        if len(names - self._exempt) > _MOST_PATTERNS:
            raise InvalidProblem(f"it exempts modules by over {_MOST_PATTERNS} patterns; choose the types with --dtype")
        self._patterns = [_pattern(name) for name in sorted(names - self._exempt)]

    def quantizes(self, module: str) -> bool:
        """Whether the config does not exempt the module of this name."""
        nested = f"language_model.{module}"
        parts = nested.split(".")
        runs = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
        matched = any(pattern.match(name) for pattern in self._patterns for name in (module, nested))
        return self._exempt.isdisjoint(runs) and not matched


def _pattern(name: str) -> re.Pattern[str]:
    """Matches the modules that a regular expression, or a dotted name with wildcards, covers."""
    if name.startswith("re:"):
        if re.search(r"[*+}|][^(]*\)[*+{]", name[:1000]) or len(re.findall(r"\.[*+]", name)) > _MOST_WILDCARDS:
            raise InvalidProblem(f"the pattern {shown(name)} may take hours to match; choose the types with --dtype")
        try:
            return re.compile(name[3:])
        except (re.error, RecursionError, OverflowError) as error:
            raise InvalidProblem(f"the pattern {shown(name)} is not a regular expression: {error}") from None
    forms = name, f"{name}.*", f"*.{name}", f"*.{name}.*"
    return re.compile("|".join(map(fnmatch.translate, forms)))
