"""explain: what each backend would do with a problem."""

import dataclasses
from typing import Any

from unigemm.absent import AbsentDevice
from unigemm.device import Device
from unigemm.dtypes import FOUR_BIT
from unigemm.errors import InvalidProblem
from unigemm.hookspec import Refusal
from unigemm.layout import PORTABLE
from unigemm.lowering.search import search
from unigemm.plugins import find_architecture, find_device, registry
from unigemm.problem import GemmProblem
from unigemm.spec import GemmSpec
from unigemm.trust import record_for
from unigemm.tuning.lookup import tuned_route
from unigemm.verification.tolerances import allowance


@dataclasses.dataclass(frozen=True)
class Answer:
    """One backend's best way to run a spec."""

    backend: str
    kernel: str | None  # None if no rewrite helps
    steps: tuple[str, ...]  # the rewrites that the kernel needs
    estimate_us: float | None  # rewrites included; None for a card that is absent or simulated
    refusal: str | None  # why it does not take the spec as it is
    offered: tuple[str, ...]  # all its kernels that do
    tuned: bool = False  # whether `tune` found it to be the quickest
    tuned_if_pinned: str | None = None  # the kernel that `tune` found for `backend=` alone

    def __str__(self) -> str:
        if self.kernel is None:
            return f"{self.backend}: refuses: {self.refusal}"
        way = "with rewrites" if self.steps else "natively"
        outlook = way if self.estimate_us is None else f"estimated at {self.estimate_us:,.1f} us"
        lines = [f"{self.backend}: {self.kernel}, {'as tuned' if self.tuned else outlook}"]
        lines += [f"    as given: {self.refusal}"] if self.refusal else []
        lines += [f"    rewrite: {step}" for step in self.steps]
        lines += [f"    with backend={self.backend}, as tuned: {self.tuned_if_pinned}"] * bool(self.tuned_if_pinned)
        lines += [f"    also offers: {kernel}" for kernel in self.offered if kernel != self.kernel]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Each backend's answer, the best first."""

    spec: GemmSpec
    device: str
    answers: tuple[Answer, ...]
    expected: bool = False  # whether they are expectations for an architecture, with no card to ask

    @property
    def chosen(self) -> Answer | None:
        """The answer that is tuned or has the lowest estimate, if any backend can run the spec."""
        return next((answer for answer in self.answers if answer.kernel), None)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as JSON values."""
        answers = [dataclasses.asdict(answer) for answer in self.answers]
        chosen = self.chosen and self.chosen.backend
        place = {"device": self.device, "expected": self.expected}
        return {"spec": self.spec.to_dict(), **place, "chosen": chosen, "backends": answers}

    def __str__(self) -> str:
        lines = (("* " if answer is self.chosen else "  ") + str(answer) for answer in self.answers)
        caveat = ["This is an expectation: no card and no vendor library was asked."] * self.expected
        return "\n".join([f"{self.spec} on {self.device}", *caveat, *lines])


def explain(problem: GemmProblem | GemmSpec, *, device: str | None = None, arch: str | None = None) -> Explanation:
    """Each backend's offer or its reason for refusing, and the rewrites needed. It compiles and launches nothing.

    `device` defaults to the problem's own, or for a spec to the best one present. With `arch` in its place, such as
    "gfx942" or "sm_90", no card is needed, and the answers are what is expected of one.
    """
    if not isinstance(problem, GemmProblem | GemmSpec):
        raise InvalidProblem(f"problem is a {type(problem).__name__}; pass a GemmProblem or a GemmSpec")
    if arch is not None and device is not None:
        raise InvalidProblem(f"arch is {arch!r} and device is {device!r}; give only one of them")
    spec, home = (problem.spec, problem._form.device) if isinstance(problem, GemmProblem) else (problem, None)
    place = find_device(device or home or registry().devices()[0]) if arch is None else find_architecture(arch)
    spec = _as_stored_on(spec, place)
    answers = [_answer(spec, place, backend) for backend in registry().backends]
    answers += [Answer(name, None, (), None, str(why), ()) for name, why in registry().broken.items()]
    answers.sort(key=lambda answer: (not answer.tuned, answer.estimate_us is None, answer.estimate_us))
    if arch is not None or place.hardware.simulated:
        # The estimates have ranked the answers, and are no claim about a card that nobody measured.
        answers = [dataclasses.replace(answer, estimate_us=None) for answer in answers]
    return Explanation(spec, f"{place} ({place.hardware.model})", tuple(answers), expected=arch is not None)


def _as_stored_on(spec: GemmSpec, device: Device) -> GemmSpec:
    """`spec` with 4-bit weights in the packing that they would get on `device`."""
    if spec.b.dtype not in FOUR_BIT:
        return spec
    transforms = registry().transforms(device)
    packing = None if isinstance(transforms, Refusal) else transforms.packing(spec.right._replace(packing=PORTABLE))
    return spec.replace(packing=packing.name if packing else PORTABLE)


def _answer(spec: GemmSpec, device: Device, backend: str) -> Answer:
    if not spec.d.size:
        return Answer(backend, None, (), None, "the result is empty, so no kernel runs", ())
    record = record_for(spec, device, allowance(None, spec.d.dtype))
    found = search(spec, device, backend, record.usable)
    tuned = pinned = None
    if not isinstance(device, AbsentDevice):
        tuned = tuned_route(spec, device, None, lambda name, kernel: name == backend and record.usable(name, kernel))
        pinned = None if tuned else tuned_route(spec, device, backend, record.usable)
    best, direct = tuned or found.best, found.answers[backend]
    refusal, offered = (str(direct), ()) if isinstance(direct, Refusal) else (None, tuple(o.kernel for o in direct))
    if best is None:
        return Answer(backend, None, (), None, refusal or "its kernels have failed and are set aside", offered)
    alone = pinned.offer.kernel if pinned else None
    return Answer(backend, best.offer.kernel, best.steps, best.time_us, refusal, offered, tuned is not None, alone)
