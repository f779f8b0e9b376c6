"""What a problem would meet on another architecture."""

from typing import NamedTuple

from unigemm.explanation import explain
from unigemm.spec import GemmSpec

NATIVE, REWRITTEN, UNSUPPORTED = VERDICTS = "native", "rewritten", "unsupported"


class Porting(NamedTuple):
    """An expectation, for which no card and no vendor library was asked."""

    arch: str
    verdict: str
    backend: str | None  # the one that unigemm would choose
    steps: tuple[str, ...]
    refusals: dict[str, str]  # why each of the card's other backends does not take it as it is

    def __str__(self) -> str:
        way = f"{self.verdict} on {self.backend}" if self.backend else self.verdict
        return "; ".join([way, *self.steps, *(f"{name}: {why}" for name, why in self.refusals.items())])


def porting(spec: GemmSpec, arch: str) -> Porting:
    """The verdict on a spec for an architecture such as "gfx942"."""
    explained = explain(spec, arch=arch)
    chosen = explained.chosen
    candidates = [answer for answer in explained.answers if answer.kernel or not chosen]
    refusals = {answer.backend: answer.refusal for answer in candidates if answer.refusal}
    if chosen is None:
        return Porting(arch, UNSUPPORTED, None, (), refusals)
    return Porting(arch, REWRITTEN if chosen.steps else NATIVE, chosen.backend, chosen.steps, refusals)
