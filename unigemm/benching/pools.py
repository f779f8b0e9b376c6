"""Runs a function of a spec and a device on each local GPU, or on the workers of a Dask cluster.

A worker holds its GPU's lock while it works, so that no two timings share one, whoever started them.
"""

import abc
import concurrent.futures
import faulthandler
import fcntl
import functools
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from unigemm.device import Device
from unigemm.errors import BackendError, InvalidProblem, UnigemmError
from unigemm.plugins import find_device, registry
from unigemm.spec import GemmSpec

T = TypeVar("T")
Job = Callable[[GemmSpec, Device], T]

TIMEOUT_S = 600.0
CRASHED = "its process crashed, or hung beyond the time limit, each time that it was tried"
# Idle threads of one CPU library would otherwise spin, and take the cores from the rival that is being timed.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
_VISIBLE = {"cuda": ("CUDA_VISIBLE_DEVICES",), "hip": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")}


class Outcome(NamedTuple, Generic[T]):
    """What became of one spec."""

    spec: GemmSpec
    value: T | None
    error: str | None = None  # why there is no value


def _host_wide_name(device: Device) -> str:
    """The same in every process of a host, whichever of its GPUs each may see."""
    name = str(device.index)
    for variable in _VISIBLE.get(device.kind, ()):
        visible = os.environ.get(variable, "").split(",")
        if visible[0] and name.isdigit() and int(name) < len(visible):
            name = visible[int(name)].strip().replace("/", "-")
    return f"{device.kind}-{name}"


@contextmanager
def exclusively(device: Device) -> Iterator[None]:
    """Waits until no other timing of this user's is on the device. The system frees the lock of a killed process."""
    path = Path(tempfile.gettempdir(), f"unigemm-{os.getuid()}-{_host_wide_name(device)}.lock")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def own_device(name: str | None) -> Device:
    """The device of that name, or this process's best."""
    return find_device(name or registry().devices()[0])


def ask(question: Callable[[Device], T], device_name: str | None) -> T:
    return question(own_device(device_name))


def is_usable(device: Device) -> bool:
    """False once a kernel's fault has made every later call on its GPU fail, as it does until the process ends."""
    try:
        with device.current():
            device.synchronize(0)
    except BackendError:
        return False
    return True


def perform(job: Job[T], spec: GemmSpec, device_name: str | None, timeout_s: float) -> Outcome[T]:
    """Runs in a worker. A worker that hangs or is spoilt ends itself, and its pool tries the spec in a new one."""
    device = own_device(device_name)
    with exclusively(device):
        faulthandler.dump_traceback_later(timeout_s, exit=True, file=2)
        try:
            if not is_usable(device):
                os.write(2, f"unigemm: an earlier fault has spoilt {device} for this process, which ends\n".encode())
                os._exit(os.EX_SOFTWARE)
            return Outcome(spec, job(spec, device))
        except Exception as error:
            return Outcome(spec, None, described(error))
        finally:
            faulthandler.cancel_dump_traceback_later()


def described(error: BaseException) -> str:
    """An exception as one sentence."""
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, UnigemmError) else f"{type(error).__name__}: {text}"


class Pool(abc.ABC):
    """Workers, each with one device. Functions and what they return must be picklable."""

    model = ""  # of the device that every worker has, once the pool is open

    @abc.abstractmethod
    def survey(self, question: Callable[[Device], T]) -> list[T]:
        """Each worker's answer about its device."""

    @abc.abstractmethod
    def map(self, job: Job[T], specs: Iterable[GemmSpec]) -> Iterator[Outcome[T]]:
        """Exactly one outcome for each spec, as they arrive."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drops whatever work is left."""


def _start_worker() -> None:
    os.dup2(2, 1)  # what a library prints must not mix with the command's own output
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A killed parent must not leave a process that holds a GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Process:
    """One worker, which is replaced when it dies."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.restart()

    def restart(self) -> None:
        self._executor = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
        self._pid = self._executor.submit(os.getpid)

    def submit(self, function: Callable[..., T], *arguments: Any) -> concurrent.futures.Future[T]:
        try:
            return self._executor.submit(function, *arguments)
        except BrokenProcessPool:
            self.restart()
            return self._executor.submit(function, *arguments)

    def stop(self) -> None:
        if not self._pid.exception():
            for child in multiprocessing.active_children():
                if child.pid == self._pid.result():
                    child.kill()
        self._executor.shutdown(cancel_futures=True)


class LocalPool(Pool):
    """One process for each device: by default, every GPU of the same model as the first, or else the CPU."""

    def __init__(self, devices: Sequence[str], timeout_s: float) -> None:
        present = registry().devices()
        chosen = [find_device(name) for name in devices]
        chosen = chosen or [device for device in present if device.hardware.model == present[0].hardware.model]
        os.environ.update(_NO_SPINNING | os.environ)
        self._timeout_s = timeout_s
        self._processes = [_Process(device.name) for device in dict.fromkeys(chosen)]

    def survey(self, question: Callable[[Device], T]) -> list[T]:
        try:
            return [asked.result() for asked in [each.submit(ask, question, each.device) for each in self._processes]]
        except BrokenProcessPool as error:
            raise BackendError("a worker process ended as it started; `unigemm info` may show why") from error

    def map(self, job: Job[T], specs: Iterable[GemmSpec]) -> Iterator[Outcome[T]]:
        waiting = iter(specs)
        running: dict[concurrent.futures.Future[Outcome[T]], tuple[_Process, GemmSpec, bool]] = {}

        def start(process: _Process, next_specs: Iterable[GemmSpec], retrying: bool = False) -> None:
            for spec in itertools.islice(next_specs, 1):
                running[process.submit(perform, job, spec, process.device, self._timeout_s)] = process, spec, retrying

        for process in self._processes:
            start(process, waiting)
        while running:
            for future in concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED).done:
                process, spec, retried = running.pop(future)
                crashed = isinstance(future.exception(), BrokenProcessPool)
                if crashed and not retried:  # an earlier spec, or someone else, may have ended the process
                    start(process, [spec], retrying=True)
                else:
                    yield Outcome(spec, None, CRASHED) if crashed else future.result()
                    start(process, waiting)

    def close(self) -> None:
        for process in self._processes:
            process.stop()


class ThisProcess(Pool):
    """One device, with no worker: for a debugger or a profiler. A crash or a hang ends the run."""

    def __init__(self, devices: Sequence[str], timeout_s: float) -> None:
        if len(devices) > 1:
            raise InvalidProblem("--device is given more than once, but --in-process uses one device")
        self._device, self._timeout_s = next(iter(devices), None), timeout_s

    def survey(self, question: Callable[[Device], T]) -> list[T]:
        return [ask(question, self._device)]

    def map(self, job: Job[T], specs: Iterable[GemmSpec]) -> Iterator[Outcome[T]]:
        return (perform(job, spec, self._device, self._timeout_s) for spec in specs)

    def close(self) -> None:
        """Nothing was started."""


@contextmanager
def open_pool(
    devices: Sequence[str] = (), scheduler: str | None = None, timeout_s: float = TIMEOUT_S, in_process: bool = False
) -> Iterator[Pool]:
    """Local processes, or with `scheduler` the workers of that Dask cluster. All must have one model of device."""
    make: Callable[[Sequence[str], float], Pool] = ThisProcess if in_process else LocalPool
    if scheduler:
        from unigemm.benching.cluster import ClusterPool

        make = functools.partial(ClusterPool, scheduler)
    with closing(make(devices, timeout_s)) as pool:
        if len(models := sorted(set(pool.survey(_model)))) > 1:
            raise InvalidProblem(f"the workers have {' and '.join(models)}, whose times differ; run on each in turn")
        pool.model = models[0]
        yield pool


def _model(device: Device) -> str:
    return device.hardware.model


def map_specs(
    job: Job[T],
    specs: Iterable[GemmSpec],
    devices: Sequence[str] = (),
    scheduler: str | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Iterator[Outcome[T]]:
    """`job(spec, device)` for each spec, on a pool of its own."""
    with open_pool(devices, scheduler, timeout_s) as pool:
        yield from pool.map(job, specs)
