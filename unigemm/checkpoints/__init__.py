"""load_weights: the layers of a safetensors checkpoint as operands."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unigemm.arrays import library_of
from unigemm.checkpoints.methods import METHODS, Layer
from unigemm.checkpoints.recipes import Recipe, build, sort_rows
from unigemm.checkpoints.settings import Settings, quantization_settings, read_settings
from unigemm.checkpoints.shards import find_tensors
from unigemm.device import HOST
from unigemm.dtypes import WIDE_FLOATS
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.host_numbers import Array
from unigemm.quantized import Quantized
from unigemm.transfer import destination, move

# Any of these tensors marks a layer as quantized, so that one whose other tensors are lost is noticed.
_QUANTIZED_PARTS = {"qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
# gpt-oss keeps all the experts of a layer in tensors such as experts.down_proj_blocks.
_STACKED_PART = re.compile(r"(.*experts\.\w+)_(blocks|scales|bias)")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_MOST_EXPERTS = 1 << 20
# Tensors that a layer may have without their changing what its weights mean.
_OTHER_PARTS = re.compile(r"bias|(input|output|activation|prob|[qkv]|kv)_(global_)?(scale|zero_point)(_2)?")
# These models keep the weights of such layers as [k, n], where all others have [n, k].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


class UnknownName(InvalidProblem, KeyError):
    """A checkpoint has no such layer or tensor."""

    __str__ = InvalidProblem.__str__  # a KeyError quotes its message


class Checkpoint(Mapping[str, Any]):
    """Maps the name of each layer to its [k, n] operand, which is read anew at each look-up and is not kept."""

    def __init__(self, source: str | os.PathLike[str], device: object = "cpu") -> None:
        if not isinstance(source, str | os.PathLike):
            raise InvalidProblem(f"source is a {type(source).__name__}; give the path of a folder or a file")
        self._source = Path(source).expanduser()
        self._device = destination(library_of(np.empty(0), "the weights"), device)[1]
        self._tensors = find_tensors(self._source)
        folder = self._source if self._source.is_dir() else self._source.parent
        model = read_settings(folder / "config.json")
        settings = quantization_settings(model, folder)
        self.quantization_config: dict[str, Any] = settings.values
        self._conv1d = model.values.get("model_type") in _CONV1D_MODELS
        counts = (part.values.get(key) for part in (model, model.section("text_config")) for key in _EXPERT_COUNTS)
        self._expert_count = next((x for x in counts if type(x) is int and 0 < x <= _MOST_EXPERTS), 1)
        if settings.values:
            settings.choice("quant_method", METHODS)
        self._layers: dict[str, tuple[Layer, Recipe | None]] = {}
        for layer in self._find_layers():
            with self._naming(layer.name):
                self._layers[layer.name] = layer, _recipe(layer, settings)

    def _find_layers(self) -> Iterator[Layer]:
        """The modules that have a matrix of weights, with numbered ones in their order."""
        modules: dict[str, dict[str, Any]] = {}
        for name, tensor in self._tensors.items():
            stacked = _STACKED_PART.fullmatch(name)
            module, part = stacked.groups() if stacked else name.rpartition(".")[::2]
            modules.setdefault(module, {})[part] = tensor
        for module in sorted(modules, key=lambda name: [(len(x) * x.isdigit(), x) for x in name.split(".")]):
            layer = Layer(module, parts := modules[module])
            if _is_quantized(layer) or ("weight" in parts and len(parts["weight"].shape) == 2):
                yield layer

    @contextlib.contextmanager
    def _naming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except (InvalidProblem, Unsupported) as error:
            raise type(error)(f"layer {layer} of {self._source}: {error}") from error

    def _require(self, name: object, kind: str, known: Collection[str]) -> None:
        if not isinstance(name, str) or name not in known:
            close = difflib.get_close_matches(str(name), known, 1, 0)
            raise UnknownName(
                f"{self._source} has no {kind} {name!r}" + "".join(f"; the nearest is {x}" for x in close)
            )

    def _plain(self, name: str) -> Array:
        weight = self._layers[name][0].tensors["weight"].read()
        return weight if self._conv1d and name.rpartition(".")[2] in _CONV1D_LAYERS else weight.T

    def _load(self, name: str, *, sort: bool) -> tuple[Any, Array | None]:
        self._require(name, "layer", self._layers)
        layer, recipe = self._layers[name]
        with self._naming(name):
            if recipe is None:
                return move(self._plain(name), self._device), None
            arrays = {part: layer.tensors[part].read() for part in recipe.tensors}
            columns = sort_rows(recipe, arrays) if sort else None
            return build(recipe, arrays, self._device), columns

    def __getitem__(self, name: str) -> Any:
        return self._load(name, sort=False)[0]

    def sorted_rows(self, name: str) -> tuple[Any, Array | None]:
        """An operand `b` and NumPy indices `columns`, such that `a[..., columns] @ b` is `a @ self[name]`.

        An act-order layer is then as small and as quick as any other. For the others, `columns` is None.
        """
        return self._load(name, sort=True)

    def experts(self, pattern: str) -> Any:
        """The [experts, k, n] operand of the layers that `pattern` names, with a `*` for their numbers from 0 on."""
        if not isinstance(pattern, str) or pattern.count("*") != 1:
            raise InvalidProblem(f"pattern is {pattern!r}; give a layer's name with one * for its expert's number")
        numbered = re.compile(re.escape(pattern).replace(r"\*", r"\d+"))
        count = sum(bool(numbered.fullmatch(name)) for name in self._layers)
        due = self._expert_count if "experts.*" in pattern else 1
        names = [pattern.replace("*", str(number)) for number in range(max(count, due))]
        for name in names:
            self._require(name, "layer", self._layers)
        forms = [_form(*self._layers[name]) for name in names]
        for name, form in zip(names, forms, strict=True):
            if form != forms[0]:
                raise InvalidProblem(
                    f"{name} of {self._source} is {form}, but {names[0]} is {forms[0]}; load them singly"
                )
        if self._layers[names[0]][1] is None:
            return move(np.stack([self._plain(name).T for name in names]).mT, self._device)
        operands = [self[name] for name in names]
        with self._naming(pattern):
            return Quantized.stack(operands)

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    # A Mapping would read every layer in order to compare.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def tensor_names(self) -> list[str]:
        """The names of all the tensors in the files."""
        return list(self._tensors)

    def tensor(self, name: str) -> Any:
        """One tensor as it is stored, such as a bias or a norm's weights, on the checkpoint's device."""
        self._require(name, "tensor", self._tensors)
        array = self._tensors[name].read()
        return array if self._device is HOST else move(array, self._device)

    def __repr__(self) -> str:
        quantized = sum(recipe is not None for _, recipe in self._layers.values())
        return f"Checkpoint({self._source}, {len(self)} layers, {quantized} quantized, device={self._device.name})"


def _is_quantized(layer: Layer) -> bool:
    stacked = (_STACKED_PART.fullmatch(tensor.name) for part, tensor in layer.tensors.items() if part != "bias")
    return bool(_QUANTIZED_PARTS & layer.tensors.keys()) or any(stacked)


def _form(layer: Layer, recipe: Recipe | None) -> str:
    """What the experts of one operand must have in common, as far as the files' headers tell."""
    values = layer.tensors[recipe.values if recipe else "weight"]
    return f"{recipe.format if recipe else 'plain'} {values.dtype} {values.shape}"


def _recipe(layer: Layer, settings: Settings) -> Recipe | None:
    """How a layer is read, or None if it has plain floats. Only the files' headers are needed."""
    parts = layer.tensors
    if not _is_quantized(layer) and parts["weight"].dtype in WIDE_FLOATS:
        return None
    if not settings.values:
        raise InvalidProblem(
            "it is quantized, but no config says how; put the model's config.json, with its quantization_config, "
            "beside the weights"
        )
    method = settings.choice("quant_method", METHODS)
    recipe = METHODS[method](settings, layer)
    if missing := [part for part in recipe.tensors if part not in parts]:
        raise InvalidProblem(
            f"it has {', '.join(parts)}, but its {method} config also calls for {', '.join(missing)}; "
            f"load the whole folder, with the config that belongs to it"
        )
    if unknown := [part for part in parts if part not in recipe.tensors and not _OTHER_PARTS.fullmatch(part)]:
        raise Unsupported(f"it has {', '.join(unknown)}, which unigemm does not apply to {method}; export without it")
    if len(shape := parts[recipe.values].shape) != (4 if recipe.stacked else 2):
        raise Unsupported(f"{recipe.values} has shape {shape}, which is not {method}'s; save each expert by itself")
    return recipe


def load_weights(source: str | os.PathLike[str], device: object = "cpu") -> Checkpoint:
    """A lazy mapping from the name of each layer of a safetensors checkpoint to its [k, n] operand on `device`.

    `source` is a folder, a file, or an index of shards. The config beside it says how the layers are quantized.
    """
    return Checkpoint(source, device)
