"""The call that a PyTorch program would make for a problem."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from unigemm.arrays.library import Library
from unigemm.device import Device
from unigemm.dtypes import FP8, WIDE_FLOATS
from unigemm.errors import Unsupported
from unigemm.problem import GemmProblem
from unigemm.spec import A_SCALE, B_SCALE, A, B

TORCH = "torch"
Call = Callable[[], object]


def torch_library(device: Device) -> Library | None:
    """The adapter for torch, if torch is installed and runs on the device."""
    if not find_spec(TORCH):
        return None
    library: Library = import_module("unigemm.arrays.torch_library").LIBRARY
    return library if library.serves(device) else None


def _usual(tensor: Any) -> Any:
    """The same memory with the strides that a program's tensor has. Ours are 0 on an axis of one element."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor


def _dense(torch: Any, problem: GemmProblem) -> tuple[str, Call]:
    spec, a, b, out = problem.spec, _usual(problem.a), _usual(problem.b), problem.out
    if problem.device != "cpu":
        torch.set_float32_matmul_precision("high" if spec.precision == "fast" else "highest")
    if not (spec.c or spec.bias) and spec.alpha == 1:
        name = {0: "mm", 1: "bmm"}.get(len(spec.batch_shape), "matmul")
        return name, functools.partial(getattr(torch, name), a, b, out=out)
    if spec.c and spec.bias:
        raise Unsupported("it has no one call that adds both c and a bias")
    added, beta = (problem.c, spec.beta) if spec.c else (problem.bias, 1) if spec.bias else (out, 0)
    name = "baddbmm" if spec.batch_shape else "addmm"
    return name, functools.partial(getattr(torch, name), added, a, b, beta=beta, alpha=spec.alpha, out=out)


def _scaled(torch: Any, problem: GemmProblem) -> Call:
    spec, held, out = problem.spec, problem._held, problem.out
    one = torch.ones((), device=out.device)
    scales = (one if held[slot] is None else _usual(held[slot]) for slot in (A_SCALE, B_SCALE))
    options = {"bias": problem.bias, "out_dtype": out.dtype, "use_fast_accum": spec.precision == "fast", "out": out}
    return functools.partial(torch._scaled_mm, _usual(held[A]), held[B], *scales, **options)


def _product(torch: Any, problem: GemmProblem) -> tuple[str, Call]:
    spec = problem.spec
    a, b, d = spec.a.dtype, spec.b.dtype, spec.d.dtype
    if spec.a_zero or spec.b_zero or spec.out_scale or spec.out_factor != 1:
        raise Unsupported("it has no one call with zero points or a scale for the result")
    unscaled = not (spec.a_scale or spec.b_scale)
    if spec.offsets:
        raise Unsupported("its grouped product cannot write to a given array")
    if a == b == d and a in WIDE_FLOATS and unscaled:
        return _dense(torch, problem)
    if not (spec.c or spec.batch_shape) and spec.alpha == 1:
        if a in FP8 and b in FP8:
            return "_scaled_mm", _scaled(torch, problem)
        if (a, b, d) == ("int8", "int8", "int32") and unscaled and not spec.bias:
            return "_int_mm", functools.partial(torch._int_mm, _usual(problem.a), problem.b, out=problem.out)
    raise Unsupported(f"it has no one call for this product of {a} and {b} to {d}")


def torch_call(problem: GemmProblem) -> tuple[str, Call]:
    """The name of torch's function, and a call of it that writes to the problem's `out`."""
    torch = import_module(TORCH)
    name, product = _product(torch, problem)
    activation, out = problem.spec.activation, problem.out
    if activation is None:
        return name, product
    in_place = {
        "relu": torch.relu_,
        "silu": torch.ops.aten.silu_,
        "gelu_tanh": functools.partial(torch.ops.aten.gelu_, approximate="tanh"),
    }[activation]

    def both() -> None:
        product()
        in_place(out)

    return f"{name}, {activation}", both
