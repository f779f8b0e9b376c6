"""The flags that describe a problem, which several commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from unigemm.dtypes import FOUR_BIT, FP8
from unigemm.errors import InvalidProblem
from unigemm.layout import Block
from unigemm.spec import GemmSpec

# Composable Kernel's fp8 x int4 example, in which a code of 1 means 1/16.
DEFAULT_SIZES = {"m": 3840, "n": 4096, "k": 4096}
DEFAULT_TYPES = {"a": "float8_e4m3fn", "b": "int4", "out_dtype": "float16", "alpha": 1 / 16}

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DeviceFlag = Annotated[str | None, typer.Option(help="cpu, cuda:0, hip:0, ... By default, the best one present.")]


def _flag(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The problem", show_default=False)


@dataclasses.dataclass(frozen=True)
class ProblemFlags:
    """With none of them, the problem is Composable Kernel's fp8 x int4 at 3840x4096x4096, to float16."""

    m: Annotated[int | None, _flag("-m", "--m", help="Rows of a and of the result.")] = None
    n: Annotated[int | None, _flag("-n", "--n", help="Columns of b and of the result.")] = None
    k: Annotated[int | None, _flag("-k", "--k", help="The length of each sum.")] = None
    batch: Annotated[int | None, _flag(help="The number of products.")] = None
    groups: Annotated[int | None, _flag(help="Makes it a grouped product, with this many matrices in b.")] = None
    dtype: Annotated[str | None, _flag(help="The dtype of both operands.")] = None
    a_dtype: Annotated[str | None, _flag(help="The dtype of a.")] = None
    b_dtype: Annotated[str | None, _flag(help="The dtype of b.")] = None
    out_dtype: Annotated[str | None, _flag(help="The dtype of the result.")] = None
    a_strides: Annotated[str | None, _flag(help="In elements, as row,col or batch,row,col.")] = None
    b_strides: Annotated[str | None, _flag(help="The same for b, by default column-major.")] = None
    out_strides: Annotated[str | None, _flag(help="The same for the result.")] = None
    a_block: Annotated[str | None, _flag(help="What one scale of a covers, as rows,cols; -1 is a whole axis.")] = None
    b_block: Annotated[str | None, _flag(help="The same for b: 128,1 is groups of 128.")] = None
    alpha: Annotated[float | None, _flag(help="Scales the product.")] = None
    beta: Annotated[float | None, _flag(help="Adds this times a random c.")] = None
    bias: Annotated[bool, _flag("--bias", help="Add a random bias.")] = False
    activation: Annotated[str | None, _flag(help="relu, silu or gelu_tanh.")] = None
    precision: Annotated[str | None, _flag(help="full (the default), normwise or fast.")] = None
    spec: Annotated[str | None, _flag(help="A whole spec, in its one-line or JSON form, in place of these.")] = None

    @property
    def given(self) -> list[str]:
        """The names of the flags that were set."""
        return [field.name for field in dataclasses.fields(self) if getattr(self, field.name) is not field.default]

    def block(self, role: str) -> Block | None:
        """The block of `a` or `b`."""
        text = getattr(self, f"{role}_block")
        try:
            rows, cols = (0, 0) if text is None else map(int, text.split(","))
        except ValueError:
            raise InvalidProblem(f"--{role}-block is {text!r}; write it as rows,cols, such as 128,1") from None
        return None if text is None else (rows, cols)

    def to_spec(self) -> GemmSpec:
        """The spec that the flags describe."""
        if self.spec is not None:
            if others := [name for name in self.given if name != "spec"]:
                raise InvalidProblem(f"--spec is given with {flag_names(others)}; put them in the spec")
            return GemmSpec.parse(self.spec)
        a, b = self.a_dtype or self.dtype, self.b_dtype or self.dtype
        entries: dict[str, Any] = DEFAULT_SIZES | (DEFAULT_TYPES if a is b is None else {})
        if a or b:
            entries |= {"a": a or (DEFAULT_TYPES["a"] if b in FOUR_BIT else b), "b": b or a}
        direct = ("m", "n", "k", "batch", "groups", "out_dtype", "alpha", "activation", "precision")
        entries |= {name: getattr(self, name) for name in direct if name in self.given}
        entries |= {f"{role}_block": self.block(role) for role in "ab"}
        added = {"c": bool(self.beta), "bias": self.bias}
        result = GemmSpec(**entries, bias="float32" if self.bias else None).d.dtype
        entries |= {role: "bfloat16" if result in FP8 else result for role, wanted in added.items() if wanted}
        entries |= {"out_dtype": result, "beta": self.beta}
        for name, strides in (("a", self.a_strides), ("b", self.b_strides), ("out_dtype", self.out_strides)):
            entries[name] += f":{strides.replace(' ', '')}" if strides else ""
        return GemmSpec(**entries)


def flag_names(names: list[str]) -> str:
    """Fields of ProblemFlags as they are typed."""
    return ", ".join("--" + name.replace("_", "-") for name in names)


def with_problem_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command whose first parameter is a ProblemFlags one option for each of its fields."""
    shared = inspect.signature(ProblemFlags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(ProblemFlags(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*shared.values(), *own]
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))
