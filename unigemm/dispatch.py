"""Chooses a kernel for a problem, and checks it before it is trusted."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from unigemm.arrays.library import Library
from unigemm.errors import BackendError, InvalidProblem, OutOfMemory, Unsupported, VerificationError, warn
from unigemm.execution import Runner
from unigemm.hookspec import Refusal, Step
from unigemm.lowering.search import Search, search
from unigemm.plugins import registry
from unigemm.problem import GemmProblem
from unigemm.random_problems import random_problem
from unigemm.spec import C, D
from unigemm.trust import Record, record_for
from unigemm.validation import Form
from unigemm.verification.check import check
from unigemm.verification.tolerances import Allowance, allowance


class Choice(NamedTuple):
    """A kernel with its rewrites, ready to launch."""

    backend: str
    kernel: str
    steps: tuple[str, ...]
    scratch_bytes: int
    runner: Runner

    @property
    def identity(self) -> tuple[str, str, Hashable]:
        """What a verification vouches for. A step's sizes may change within a class."""
        return self.backend, self.kernel, tuple("".join(filter(str.isalpha, step)) for step in self.steps)


class Dispatcher:
    """Serves the problems of one form under one set of options."""

    def __init__(self, form: Form, backend: str | None, algo: str | None, verify: object, tolerances: Any) -> None:
        if not (verify is True or verify is False or (isinstance(verify, str) and verify == "first")):
            raise InvalidProblem(f'verify is {verify!r}; use "first", True or False')
        if backend is not None and backend not in registry().backends:
            broken = "".join(f"; {name}: {why}" for name, why in registry().broken.items())
            raise InvalidProblem(f"backend is {backend!r}; use one of {', '.join(registry().backends)}{broken}")
        if not (algo is None or isinstance(algo, str)):
            raise InvalidProblem(f"algo is {algo!r}; give the name of a kernel that unigemm.explain lists")
        self.form, self.backend, self.algo, self.verify = form, backend, algo, verify
        self.pinned = backend is not None or algo is not None
        self.allowed: Allowance = allowance(tolerances, form.spec.d.dtype)
        self.record: Record = record_for(form.spec, form.device, self.allowed)
        # Where `run` looks for a kernel that it may launch without more ado.
        self.shortcut = (backend, algo, verify) if tolerances is None and verify is not True else None

    def choose(self) -> Choice:
        """The best kernel that has not been set aside. It writes to no array."""
        key = self.backend, self.algo, self.allowed
        choice = self.form.choices.get(key)
        while choice is None or not self._may_use(choice.backend, choice.kernel):
            choice = self._build()
        self.form.choices[key] = choice
        return choice

    def _may_use(self, backend: str, kernel: str) -> bool:
        return self.algo in (None, kernel) and (self.pinned or self.record.usable(backend, kernel))

    def _build(self) -> Choice | None:
        form = self.form
        if not form.spec.d.size:
            nothing = Runner("an empty product", Step(lambda pointers, stream: None), form.library, form.device)
            return Choice(self.backend or "none", self.algo or "empty result", (), 0, nothing)
        found = search(form.spec, form.device, self.backend, self._may_use)
        if found.best is None:
            raise self._nothing_left(found)
        backend, kernel = found.best.backend, found.best.offer.kernel
        try:
            step = found.best.build(form.device)
        except Exception as error:
            self._set_aside(backend, kernel, BackendError(f"it cannot be built: {error}"), error)
            return None
        runner = Runner(f"{backend}'s {kernel}", step, form.library, form.device)
        return Choice(backend, kernel, found.best.steps, step.workspace_bytes, runner)

    def _nothing_left(self, found: Search) -> Exception:
        place = f"{self.form.spec} on {self.form.device}"
        if self.record.set_aside and not self.pinned:
            faults = "; ".join(f"{name}'s {kernel}: {why}" for (name, kernel), why in self.record.set_aside.items())
            return VerificationError(f"no kernel is left for {place}; {faults}")
        if self.algo is not None:
            return Unsupported(f"algo {self.algo!r} is not offered for {place}; unigemm.explain lists those that are")
        answers = [f"{name}: {answer}" for name, answer in found.answers.items() if isinstance(answer, Refusal)]
        transforms = registry().transforms(self.form.device)
        answers += [str(transforms)] if isinstance(transforms, Refusal) else []
        return Unsupported(f"no kernel takes {place}; {'; '.join(answers)}")

    def _set_aside(self, backend: str, kernel: str, fault: Exception, cause: Exception | None = None) -> None:
        """Warns that the next kernel will serve, or raises if the caller chose this one."""
        message = f"{backend}'s kernel {kernel} failed on {self.form.spec}: {fault}"
        self.record.distrust(backend, kernel, str(fault))
        if self.pinned:
            raise type(fault)(f"{message}; leave out backend= and algo= to let another kernel run") from cause
        warn(f"{message}; it is set aside for such problems")

    def run(self, problem: GemmProblem) -> Any:
        """Launches the problem, with whatever check is due."""
        form = self.form
        choice = self.choose()
        trusted = self.verify is False or not form.spec.d.size
        trusted |= self.verify == "first" and choice.identity in self.record.verified
        if trusted and self.shortcut:
            self.record.forms.add(form)
            form.trusted[self.shortcut] = choice
        stream = form.stream()
        with form.device.current():
            capturing = form.device.capturing(stream)
        if trusted or capturing:
            return problem._launch(choice.runner)

        result, pointers = problem._result()
        saved = _SavedC(form, pointers, stream)
        while (fault := self._attempt(choice, pointers, saved.pointers, stream)) is not None:
            saved.restore()
            self._set_aside(choice.backend, choice.kernel, fault)
            choice = self.choose()
        return problem._finish(result)

    def _attempt(self, choice: Choice, pointers: Sequence[int], inputs: Sequence[int], stream: int) -> Exception | None:
        """Launches and checks a kernel, and returns its fault if it has one."""
        form = self.form
        try:
            choice.runner.submit(pointers, stream)
        except OutOfMemory:
            raise
        except BackendError as error:
            return error
        found = check(form, form.spec, inputs, self.allowed, sampled=self.verify is not True, explain=False)
        if found.verdict == "failed":
            return VerificationError(str(found))
        if found.ok and (found.informative or choice.identity in self.record.verified):
            self.record.verified.add(choice.identity)
            return None
        try:
            probe = random_problem(form.spec, form.device, 0, "exact", form.library)
            _result, probed = probe._result()
            choice.runner.submit(probed, stream)
        except OutOfMemory:
            if found.ok:
                return None  # the result is right, and the kernel's check is left for data that can show a fault
            raise
        settled = check(form, form.spec, probed, self.allowed, sampled=True)
        if not settled.ok:
            return VerificationError(f"on a probe with exact sums it {str(settled).replace('suspect', 'is suspect')}")
        self.record.verified.add(choice.identity)
        return None


class _SavedC:
    """A copy of `c`, if the product is about to overwrite it."""

    def __init__(self, form: Form, pointers: Sequence[int], stream: int) -> None:
        self.pointers = list(pointers)  # from which the inputs can be read afterwards
        self._device, self._stream, self._copy = form.device, stream, None
        if form.spec.c and pointers[C] == pointers[D]:
            library: Library = form.library.owner(form.device)
            self._memory, self.pointers[C] = library.empty(form.spec.c, form.device, "a copy of c for the first check")
            low, high = form.spec.c.span
            self._copy = pointers[C] + low, self.pointers[C] + low, high - low
            with form.device.current():
                form.device.copy(self._copy[1], self._copy[0], high - low, stream)

    def restore(self) -> None:
        if self._copy:
            with self._device.current():
                self._device.copy(*self._copy, self._stream)
