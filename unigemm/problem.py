"""GemmProblem: one matrix product, with its data."""

from collections.abc import Hashable
from typing import Any

from unigemm.arrays import READERS
from unigemm.arrays.library import allocation_error
from unigemm.cache import BoundedCache
from unigemm.errors import InvalidProblem
from unigemm.execution import Runner
from unigemm.overlap import share_memory
from unigemm.quantized import Quantized
from unigemm.spec import BIAS, OFFSETS, OUT_SCALE, A, B, C, D, GemmSpec
from unigemm.transfer import move
from unigemm.validation import Form, Operands, Options, make_form

FORMS: BoundedCache[Form] = BoundedCache(4096)

_SLOTS = (A, B, C, BIAS, OUT_SCALE, D, OFFSETS)  # of each of the Operands


def _argument(name: str) -> Any:
    group, fields = ("_operands", Operands._fields) if name in Operands._fields else ("_options", Options._fields)
    return property(lambda problem: getattr(problem, group)[fields.index(name)], doc=f"`{name}`, as it was given.")


class GemmProblem:
    """`d = out_scale * activation(alpha * a @ b + beta * c + bias)`, with shapes as in `numpy.matmul`.

    It is validated here and is immutable, but holds the caller's arrays: each launch reads what is in them then.
    docs/api.md describes the arguments.
    """

    __slots__ = ("_form", "_held", "_key", "_operands", "_options", "_pointers")

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        c: Any = None,
        alpha: float = 1,
        beta: float | None = None,
        bias: Any = None,
        activation: str | None = None,
        out_scale: Any = None,
        out_dtype: Any = None,
        out: Any = None,
        offsets: Any = None,
        precision: str = "full",
    ) -> None:
        # This runs for every product, so it builds plain tuples and leaves the rest to the first of each layout.
        held: list[Any] = [a, None, None, b, None, None, c, bias, out_scale, out]
        pointers = [0] * 11
        if offsets is not None:
            held.append(offsets)
            pointers.append(0)
        self._held, self._pointers = held, pointers
        self._operands: tuple[Any, ...] = a, b, c, bias, out_scale, out, offsets
        self._options = options = alpha, beta, activation, out_dtype, precision
        self._key: tuple[Hashable, ...] = (
            READERS[type(a)](a, held, pointers, A),
            READERS[type(b)](b, held, pointers, B),
            None if c is None else READERS[type(c)](c, held, pointers, C),
            None if bias is None else READERS[type(bias)](bias, held, pointers, BIAS),
            None if out_scale is None else READERS[type(out_scale)](out_scale, held, pointers, OUT_SCALE),
            None if out is None else READERS[type(out)](out, held, pointers, D),
            None if offsets is None else READERS[type(offsets)](offsets, held, pointers, OFFSETS),
            options,
        )
        self._find_form()

    def _find_form(self) -> None:
        try:
            form = FORMS.get(self._key)
        except TypeError:  # an option that cannot be hashed is a wrong one, which validation names
            form = None
        if form is None:
            form = make_form(Operands(*self._operands), Options(*self._options), self._held)
            form = FORMS.add(self._key, form)
        self._form = form
        if self._held[D] is not None:
            self._refuse_overlap()

    def _refuse_overlap(self) -> None:
        pointers, spec = self._pointers, self._form.spec
        out = pointers[D]
        for slot, nearest, farthest in self._form.nearby:
            if nearest < pointers[slot] - out < farthest:
                role = spec.roles[slot]
                other = getattr(spec, role)
                same = slot == C and pointers[C] == out and other == spec.d
                if not same and share_memory(out, spec.d, pointers[slot], other):
                    allowed = "out may be c itself, but no other view of it" if slot == C else "pass a separate array"
                    raise InvalidProblem(f"out overlaps {role}, which it would overwrite while it is read; {allowed}")

    def _with(self, replacements: tuple[Any, ...]) -> "GemmProblem":
        """The problem with the operands replaced for which `replacements` does not have None."""
        made = object.__new__(GemmProblem)
        made._held, made._pointers = held, pointers = self._held.copy(), self._pointers.copy()
        operands, key = list(self._operands), list(self._key)
        for position, operand in enumerate(replacements):
            if operand is not None:
                slot = _SLOTS[position]
                if slot < C:
                    held[slot + 1] = held[slot + 2] = None
                elif slot == len(held):  # a plain product becomes a grouped one
                    held.append(None)
                    pointers.append(0)
                operands[position] = held[slot] = operand
                key[position] = READERS[type(operand)](operand, held, pointers, slot)
        made._operands, made._options, made._key = tuple(operands), self._options, tuple(key)
        if made._key == self._key:
            made._form = self._form
            if held[D] is not None:
                made._refuse_overlap()
        else:
            made._find_form()
        return made

    def _current(self) -> "GemmProblem":
        """Itself, or a new problem if one of its arrays is no longer as it was read."""
        return self._with(self._operands) if self._form.changed(self._held, self._pointers) else self

    def _result(self) -> tuple[Any, list[int]]:
        """`out` or a new array, and the pointers for a launch that writes to it."""
        form, out = self._form, self._held[D]
        if out is not None:
            if form.write_notice:
                form.write_notice(out)
            return out, self._pointers
        pointers = self._pointers.copy()
        try:
            result, pointers[D] = form.allocate()
        except Exception as error:
            raise allocation_error(error, form.spec.d.nbytes, form.device, f"the result {form.shape}") from error
        return result, pointers

    def _pointers_to(self, result: int) -> list[int]:
        """The pointers for a launch that writes to `result`."""
        return [*self._pointers[:D], result, *self._pointers[D + 1 :]]

    def _launch(self, runner: Runner) -> Any:
        result, pointers = self._result()
        form = self._form
        runner.submit(pointers, form.stream())
        return self._finish(result) if form.library.foreign else result

    def _finish(self, result: Any) -> Any:
        finished = self._form.library.finish(result, self._held[A])
        return finished if self._held[D] is None else result

    a, b, c, bias, out_scale, out, offsets = map(_argument, Operands._fields)
    alpha, beta, activation, out_dtype, precision = map(_argument, Options._fields)

    @property
    def spec(self) -> GemmSpec:
        """The problem without its data."""
        return self._form.spec

    @property
    def device(self) -> str:
        """The name of the device that holds its arrays."""
        return self._form.device.name

    def replace(self, **changes: Any) -> "GemmProblem":
        """A new problem, with some of the arguments changed."""
        return GemmProblem(**Operands(*self._operands)._asdict() | Options(*self._options)._asdict() | changes)

    def to(self, device: object) -> "GemmProblem":
        """The problem on `device`. torch tensors stay torch; other arrays become the device's own kind."""
        moved: dict[int, Any] = {}  # so that `out` stays `c` if it was
        for operand in self._operands:
            if id(operand) not in moved:
                array = hasattr(operand, "__dlpack__")
                moved[id(operand)] = (
                    operand.to(device)
                    if isinstance(operand, Quantized)
                    else move(operand, device)
                    if array
                    else operand
                )
        return _rebuild(tuple(moved[id(operand)] for operand in self._operands), self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._operands, self._options)

    def __repr__(self) -> str:
        return f"GemmProblem({self.spec} on {self.device})"


def _rebuild(operands: tuple[Any, ...], options: tuple[Any, ...]) -> GemmProblem:
    return GemmProblem(**Operands(*operands)._asdict(), **Options(*options)._asdict())
