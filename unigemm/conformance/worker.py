"""A process that runs cases, so that a backend's crash or hang ends only that process.

It reads one task on each line of its input, and answers with one line of JSON.
"""

import dataclasses
import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from typing import Any, NamedTuple

from unigemm.conformance.catalogue import all_cases
from unigemm.conformance.checks import Request, run_case, why_idle
from unigemm.errors import KernelWarning
from unigemm.plugins import find_device, registry

_START_SECONDS = 120  # for imports and a device's context, which no case's own time limit should pay for


class Task(NamedTuple):
    """A case to run, or without one the question whether the backend serves the device at all."""

    backend: str
    device: str
    case: str | None = None
    algo: str | None = None
    all_algos: bool = False


class WorkerLost(Exception):
    """The process crashed, or was ended because it hung."""


def perform(task: Task) -> Any:
    """The answer to a task, as JSON values."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelWarning)  # the cells say it
        device = find_device(task.device)
        if task.case is None:
            return why_idle(task.backend, device, list(all_cases().values()))
        request = Request(task.backend, device, task.algo, task.all_algos)
        return dataclasses.asdict(run_case(all_cases()[task.case], request))


class Worker:
    """The parent's side of one such process, which starts when it is first needed."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process: subprocess.Popen[bytes] | None = None

    def perform(self, task: Task, seconds: float) -> Any:
        """As `perform`, in the process."""
        if self._process is None:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
            # BLAS threads that outnumber the cores wait for each other far longer than they work.
            environment = {"OPENBLAS_NUM_THREADS": str(self._threads), **os.environ}
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
            self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **pipes)
            self._exchange(None, _START_SECONDS)
        return self._exchange(task, seconds)

    def _exchange(self, task: Task | None, seconds: float) -> Any:
        process = self._process
        assert process
        assert process.stdin
        assert process.stdout
        printed_before = os.fstat(self._errors.fileno()).st_size
        try:
            if task:
                os.write(process.stdin.fileno(), json.dumps(task).encode() + b"\n")
            if not select.select([process.stdout], [], [], seconds)[0]:
                self.stop()
                raise WorkerLost(f"it hung, and was ended after {seconds:g} s")
            return json.loads(process.stdout.readline())
        except (BrokenPipeError, ValueError):
            status = process.wait()
            printed = os.pread(self._errors.fileno(), 600, printed_before).decode(errors="replace").strip()
            self.stop()
            ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise WorkerLost(f"it crashed with {ending}" + (f": {printed}" if printed else "")) from None

    def stop(self) -> None:
        """Ends the process, if there is one."""
        process, self._process = self._process, None
        if process:
            process.kill()
            process.communicate()
            self._errors.close()


def _end_with(parent: int) -> None:
    """A worker that hangs would otherwise outlive a killed parent, and hold its GPU."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a backend prints must not be taken for an answer
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    with warnings.catch_warnings(action="ignore"):
        registry().devices()
    print("null", file=answers)
    for line in sys.stdin:
        print(json.dumps(perform(Task(*json.loads(line)))), file=answers)


if __name__ == "__main__":
    _serve()
