"""Runs cases on every backend and device, in worker processes."""

import concurrent.futures
import os
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import unigemm
from unigemm.conformance.catalogue import Case
from unigemm.conformance.results import FAILED, NOT_RUN, Cell, Column
from unigemm.conformance.worker import Task, Worker, WorkerLost, perform
from unigemm.errors import InvalidProblem
from unigemm.plugins import find_device, registry

TIMEOUT_S = 120.0
_LARGE_PATIENCE = 10  # times the usual time limit


class Settings(NamedTuple):
    """How a run goes."""

    backends: Sequence[str] = ()  # by default, all
    devices: Sequence[str] = ()
    algo: str | None = None
    all_algos: bool = False
    large: bool = False
    jobs: int = 1  # worker processes; with 0, cases run in this one
    seconds: float = TIMEOUT_S  # after which a case counts as hung

    @property
    def flags(self) -> list[str]:
        """Those of the command that bear on how one case runs."""
        flags = ["--all-algos"] * self.all_algos + (["--algo", self.algo] if self.algo else [])
        return flags + ["--timeout", f"{self.seconds:g}"] * (self.seconds != TIMEOUT_S)


class _Pool:
    """Lends each thread a worker."""

    def __init__(self, jobs: int) -> None:
        self._workers = [Worker(max(1, (os.cpu_count() or 1) // jobs)) for _ in range(jobs)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def perform(self, task: Task, seconds: float) -> Any:
        if not self._workers:
            return perform(task)
        worker = self._idle.get()
        try:
            answer = worker.perform(task, seconds)
            if task.case and answer["status"] == FAILED:
                worker.stop()  # a fault may have spoilt its memory or its GPU context for every later case
            return answer
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()


def _columns(cases: Sequence[Case], settings: Settings, pool: _Pool) -> list[Column]:
    """A column for each backend on each device that it serves. One that serves none has its cells already."""
    plugins = registry()
    known = [*plugins.backends, *plugins.broken]
    if unknown := [name for name in settings.backends if name not in known]:
        raise InvalidProblem(f"backend is {unknown[0]!r}; use one of {', '.join(known)}")
    devices = [find_device(name) for name in settings.devices] or plugins.devices()
    columns = []
    for backend in dict.fromkeys(settings.backends or known):
        if backend in plugins.broken:
            columns.append(Column(backend, None, cells=[Cell("plugin/loads", FAILED, str(plugins.broken[backend]))]))
            continue
        about, reasons = plugins.availability(backend), []
        versions = {"unigemm": unigemm.__version__, **about.versions}
        for device in devices:
            try:
                reason = pool.perform(Task(backend, device.name), settings.seconds)
            except WorkerLost:
                reason = None  # its cases will show which ones do this
            if reason is None:
                hardware = device.hardware
                columns.append(
                    Column(backend, device.name, hardware.model, hardware.arch, hardware.simulated, versions)
                )
            else:
                reasons.append(reason)
        if len(reasons) == len(devices):
            cells = [Cell(case.name, NOT_RUN, str(about.missing or reasons[0])) for case in cases]
            columns.append(Column(backend, None, versions=versions, cells=cells))
    return sorted(columns, key=lambda column: column.device is None)


def run_matrix(cases: Sequence[Case], settings: Settings, progress: Callable[[int, int], object]) -> list[Column]:
    """Every cell. `progress` hears how many are done, and of how many."""
    pool = _Pool(settings.jobs)
    threads = concurrent.futures.ThreadPoolExecutor(max(1, settings.jobs))

    def cell(column: Column, case: Case) -> Cell:
        if case.large and not settings.large:
            return Cell(case.name, NOT_RUN, "it needs --large")
        task = Task(column.backend, str(column.device), case.name, settings.algo, settings.all_algos)
        try:
            return Cell(**pool.perform(task, settings.seconds * (_LARGE_PATIENCE if case.large else 1)))
        except WorkerLost as lost:
            return Cell(case.name, FAILED, str(lost), flags=settings.flags)

    try:
        columns = _columns(cases, settings, pool)
        live = [column for column in columns if column.device]
        # Large cases go first, so that none is left to run alone at the end.
        order = sorted(cases, key=lambda case: not case.large)
        pending = {(id(column), case.name): threads.submit(cell, column, case) for case in order for column in live}
        for done, _ in enumerate(concurrent.futures.as_completed(pending.values()), 1):
            progress(done, len(pending))
        for column in live:
            column.cells = [pending[id(column), case.name].result() for case in cases]
        return columns
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        pool.close()
