"""A pool made of the workers of a Dask cluster."""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from importlib import import_module

from unigemm.benching.pools import CRASHED, Job, Outcome, Pool, T, ask, described, own_device, perform
from unigemm.device import Device
from unigemm.errors import BackendError, InvalidProblem, Unsupported
from unigemm.spec import GemmSpec

_PATIENCE_S = 30  # for the scheduler, and then for its first worker


def _perform_on(model: str, job: Job[T], spec: GemmSpec, device_name: str | None, timeout_s: float) -> Outcome[T]:
    """Workers may join at any time, so each must show that it has the device that the results will name."""
    if (own := own_device(device_name).hardware.model) != model:
        remedy = "stop that worker, and run again to resume"
        raise InvalidProblem(f"a worker on {platform.node()} has {own}, but the run is on {model}; {remedy}")
    return perform(job, spec, device_name, timeout_s)


class ClusterPool(Pool):
    """Each worker uses the best device that it sees. The scheduler gives a lost worker's specs to another."""

    def __init__(self, address: str, devices: Sequence[str], timeout_s: float) -> None:
        if len(devices) > 1:
            raise InvalidProblem("--device is given more than once, but each Dask worker has one device")
        try:
            self._dask = import_module("distributed")
        except ImportError:
            raise Unsupported('--scheduler needs Dask; pip install ".[dask]" in the unigemm checkout') from None
        self._address, self._device, self._timeout_s = address, next(iter(devices), None), timeout_s
        try:
            self._client = self._dask.Client(address, timeout=_PATIENCE_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InvalidProblem(f"no Dask scheduler answers at {address}: {error}") from error

    def survey(self, question: Callable[[Device], T]) -> list[T]:
        try:
            self._client.wait_for_workers(1, timeout=_PATIENCE_S)
            return list(self._client.run(ask, question, self._device).values())
        except (OSError, ImportError) as error:
            remedy = "start workers that have this version of unigemm"
            raise BackendError(f"the cluster at {self._address} cannot work: {described(error)}; {remedy}") from error

    def map(self, job: Job[T], specs: Iterable[GemmSpec]) -> Iterator[Outcome[T]]:
        suspects = []
        for outcome in self._together(job, specs):
            if outcome.error == CRASHED:
                suspects.append(outcome)
            else:
                yield outcome
        # Dask blames a worker's end on the specs that were only waiting there too. Alone, each answers for itself.
        for outcome in suspects:
            yield from self._together(job, [outcome.spec]) if len(suspects) > 1 else [outcome]

    def _together(self, job: Job[T], specs: Iterable[GemmSpec]) -> Iterator[Outcome[T]]:
        # A timing is no pure function of its spec, and Dask would otherwise reuse an earlier one.
        submitted = {
            self._client.submit(_perform_on, self.model, job, spec, self._device, self._timeout_s, pure=False): spec
            for spec in specs
        }
        for future in self._dask.as_completed(list(submitted), loop=self._client.loop):
            spec = submitted.pop(future)
            try:
                outcome = future.result()
            except self._dask.KilledWorker:
                outcome = Outcome(spec, None, CRASHED)
            except (OSError, CancelledError) as error:
                raise BackendError(f"the scheduler at {self._address} was lost; run again to resume") from error
            future.release()  # or the loss of the worker that holds it would have it computed again
            yield outcome

    def close(self) -> None:
        self._client.close()
