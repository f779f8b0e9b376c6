"""What a verification found."""

import dataclasses
from typing import NamedTuple

VERDICTS = ("passed", "suspect", "failed")


class Element(NamedTuple):
    """One element of a result."""

    position: tuple[int, ...]  # its batch indices, row and column
    got: float
    exact: float
    error: float
    bound: float  # the error up to which it passes


@dataclasses.dataclass(frozen=True)
class Verification:
    """The verdict on a result: "passed", "suspect" or "failed". It is true only if it passed.

    "failed" is beyond what any correct kernel gives on any data. "suspect" is within that, but far from the error
    expected of the accumulator.
    """

    verdict: str
    worst: Element | None  # the element whose error is largest against its bound
    checked: int
    suspect: int
    failed: int
    relative_error: float  # in norm, over the finite elements
    cause: str | None = None  # the likely one, where the errors have a known pattern
    informative: bool = dataclasses.field(default=True, repr=False)  # false where, say, all the data is zero

    @property
    def ok(self) -> bool:
        return self.verdict == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            summary = f"passed: {self.checked:,} elements"
        elif self.failed:
            summary = f"failed: {self.failed:,} of {self.checked:,} elements are out of bounds"
        else:
            summary = f"suspect: {self.suspect:,} of {self.checked:,} elements are far from the expected error"
        summary += f", relative error {self.relative_error:.1e}"
        if self.ok or self.worst is None:
            return summary
        position, got, exact, error, bound = self.worst
        place = ", ".join(map(str, position))
        summary += f"; d[{place}] is {got:.9g}, not {exact:.9g} (off by {error:.2g}, where {bound:.2g} passes)"
        return f"{summary}; likely cause: {self.cause}" if self.cause else summary
