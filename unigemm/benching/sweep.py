"""Measures a workload, going on from whatever an earlier run has left."""

import dataclasses
import datetime
import functools
from collections.abc import Iterator, Sequence

from unigemm.benching.machine import common_machine, describe_machine
from unigemm.benching.measuring import Method, measure, serving_backends
from unigemm.benching.pools import Pool
from unigemm.benching.results import Machine, Results, Row
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.workloads.workload import Entry


def _software(machine: Machine) -> dict[str, str]:
    return {"the device": machine.model + ", simulated" * machine.simulated, **machine.versions}


def _check_same(earlier: Machine, now: Machine) -> None:
    before, after = _software(earlier), _software(now)
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        changes = "; ".join(f"{name} was {before.get(name)} and is {after.get(name)}" for name in changed)
        raise InvalidProblem(f"the output holds results that cannot be continued: {changes}; name another file")


class Sweep:
    """One run. `results` holds all that is known at any time, earlier results for other problems included."""

    def __init__(self, pool: Pool, entries: Sequence[Entry], method: Method, earlier: Results | None) -> None:
        machine = common_machine(pool.survey(describe_machine))
        serving = list(dict.fromkeys(name for names in pool.survey(serving_backends) for name in names))
        if absent := [name for name in method.backends if name not in serving]:
            raise Unsupported(f"{absent[0]} does not run on {machine.model}; use {', '.join(serving)}")
        if not serving:
            raise Unsupported(f"no backend runs on {machine.model}; `unigemm info` shows what is missing")
        if earlier:
            _check_same(earlier.machine, machine)
        self._pool, self._method = pool, method._replace(backends=list(dict.fromkeys(method.backends or serving)))
        self._entries = {entry.spec: entry for entry in entries}
        self.results = earlier or Results(machine, date=datetime.date.today().isoformat())
        for spec in self._entries.keys() & self.results.rows.keys():
            self._store(self.results.rows[spec])
        self.pending = [spec for spec in self._entries if not self._is_done(self.results.rows.get(spec))]

    def _is_done(self, row: Row | None) -> bool:
        return row is not None and {each.backend for each in row.measurements} >= set(self._method.backends)

    def _store(self, row: Row) -> Row:
        entry, known = self._entries[row.spec], self.results.rows.get(row.spec)
        merged = {each.backend: each for each in (*(known.measurements if known else ()), *row.measurements)}
        row = dataclasses.replace(row, count=entry.count, label=entry.label, measurements=tuple(merged.values()))
        self.results.rows[row.spec] = row
        return row

    def run(self) -> Iterator[Row]:
        """Measures what is pending, and yields each row once it is in `results`."""
        for spec, row, fault in self._pool.map(functools.partial(measure, self._method), self.pending):
            yield self._store(row or Row(spec, fault=fault or ""))
