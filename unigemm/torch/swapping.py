"""quantize_: swaps a model's linear layers for quantized ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unigemm.dtypes import FOUR_BIT, dtype_name
from unigemm.errors import InvalidProblem
from unigemm.quantization import quantize
from unigemm.quantized import QUANTIZED_DTYPES
from unigemm.torch.linear import Linear

_ADDITIONS = "forward", "_forward_hooks", "_forward_pre_hooks"


def _matrix(module: Any) -> Any:
    """The [k, n] weights of a plain linear layer. A subclass may compute anything, or be read by its parent."""
    kind = type(module)
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return module.weight.detach()
    return module.weight.detach().T if kind is torch.nn.Linear else None


def _unfuse(model: Any) -> None:
    """torch's own encoders have a fused path, which reads their layers' weights as float tensors."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def quantize_(
    model: torch.nn.Module,
    dtype: object = "int4",
    *,
    block: Sequence[int] | None = None,
    symmetric: bool = True,
    activations: object = None,
    only: Callable[[str, torch.nn.Module], bool] | None = None,
) -> list[str]:
    """Replaces each `nn.Linear` and GPT-2 `Conv1D` within `model` by a `Linear`, and returns their names.

    `block` is by default (128, 1) for 4-bit weights, and a column for others. `only(name, layer)` chooses the layers;
    without it, those that share their weights with another module are left. On an error nothing is replaced.
    """
    name = dtype_name(dtype, "the weights", QUANTIZED_DTYPES)
    block = block or (128 if name in FOUR_BIT else -1, 1)
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    made: dict[Any, Linear] = {}
    places = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        matrix = _matrix(layer) if path else None
        if matrix is not None and (only(path, layer) if only else owners[id(layer.weight)] <= 1):
            if not isinstance(layer.weight, torch.nn.Parameter) or any(map(vars(layer).get, _ADDITIONS)):
                raise InvalidProblem(f"{path} has hooks or its own forward, which would be lost; leave it out by only=")
            if layer not in made:
                weight = quantize(matrix, name, block=block, symmetric=symmetric)
                made[layer] = Linear(weight, layer.bias, activations=activations).train(layer.training)
            places[path] = made[layer]
    if not places:
        raise InvalidProblem("model holds no nn.Linear or Conv1D to replace; put a lone layer in an nn.Sequential")
    for path, replacement in places.items():
        model.set_submodule(path, replacement)
    _unfuse(model)
    return list(places)
