"""The operator `unigemm::matmul`, and its gradients."""

import functools
from typing import Any

import torch

from unigemm import running
from unigemm.errors import Unsupported
from unigemm.spec import GemmSpec

_AUTOCAST_DTYPES = torch.float32, torch.float16, torch.bfloat16
_ACTIVATION_GRADIENTS = {
    "relu": functools.partial(torch.ops.aten.threshold_backward, threshold=0),
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def entering(x: Any) -> Any:
    """An operand as torch's own products would take it."""
    if not torch.compiler.is_compiling() and torch.autograd.forward_ad._current_level >= 0:
        raise Unsupported("forward-mode derivatives would come out as 0 here; use backward or torch.autograd.grad")
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if autocast and x.dtype in _AUTOCAST_DTYPES else x


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "full",
) -> torch.Tensor:
    """`activation(alpha * a @ b + bias)`, which autograd can differentiate and `torch.compile` can trace."""
    a, b = entering(a), entering(b)
    return _operator(a, b, bias, alpha, activation, out_dtype, precision)


@torch.library.custom_op("unigemm::matmul", mutates_args=())
def _operator(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    alpha: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
    precision: str,
) -> torch.Tensor:
    return running.matmul(a, b, bias=bias, alpha=alpha, activation=activation, out_dtype=out_dtype, precision=precision)


@_operator.register_fake
def _result_like(a: Any, b: Any, bias: Any, alpha: float, activation: Any, out_dtype: Any, precision: str) -> Any:
    rows, cols = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *cols
    return a.new_empty(shape, dtype=out_dtype or getattr(torch, GemmSpec(1, 1, 1, a=a.dtype, b=b.dtype).d.dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.alpha, ctx.activation, _, ctx.precision = inputs[3:]


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b, bias = ctx.saved_tensors
    product = functools.partial(matmul, alpha=ctx.alpha, precision=ctx.precision)
    if ctx.activation:  # its argument was never stored, so it is computed again
        gradient = _ACTIVATION_GRADIENTS[ctx.activation](gradient, product(a, b, bias=bias, out_dtype=gradient.dtype))
    right, gradient = (b, gradient) if b.ndim > 1 else (b.unsqueeze(-1), gradient.unsqueeze(-1))
    left, gradient = (a, gradient) if a.ndim > 1 else (a.unsqueeze(0), gradient.unsqueeze(-2))
    of_a = of_b = of_bias = None
    if ctx.needs_input_grad[0]:
        of_a = product(gradient, right.mT, out_dtype=a.dtype).sum_to_size(left.shape).reshape(a.shape)
    if right.ndim == 2:  # one product over all the rows, in place of one for each matrix and a sum
        left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
    if ctx.needs_input_grad[1]:
        of_b = product(left.mT, gradient, out_dtype=b.dtype).sum_to_size(right.shape).reshape(b.shape)
    if bias is not None and ctx.needs_input_grad[2]:
        of_bias = gradient.sum_to_size(bias.shape).to(bias.dtype)
    return of_a, of_b, of_bias, None, None, None, None


_operator.register_autograd(_gradients, setup_context=_remember)
