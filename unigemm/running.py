"""run, matmul and plan."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from unigemm.cache import BoundedCache
from unigemm.dispatch import Choice, Dispatcher
from unigemm.errors import InvalidProblem
from unigemm.pins import algo_name, route_name
from unigemm.problem import GemmProblem
from unigemm.recording import RECORDINGS, note_call
from unigemm.spec import GemmSpec
from unigemm.validation import Form
from unigemm.verification.check import as_problem

_MOST_FIXED_LAUNCHES = 64  # of one plan, which has one for each stream


def run(
    problem: GemmProblem,
    *,
    backend: str | None = None,
    algo: str | Mapping[str, Any] | None = None,
    verify: bool | str = "first",
    tolerances: Any = None,
    stream: Any = None,
) -> Any:
    """Computes the product on the device that holds its arrays, and returns `out` or a new array of `a`'s kind.

    `backend` and `algo` pin a backend and a kernel. `verify="first"` checks a sample the first time that a kernel
    serves a class of problem, True checks every element at every call, and False never checks.
    """
    if RECORDINGS:
        note_call(as_problem(problem)._current().spec)
    try:
        problem = problem._current()
        choice = problem._form.trusted.get((backend, algo, verify))
    except (AttributeError, TypeError):  # not a problem, or an option that cannot be hashed; both are named below
        choice = None
    if choice and stream is None and tolerances is None:
        return problem._launch(choice.runner)
    form = as_problem(problem)._form
    with _on_stream(form, stream):
        if choice and tolerances is None:
            return problem._launch(choice.runner)
        return Dispatcher(form, backend, algo, verify, tolerances).run(problem)


def matmul(
    a: Any,
    b: Any,
    *,
    backend: str | None = None,
    algo: str | Mapping[str, Any] | None = None,
    verify: bool | str = "first",
    tolerances: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """`run(GemmProblem(a, b, ...), ...)`, with the options of both."""
    problem = GemmProblem(a, b, **options)
    return run(problem, backend=backend, algo=algo, verify=verify, tolerances=tolerances, stream=stream)


def _on_stream(form: Form, stream: Any) -> AbstractContextManager[object]:
    if stream is None:
        return nullcontext()
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise InvalidProblem(f"stream is {stream!r}; pass a torch or CuPy stream, or a stream's integer handle")
    return form.library.using(handle, form.device)


class Plan:
    """A problem with its kernel chosen and compiled. Calling it launches the product."""

    __slots__ = ("_direct", "_fixed", "_options", "_out", "_problem")

    def __init__(self, problem: GemmProblem, **options: Any) -> None:
        self._problem, self._options = as_problem(problem), options
        plain = options["tolerances"] is None and options["stream"] is None
        self._direct = (options["backend"], options["algo"], options["verify"]) if plain else None
        self._out = None if problem._form.library.foreign else problem.out
        self._fixed: BoundedCache[Callable[[], int]] = BoundedCache(_MOST_FIXED_LAUNCHES)
        with _on_stream(problem._form, options["stream"]):
            self._choice()

    def __call__(
        self,
        *,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        bias: Any = None,
        out_scale: Any = None,
        out: Any = None,
        offsets: Any = None,
        stream: Any = None,
    ) -> Any:
        """Launches with any operands replaced for this call. Arrays of another layout are planned for in turn."""
        problem = self._problem
        if not (a is b is c is bias is out_scale is out is offsets is None):
            problem = problem._with((a, b, c, bias, out_scale, out, offsets))
        form = problem._form
        if form.changed(problem._held, problem._pointers):
            problem = problem._current()
            form = problem._form
        choice = form.trusted.get(self._direct)
        if choice is None or stream is not None or RECORDINGS:
            return run(problem, **(self._options if stream is None else self._options | {"stream": stream}))
        runner, result = choice.runner, self._out
        if runner.fix and result is not None and problem is self._problem:
            key = runner, form.stream()
            launch = self._fixed.get(key) or self._fixed.add(key, runner.fix(problem._pointers, key[1]))
            if not launch():
                if form.write_notice:
                    form.write_notice(result)
                return result
        return problem._launch(runner)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Plan, **self._options), (self._problem,)

    def _choice(self) -> Choice:
        options = self._options
        form = self._problem._form
        return Dispatcher(form, options["backend"], options["algo"], options["verify"], options["tolerances"]).choose()

    @property
    def spec(self) -> GemmSpec:
        return self._problem.spec

    @property
    def backend(self) -> str:
        """The backend whose kernel computes the product."""
        return self._choice().backend

    @property
    def kernel(self) -> str:
        """The kernel's name, which `algo=` pins."""
        return self._choice().kernel

    @property
    def steps(self) -> tuple[str, ...]:
        """The rewrites around the kernel; none if it takes the arrays as they are."""
        return self._choice().steps

    @property
    def tuned(self) -> bool:
        """Whether the kernel comes from the tuning cache."""
        return self._choice().tuned

    @property
    def scratch_bytes(self) -> int:
        """The device memory that each launch borrows."""
        return self._choice().scratch_bytes

    def __repr__(self) -> str:
        choice = self._choice()
        return f"Plan({route_name(choice.backend, choice.kernel, choice.steps)})"


def plan(
    problem: GemmProblem,
    *,
    backend: str | None = None,
    algo: str | Mapping[str, Any] | None = None,
    verify: bool | str = "first",
    tolerances: Any = None,
    stream: Any = None,
) -> Plan:
    """Chooses and compiles a kernel, with the options of `run`. It writes to no array."""
    name = None if algo is None else algo_name(algo)
    return Plan(problem, backend=backend, algo=name, verify=verify, tolerances=tolerances, stream=stream)
