"""record: captures the problems that a program runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from unigemm.spec import GemmSpec

if TYPE_CHECKING:
    from unigemm.workloads.workload import Workload

# Those in progress. A launch pays only for seeing that the list is empty.
RECORDINGS: list["Workload"] = []
_lock = threading.Lock()


def note_call(spec: GemmSpec) -> None:
    """Counts one call in every recording."""
    with _lock:
        for workload in RECORDINGS:
            workload.add(spec)


@contextmanager
def record() -> Iterator["Workload"]:
    """Counts the products that any thread runs within the block. The workload's `save(path)` writes them as JSON.

    A product in a graph counts once, when it is captured.
    """
    from unigemm.workloads.workload import Workload

    workload = Workload()
    with _lock:
        RECORDINGS.append(workload)
    try:
        yield workload
    finally:
        with _lock:
            RECORDINGS.remove(workload)
