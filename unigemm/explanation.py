"""explain: what each backend would do with a problem."""

import dataclasses
from typing import Any

from unigemm.device import Device
from unigemm.dtypes import FOUR_BIT
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.hookspec import Refusal
from unigemm.layout import PORTABLE
from unigemm.lowering.search import search
from unigemm.plugins import find_device, registry
from unigemm.problem import GemmProblem
from unigemm.spec import GemmSpec
from unigemm.trust import record_for
from unigemm.verification.tolerances import allowance


@dataclasses.dataclass(frozen=True)
class Answer:
    """One backend's best way to run a spec."""

    backend: str
    kernel: str | None  # None if no rewrite helps
    steps: tuple[str, ...]  # the rewrites that the kernel needs
    estimate_us: float | None  # rewrites included
    refusal: str | None  # why it does not take the spec as it is
    offered: tuple[str, ...]  # all its kernels that do

    def __str__(self) -> str:
        if self.kernel is None:
            return f"{self.backend}: refuses: {self.refusal}"
        lines = [f"{self.backend}: {self.kernel}, estimated at {self.estimate_us:,.1f} us"]
        lines += [f"    as given: {self.refusal}"] if self.refusal else []
        lines += [f"    rewrite: {step}" for step in self.steps]
        lines += [f"    also offers: {kernel}" for kernel in self.offered if kernel != self.kernel]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Each backend's answer, the best first."""

    spec: GemmSpec
    device: str
    answers: tuple[Answer, ...]

    @property
    def chosen(self) -> Answer | None:
        """The answer with the lowest estimate, if any backend can run the spec."""
        return next((answer for answer in self.answers if answer.kernel), None)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as JSON values."""
        answers = [dataclasses.asdict(answer) for answer in self.answers]
        chosen = self.chosen and self.chosen.backend
        return {"spec": self.spec.to_dict(), "device": self.device, "chosen": chosen, "backends": answers}

    def __str__(self) -> str:
        lines = (("* " if answer is self.chosen else "  ") + str(answer) for answer in self.answers)
        return "\n".join([f"{self.spec} on {self.device}", *lines])


def explain(problem: GemmProblem | GemmSpec, *, device: str | None = None, arch: str | None = None) -> Explanation:
    """Each backend's offer or its reason for refusing, and the rewrites needed. It compiles and launches nothing.

    `device` defaults to the problem's own, or for a spec to the best one present.
    """
    if arch is not None:
        raise Unsupported(f"arch is {arch!r}, but only a device that is present can be explained; pass device=")
    if isinstance(problem, GemmProblem):
        spec, place = problem.spec, find_device(device or problem._form.device)
    elif isinstance(problem, GemmSpec):
        spec, place = problem, find_device(device or registry().devices()[0])
    else:
        raise InvalidProblem(f"problem is a {type(problem).__name__}; pass a GemmProblem or a GemmSpec")
    spec = _as_stored_on(spec, place)
    answers = [_answer(spec, place, backend) for backend in registry().backends]
    answers += [Answer(name, None, (), None, str(why), ()) for name, why in registry().broken.items()]
    answers.sort(key=lambda answer: (answer.estimate_us is None, answer.estimate_us))
    return Explanation(spec, f"{place} ({place.hardware.model})", tuple(answers))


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
    best, answers = search(spec, device, backend, record.usable)
    direct = answers[backend]
    refusal, offered = (str(direct), ()) if isinstance(direct, Refusal) else (None, tuple(o.kernel for o in direct))
    if best is None:
        return Answer(backend, None, (), None, refusal or "its kernels have failed and are set aside", offered)
    return Answer(backend, best.offer.kernel, best.steps, best.time_us, refusal, offered)
