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
    offsets: torch.Tensor | None = None,
    precision: str = "full",
) -> torch.Tensor:
    """`activation(alpha * a @ b + bias)`, which autograd can differentiate and `torch.compile` can trace."""
    a, b = entering(a), entering(b)
    return _operator(a, b, bias, alpha, activation, out_dtype, precision, offsets)


@torch.library.custom_op("unigemm::matmul", mutates_args=())
def _operator(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    alpha: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
    precision: str,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    return running.matmul(
        a, b, bias=bias, alpha=alpha, activation=activation, out_dtype=out_dtype, offsets=offsets, precision=precision
    )


@_operator.register_fake
def _result_like(
    a: Any, b: Any, bias: Any, alpha: float, activation: Any, out_dtype: Any, precision: str, offsets: Any = None
) -> Any:
    rows, cols = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if offsets is None else ()
    return a.new_empty(
        (*batch, *rows, *cols), dtype=out_dtype or getattr(torch, GemmSpec(1, 1, 1, a=a.dtype, b=b.dtype).d.dtype)
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[7])
    ctx.alpha, ctx.activation, _, ctx.precision = inputs[3:7]


def _group_of_each_row(offsets: Any, rows: int) -> Any:
    """Rows beyond the last group get the number after its own."""
    return torch.searchsorted(offsets, torch.arange(rows, device=offsets.device), right=True)


def bias_gradient(gradient: Any, bias: Any, offsets: Any) -> Any:
    """The sum of the rows that the bias was added to."""
    if offsets is not None:
        sums = gradient.new_zeros(
            (len(offsets) + 1, gradient.shape[1]), dtype=torch.promote_types(gradient.dtype, torch.float32)
        )
        gradient = sums.index_add(0, _group_of_each_row(offsets, gradient.shape[0]), gradient.to(sums.dtype))[:-1]
    return gradient.sum_to_size(bias.shape).to(bias.dtype)


def _experts_gradient(product: Any, a: Any, b: Any, gradient: Any, offsets: Any) -> Any:
    """One product of all the rows for each group, with the others' zeroed, since the host does not know the offsets."""
    owners = _group_of_each_row(offsets, a.shape[0])[:, None]
    masks = (owners == group for group in range(len(b)))
    each = [product(a.where(own, 0).T, gradient.where(own, 0), out_dtype=b.dtype) for own in masks]
    return torch.stack(each) if each else torch.zeros_like(b)


def _gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b, bias, offsets = ctx.saved_tensors
    product = functools.partial(matmul, alpha=ctx.alpha, precision=ctx.precision)
    if ctx.activation:  # its argument was never stored, so it is computed again
        argument = product(a, b, bias=bias, out_dtype=gradient.dtype, offsets=offsets)
        gradient = _ACTIVATION_GRADIENTS[ctx.activation](gradient, argument)
    right, gradient = (b, gradient) if b.ndim > 1 else (b.unsqueeze(-1), gradient.unsqueeze(-1))
    left, gradient = (a, gradient) if a.ndim > 1 else (a.unsqueeze(0), gradient.unsqueeze(-2))
    of_a = of_b = of_bias = None
    if ctx.needs_input_grad[0]:
        of_a = product(gradient, right.mT, out_dtype=a.dtype, offsets=offsets).sum_to_size(left.shape).reshape(a.shape)
    if right.ndim == 2:  # one product over all the rows, in place of one for each matrix and a sum
        left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
    if ctx.needs_input_grad[1] and offsets is not None:
        of_b = _experts_gradient(product, a, b, gradient, offsets)
    elif ctx.needs_input_grad[1]:
        of_b = product(left.mT, gradient, out_dtype=b.dtype).sum_to_size(right.shape).reshape(b.shape)
    if bias is not None and ctx.needs_input_grad[2]:
        of_bias = bias_gradient(gradient, bias, offsets)
    return of_a, of_b, of_bias, None, None, None, None, None


_operator.register_autograd(_gradients, setup_context=_remember)
