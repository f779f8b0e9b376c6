"""Linear: a layer with quantized weights."""

from collections.abc import Callable
from typing import Any

import torch

from unigemm.dtypes import FP8, dtype_name
from unigemm.errors import InvalidProblem
from unigemm.quantized import Quantized
from unigemm.torch.dense import entering
from unigemm.torch.quantized import in_torch, linear, put_together, quantized_linear, taken_apart
from unigemm.torch.saving import ENTRIES, from_entries, to_entries

# The weights' own memory. As buffers, a compiled graph reads them in place.
_BUFFERS = "codes", "scales", "zeros"


def _tracing() -> bool:
    """Whether something records operators, and so would miss a product that is launched directly."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())


class Linear(torch.nn.Module):
    """`x @ weight + bias` for `Quantized` weights of [in_features, out_features], in the dtype of `x`.

    `activations` names an 8-bit dtype to which each row of `x` is quantized first, with a scale of its own. Weights
    of [experts, in_features, out_features] make it a grouped product, which is called with `offsets`.
    """

    def __init__(self, weight: Quantized, bias: torch.Tensor | None = None, *, activations: object = None) -> None:
        super().__init__()
        self._adopt(weight, activations)
        self.in_features, self.out_features = weight.shape[-2:]
        if bias is not None and bias.shape not in ((self.out_features,), (*weight.shape[:-2], self.out_features)):
            raise InvalidProblem(
                f"bias has shape {tuple(bias.shape)}, but the weights {weight.shape} have {self.out_features} columns"
            )
        is_parameter = bias is None or isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", bias if is_parameter else torch.nn.Parameter(bias, requires_grad=False))

    def _adopt(self, weight: Quantized, activations: object) -> None:
        if not (isinstance(weight, Quantized) and len(weight.shape) in (2, 3)):
            raise InvalidProblem("weight must be one Quantized matrix, or a stack; unigemm.quantize makes them")
        self.activations = None if activations is None else dtype_name(activations, "activations", (*FP8, "int8"))
        self._weight = in_torch(weight)
        arrays, self._layout = taken_apart(self._weight)
        self._places = [(array, 0 if array is None else array.data_ptr()) for array in arrays]
        for name, array in zip(_BUFFERS, arrays, strict=True):
            self.register_buffer(name, array, persistent=False)

    @property
    def weight(self) -> Quantized:
        """The weights that the buffers hold now, which torch may have swapped or moved."""
        return self._weight if self._in_place() else put_together([self._buffers[x] for x in _BUFFERS], self._layout)

    def _in_place(self) -> bool:
        return all(
            self._buffers[name] is array and (array is None or array.data_ptr() == pointer)
            for name, (array, pointer) in zip(_BUFFERS, self._places, strict=True)
        )

    def forward(self, x: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        x, bias = entering(x), self.bias
        learning = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if learning or _tracing() or not self._in_place():
            return quantized_linear(
                x, bias, self.codes, self.scales, self.zeros, self._layout, self.activations, offsets
            )
        return linear(x, self._weight, bias, self.activations, offsets)  # spares the host an operator's dispatch

    def extra_repr(self) -> str:
        return f"{self._weight!r}, bias={self.bias is not None}, activations={self.activations}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Behind `to`, `cuda` and `half`. The weights move in the new device's packing, and are never cast."""
        weight = self.weight.to(fn(self.codes.new_empty(0)).device)
        self._buffers.update(dict.fromkeys(_BUFFERS))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._adopt(weight, self.activations)

    def __getstate__(self) -> dict[str, Any]:
        without_buffers = {"_buffers": self._buffers | dict.fromkeys(_BUFFERS), "_places": None}
        return {**super().__getstate__(), **without_buffers, "_weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(self._weight, self.activations)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + name: x for name, x in to_entries(self.weight, self.activations).items()}
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        entries = {name: state.pop(prefix + name) for name in ENTRIES if prefix + name in state}
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if not entries:
            missing += [prefix + name for name in ENTRIES[:2]]
            return
        try:
            weight, activations = from_entries(entries, self.codes.device)
            if weight.shape != self._weight.shape:
                raise InvalidProblem(f"they are {weight.shape}, but the layer's are {self._weight.shape}")
            self._adopt(weight, activations)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            errors.append(f"the weights of {prefix.rstrip('.') or 'the layer'} cannot be loaded: {error!r}")
