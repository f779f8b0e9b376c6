"""The operators on quantized weights. A traced graph holds only tensors and text, so weights are taken apart."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from unigemm import running
from unigemm.arrays import library_of
from unigemm.errors import InvalidProblem
from unigemm.layout import ArraySpec, OperandSpec
from unigemm.quantization import quantize
from unigemm.quantized import Quantized, make_8bit
from unigemm.storage import stored_arrays
from unigemm.torch.dense import bias_gradient, matmul


def _as_rows(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(x: Any, weight: Quantized, bias: Any, activations: str | None, offsets: Any) -> Any:
    """`x @ weight + bias` in the dtype of `x`, whose rows are first quantized to `activations` if that is given."""
    if not x.ndim:
        raise InvalidProblem(f"x is one number; give it a last axis of {weight.shape[-2]}")
    if offsets is None and len(weight.shape) > 2:
        raise InvalidProblem(f"the weights have {weight.shape[0]} experts; pass offsets, to say which rows are whose")
    rows = _as_rows(x)
    left = quantize(rows, activations, block=(1, -1)) if activations else rows
    result = running.matmul(left, weight, bias=bias, out_dtype=x.dtype, offsets=offsets)
    # Autograd would forbid changing a view in place, as ReLU often does.
    return result if x.ndim == 2 else torch.ops.aten._unsafe_view(result, (*x.shape[:-1], weight.shape[-1]))


def in_torch(weight: Quantized) -> Quantized:
    """`weight`, or if another library holds it, as for a checkpoint's layer, a copy in torch tensors."""
    if all(array is None or torch.is_tensor(array) for array in weight._stored.arrays):
        return weight
    return weight._copied(library_of(torch.empty(0), "weight"), weight._stored.device)


def taken_apart(weight: Quantized) -> tuple[Sequence[Any], str]:
    """The arrays that hold `weight` on its device, and the text that says how."""
    owned = weight._owned
    arrays = owned.arrays if owned else weight._arrays
    return arrays, json.dumps([weight.shape, weight._block, weight._factor, owned and owned.operand, _forms(arrays)])


def _forms(arrays: Sequence[Any]) -> str:
    return repr([None if array is None else (array.dtype, *array.shape) for array in arrays])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(1024)
def _read(layout: str) -> tuple[Any, ...]:
    shape, block, factor, operand, forms = _tuples(json.loads(layout))
    operand = operand and OperandSpec._make([*(array and ArraySpec(*array) for array in operand[:3]), *operand[3:]])
    return shape, block, factor, operand, forms


def put_together(arrays: Sequence[Any], layout: str) -> Quantized:
    """The reverse of `taken_apart`, with no copy."""
    shape, block, factor, operand, forms = _read(layout)
    if _forms(arrays) != forms:  # packed bytes are read by the layout alone, and so perhaps beyond their end
        raise InvalidProblem(f"the weights' tensors are {_forms(arrays)}, not {forms}; pass those of one Linear")
    if operand is None:
        return make_8bit(arrays, block, factor, None)
    return Quantized._from_storage(stored_arrays(operand, arrays), shape, block, factor)


@torch.library.custom_op("unigemm::quantized_linear", mutates_args=())
def quantized_linear(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    codes: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    layout: str,
    activations: str | None,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear`, on what `taken_apart` gives."""
    return linear(x, put_together((codes, scales, zeros), layout), bias, activations, offsets)


@torch.library.custom_op("unigemm::dequantize", mutates_args=())
def _dequantize(
    codes: torch.Tensor, scales: torch.Tensor | None, zeros: torch.Tensor | None, layout: str, dtype: torch.dtype
) -> torch.Tensor:
    return put_together((codes, scales, zeros), layout).dequantize(dtype)


@quantized_linear.register_fake
def _result_like(
    x: Any, bias: Any, codes: Any, scales: Any, zeros: Any, layout: str, activations: Any, offsets: Any = None
) -> Any:
    return x.new_empty((*x.shape[:-1], _read(layout)[0][-1]))


@_dequantize.register_fake
def _weights_like(codes: Any, scales: Any, zeros: Any, layout: str, dtype: Any) -> Any:
    return codes.new_empty(_read(layout)[0], dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[7], *inputs[1:5])
    ctx.layout = inputs[5]


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The rounding of `x` to `activations` counts as no change, and the weights are constants."""
    offsets, bias, *arrays = ctx.saved_tensors
    rows, of_x, of_bias = _as_rows(gradient), None, None
    if ctx.needs_input_grad[0]:
        weights = _dequantize(*arrays, ctx.layout, gradient.dtype)
        of_x = matmul(rows, weights.mT, offsets=offsets).reshape(*gradient.shape[:-1], weights.shape[-2])
    if bias is not None and ctx.needs_input_grad[1]:
        of_bias = bias_gradient(rows, bias, offsets)
    return of_x, of_bias, None, None, None, None, None, None


quantized_linear.register_autograd(_gradients, setup_context=_remember)
