"""Adds the grades of tiles up to a verdict."""

import math
from collections.abc import Iterable

import numpy as np

from unigemm.host_numbers import Array
from unigemm.spec import GemmSpec
from unigemm.verification.diagnosis import Spread, diagnose
from unigemm.verification.grading import FAILED, PASSED, SUSPECT, grade
from unigemm.verification.report import VERDICTS, Element, Verification
from unigemm.verification.tiles import Reader, Tile
from unigemm.verification.tolerances import Allowance


def _norm(x: Array) -> float:
    largest = float(np.abs(x).max(initial=0))
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < math.inf else largest


def compare(
    spec: GemmSpec, parts: Iterable[tuple[Reader, Tile]], allowed: Allowance, *, gpu: bool, explain: bool
) -> Verification:
    """The verdict on some tiles of `spec`. A failure gets a cause, and with `explain` a suspicion does too."""
    counts, worst, rank = np.zeros(len(VERDICTS), np.int64), None, (PASSED, -1.0)
    error_norm = exact_norm = 0.0
    informative, spread = not spec.k or (spec.offsets is not None and not spec.groups), Spread()
    with np.errstate(all="ignore"):
        for reader, tile in parts:
            got, exact, error, bound, grades, telling = graded = grade(reader, tile, allowed, gpu=gpu)
            counts += np.bincount(grades.ravel(), minlength=len(VERDICTS))
            excess = np.where(grades == grades.max(), np.nan_to_num(error / bound), -1)
            at = np.unravel_index(excess.argmax(), excess.shape)
            if (grades[at], excess[at]) > rank:
                rank = int(grades[at]), float(excess[at])
                position = tuple(int(indices[i]) for indices, i in zip(tile.indices, at, strict=True))
                worst = Element(position, *(float(x[at]) for x in (got, exact, error, bound)))
                worst_reader = reader
            finite = np.isfinite(error) & np.isfinite(exact)
            error_norm = math.hypot(error_norm, _norm(error[finite]))
            exact_norm = math.hypot(exact_norm, _norm(exact[finite]))
            informative |= bool(telling.any())
            spread.add(tile, graded)
        wanted = rank[0] == FAILED or (rank[0] == SUSPECT and explain)
        cause = diagnose(worst_reader, worst, spread) if worst and wanted else None
    relative = error_norm / exact_norm if exact_norm else math.inf if error_norm else 0.0
    checked, suspect, failed = int(counts.sum()), int(counts[SUSPECT]), int(counts[FAILED])
    return Verification(VERDICTS[rank[0]], worst, checked, suspect, failed, relative, cause, informative)
