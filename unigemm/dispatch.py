"""Chooses a kernel for a problem, and checks it before it is trusted."""

import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from unigemm.errors import BackendError, InvalidProblem, OutOfMemory, UnigemmError, Unsupported, VerificationError, warn
from unigemm.execution import Runner, run_step
from unigemm.groups import group_rows
from unigemm.guards import poison_ends
from unigemm.hookspec import Refusal, Step
from unigemm.host_memory import fetcher
from unigemm.layout import ArraySpec, OperandSpec, verbatim
from unigemm.lowering.search import Search, search, step_kinds
from unigemm.pins import algo_name
from unigemm.plugins import registry, transforms_for
from unigemm.problem import GemmProblem
from unigemm.random_problems import random_problem
from unigemm.spec import OFFSETS, C, D
from unigemm.trust import Record, record_for
from unigemm.tuning.lookup import tuned_route
from unigemm.validation import Form
from unigemm.verification.check import check
from unigemm.verification.report import Verification
from unigemm.verification.tolerances import Allowance, allowance

_MOST_PROBE_GAP_BYTES = 1 << 26  # a probe has the problem's strides, and so takes memory for its gaps too
_RETRY_SECONDS = 1.0, 60.0  # the least and the most between tries of a kernel that keeps lacking memory


class Choice(NamedTuple):
    """A kernel with its rewrites, ready to launch."""

    backend: str
    kernel: str
    steps: tuple[str, ...]
    scratch_bytes: int
    runner: Runner
    tuned: bool = False

    @property
    def identity(self) -> tuple[str, str, Hashable]:
        """What a verification vouches for."""
        return self.backend, self.kernel, step_kinds(self.steps)


class Dispatcher:
    """Serves the problems of one form under one set of options."""

    def __init__(self, form: Form, backend: str | None, algo: Any, verify: object, tolerances: Any) -> None:
        if not (verify is True or verify is False or (isinstance(verify, str) and verify == "first")):
            raise InvalidProblem(f'verify is {verify!r}; use "first", True or False')
        registry().check_backend(backend)
        algo = None if algo is None else algo_name(algo)
        self.form, self.backend, self.algo, self.verify = form, backend, algo, verify
        self.pinned = backend is not None or algo is not None
        self._most_scratch = math.inf
        self._starved: set[tuple[str, str]] = set()  # kernels that lacked memory in this call, with no scratch to cut
        self._shortage: OutOfMemory | None = None  # the first in this call
        self._notices: list[str] = []
        self.allowed: Allowance = allowance(tolerances, form.spec.d.dtype)
        self._key = backend, algo, self.allowed
        self.record: Record = record_for(form.spec, form.device, self.allowed)
        self.record.forms.add(form)
        # Where `run` looks for a kernel that it may launch without more ado.
        self.shortcut = (backend, algo, verify) if tolerances is None and verify is not True else None

    def choose(self) -> Choice:
        """The best kernel that has not been set aside. It writes to no array."""
        try:
            return self._choose()
        finally:
            self._warn()

    def _warn(self) -> None:
        """One warning for all that a call has passed over."""
        notices, self._notices = self._notices, []
        if notices:
            warn("\n".join(notices))

    def _choose(self) -> Choice:
        choice = self.form.choices.get(self._key)
        while choice is None or not self._may_use(choice.backend, choice.kernel):
            choice = self._build()
        self.form.choices[self._key] = choice
        return choice

    def _may_use(self, backend: str, kernel: str) -> bool:
        usable = self.pinned or self.record.usable(backend, kernel)
        return usable and self.backend in (None, backend) and (backend, kernel) not in self._starved

    def _build(self) -> Choice | None:
        form = self.form
        if not form.spec.d.size:
            nothing = Runner("an empty product", Step(lambda pointers, stream: None), form.library, form.device)
            return Choice(self.backend or "none", self.algo or "empty result", (), 0, nothing)
        free_choice = self.algo is None and self._most_scratch == math.inf
        route = tuned = tuned_route(form.spec, form.device, self.backend, self._may_use) if free_choice else None
        if route is None:
            limits: dict[str, Any] = {"algo": self.algo, "most_scratch": self._most_scratch}
            found = search(form.spec, form.device, self.backend, self._may_use, **limits)
            if (route := found.best) is None:
                raise self._nothing_left(found)
        backend, kernel = route.backend, route.offer.kernel
        try:
            step = route.build(form.device)
        except OutOfMemory:
            raise
        except Exception as error:
            self._set_aside(backend, kernel, BackendError(f"it cannot be built: {error}"), error)
            return None
        runner = Runner(f"{backend}'s {kernel}", step, form.library, form.device)
        return Choice(backend, kernel, route.steps, step.workspace_bytes, runner, tuned is not None)

    def _nothing_left(self, found: Search) -> Exception:
        place = f"{self.form.spec} on {self.form.device}"
        if self._shortage:
            return self._shortage
        if self.record.set_aside and not self.pinned:
            faults = "; ".join(f"{name}'s {kernel}: {why}" for (name, kernel), why in self.record.set_aside.items())
            self.record.set_aside.clear()  # the data may be at fault, so later problems get their own chance
            return VerificationError(f"no kernel is left for {place}; {faults}")
        answers = found.refusals
        if self.algo is not None:
            reasons = "; ".join(["unigemm.explain lists those that are", *answers])
            return Unsupported(f"algo {self.algo!r} is not offered for {place}; {reasons}")
        transforms = registry().transforms(self.form.device)
        answers += [str(transforms)] if isinstance(transforms, Refusal) else []
        if found.lacked_memory:
            return OutOfMemory(f"every kernel for {place} needs more scratch memory than is free; split the problem")
        return Unsupported(f"no kernel takes {place}; {'; '.join(answers)}", reason="; ".join(answers))

    def _set_aside(self, backend: str, kernel: str, fault: Exception, cause: Exception | None = None) -> None:
        """Warns that the next kernel will serve, or raises if the caller chose this one."""
        message = f"{backend}'s kernel {kernel} failed on {self.form.spec}: {fault}"
        self.record.distrust(backend, kernel, str(fault))
        if self.pinned:
            raise type(fault)(f"{message}; leave out backend= and algo= to let another kernel run") from cause
        self._notices.append(f"{message}; it is set aside for such problems")

    def run(self, problem: GemmProblem) -> Any:
        """Launches the problem, with whatever check is due."""
        try:
            return self._run(problem)
        finally:
            self._warn()

    def _run(self, problem: GemmProblem) -> Any:
        form = self.form
        stream = form.stream()
        with form.device.current():
            capturing = form.device.capturing(stream)
        # Only a checked call can fall back, so only such a call tries a kernel again that has lacked memory.
        retry = form.retries.get(self._key) if self.verify is not False else None
        retrying = retry is not None and not capturing and time.monotonic() >= retry[0]
        if retrying:
            form.choices.pop(self._key, None)
        choice = self._choose()
        trusted = self.verify is False or not form.spec.d.size
        trusted |= self.verify == "first" and choice.identity in self.record.verified and not retrying
        if trusted and self.shortcut and not retry:
            form.trusted[self.shortcut] = choice
        if trusted or capturing:
            return problem._launch(choice.runner)

        if form.spec.offsets:  # no kernel is to blame for bad ones, and out must not be touched
            with form.device.current():
                group_rows(form.spec, problem._pointers[OFFSETS], fetcher(form.device, stream))
        result, pointers = problem._result()
        saved = SavedC(form, pointers)
        while True:
            try:
                self._submit_poisoned(choice, pointers, stream)
                fault: BaseException | None = self._fault(choice, saved, stream)
            except BaseException as error:  # even an interrupt must leave c as it was
                fault = error
            if fault is None:
                self._plan_retry(retrying)
                return problem._finish(result)
            saved.restore()
            if isinstance(fault, OutOfMemory):
                self._need_less(choice, fault)
            elif isinstance(fault, UnigemmError):
                self._set_aside(choice.backend, choice.kernel, fault)
            else:
                raise fault
            choice = self._choose()

    def _plan_retry(self, retried: bool) -> None:
        """After a first shortage the next call tries the best kernel again, and after more of them, ever later ones."""
        form, (least, most) = self.form, _RETRY_SECONDS
        if self._shortage:
            if self._key not in form.retries:
                self._notices.append(f"{self._shortage}; another kernel serves {form.spec} until there is room")
            _, wait = form.retries.get(self._key, (0, 0))
            form.retries[self._key] = time.monotonic() + wait, min(max(least, 2 * wait), most)
        elif retried:
            form.retries.pop(self._key, None)
            form.trusted.clear()

    def _submit_poisoned(self, choice: Choice, pointers: Sequence[int], stream: int) -> None:
        if pointers[C] != pointers[D]:
            poison_ends(self.form.spec.d, pointers[D], self.form.device, stream)
        choice.runner.submit(pointers, stream)

    def _need_less(self, choice: Choice, error: OutOfMemory) -> None:
        """Has the next choice be one that may fit. A full memory passes, so no kernel is set aside for it."""
        self.form.choices.pop(self._key, None)
        if choice.scratch_bytes:
            self._most_scratch = choice.scratch_bytes // 2
        else:
            self._starved.add((choice.backend, choice.kernel))
        self._shortage = self._shortage or error

    def _fault(self, choice: Choice, saved: "SavedC", stream: int) -> Exception | None:
        """Checks what a kernel has written, and returns its fault if it has one."""
        form = self.form
        found = check(form, saved.spec, saved.pointers, self.allowed, sampled=self.verify is not True, explain=False)
        if found.verdict == "failed":
            return VerificationError(str(found))
        if not (found.ok and (found.informative or choice.identity in self.record.verified)):
            settled = self._probe(choice, stream)
            if settled is None:
                return None  # the result may be right, and the kernel's check is left for data that can tell
            if not settled.ok:
                return VerificationError(f"a probe with exact sums gives {settled}")
        self.record.verified.add(choice.identity)
        return None

    def _probe(self, choice: Choice, stream: int) -> Verification | None:
        """The verdict on the same kernel for operands whose sums are exact, unless they would take too much memory."""
        form, arrays = self.form, self.form.spec.arrays.values()
        if sum(array.span[1] - array.span[0] - 2 * array.nbytes for array in arrays) > _MOST_PROBE_GAP_BYTES:
            return None
        library = None if form.spec.has_reversed_axes else form.library
        try:
            probe = random_problem(form.spec, form.device, 0, "exact", library)
            _result, pointers = probe._result()
            self._submit_poisoned(choice, pointers, stream)
        except OutOfMemory:
            return None
        return check(form, form.spec, pointers, self.allowed, sampled=True)


class SavedC:
    """A copy of `c`, if the product is about to overwrite it. `spec` and `pointers` lead to the inputs as they were."""

    def __init__(self, form: Form, pointers: Sequence[int]) -> None:
        self.spec, self.pointers = form.spec, list(pointers)
        self._form, self._original = form, form.spec.c if pointers[C] == pointers[D] else None
        if original := self._original:
            low, high = original.span
            self._layout = (
                original if high - low == original.nbytes else ArraySpec.dense(original.dtype, original.shape)
            )
            library = form.library.owner(form.device)
            self._memory, self.pointers[C] = library.empty(self._layout, form.device, "a copy of c for the check")
            self.spec = form.spec.replace(c=self._layout)
            self._copy(original, pointers[C], self._layout, self.pointers[C])

    def restore(self) -> None:
        if self._original:
            self._copy(self._layout, self.pointers[C], self._original, self.pointers[D])

    def _copy(self, source: ArraySpec, origin: int, target: ArraySpec, destination: int) -> None:
        """Copies only the elements, since the gaps between them may be large, and are someone else's."""
        form, (low, high) = self._form, source.span
        if source == target:
            with form.device.current():
                form.device.copy(destination + low, origin + low, high - low, form.stream())
        else:
            step = transforms_for(form.device).convert(*verbatim(OperandSpec(source), target))
            run_step("copying c", step, [origin, 0, 0, destination], form.library, form.device)
