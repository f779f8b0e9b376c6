"""unigemm bench, its worker processes, and a real Dask cluster on loopback."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pool_jobs
import pytest

from unigemm import GemmSpec, Offer, hookimpl
from unigemm.benching import sweep
from unigemm.benching.measuring import Method, measure
from unigemm.benching.pools import CRASHED, map_specs, open_pool
from unigemm.benching.results import read_results
from unigemm.errors import InvalidProblem
from unigemm.plugins import find_device

QUICK = "--device cpu --backend reference --rounds 3"


def write_shapes(rows, count=1):
    Path("shapes.csv").write_text("m,n,k,count,dtype\n" + "".join(f"{m},8,16,{count},fp32\n" for m in rows))


def stored(path="out.json"):
    return {row["spec"]["m"]: row for row in json.loads(Path(path).read_text())["problems"]}


def test_results_hold_times_errors_and_versions(cli):
    write_shapes([1, 4], count=6)
    printed = cli(f"bench shapes.csv -o out.json --json {QUICK}")
    assert printed.json == json.loads(Path("out.json").read_text())
    assert printed.json["unigemm_results"] == 1
    assert {"unigemm", "numpy"} <= printed.json["machine"]["versions"].keys()
    for m, row in stored().items():
        (measured,) = row["measurements"]
        assert (row["count"], row["chosen"]) == (6, "reference")
        assert (measured["status"], measured["checked"]) == ("passed", 8 * m)
        assert measured["device_us"] > 0 < measured["host_us"] and measured["spread_us"] >= 0
        assert 0 < measured["error"] < 1e-6 and measured["kernel"]
    assert [entry["m"] for entry in cli("workload out.json --json").json] == [4, 1]


def test_a_run_goes_on_from_what_a_killed_one_left(cli):
    write_shapes(range(1, 41))
    command = [sys.executable, "-m", "unigemm", "bench", "shapes.csv", "-o", "out.json", *QUICK.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline().startswith(b"[1/40]")
        process.send_signal(signal.SIGKILL)
    before = stored()
    assert 0 < len(before) < 40
    printed = cli(f"bench shapes.csv -o out.json {QUICK}")
    assert len(printed.out.splitlines()) == 40 - len(before)
    assert list(stored()) == list(range(1, 41))
    assert {m: stored()[m] for m in before} == before


def test_an_output_that_is_not_this_machines_is_left_alone(cli):
    write_shapes([1])
    cli(f"bench shapes.csv -o out.json --in-process {QUICK}")
    content = json.loads(Path("out.json").read_text())
    content["machine"]["versions"]["numpy"] = "1.0"
    for text, message in ((json.dumps(content), "numpy was 1.0"), ('{"mine": 1}', "cannot be continued")):
        Path("out.json").write_text(text)
        assert message in cli(f"bench shapes.csv -o out.json --in-process {QUICK}", 2).err
        assert Path("out.json").read_text() == text
    assert "holds an input" in cli("bench shapes.csv -o shapes.csv", 2).err
    assert "use reference" in cli("bench shapes.csv --in-process --device cpu --backend nope", 2).err


def test_a_kernel_that_writes_nothing_fails_and_the_rest_go_on(cli, install):
    class Idle:
        @hookimpl
        def unigemm_offers(self, spec, device):
            return [Offer("idle", 1e9, lambda: lambda pointers, stream: None)]

    install(Idle(), "sleepy")
    write_shapes([2, 2**31 - 1, 3])
    Path("shapes.csv").write_text(Path("shapes.csv").read_text().replace("647,8,", "647,80000,"))
    cli(f"bench shapes.csv -o out.json --in-process {QUICK} --backend sleepy", 1)
    outcomes = [[(x["status"], bool(x["device_us"])) for x in row["measurements"]] for row in stored().values()]
    assert outcomes[0] == outcomes[2] == [("passed", True), ("failed", False)]
    assert outcomes[1] == [("unsupported", False)] * 2


def test_a_simulated_device_is_verified_and_never_timed(monkeypatch):
    device = find_device("cpu")
    monkeypatch.setattr(device, "hardware", device.hardware._replace(simulated=True))
    (measured,) = measure(Method(["reference"]), GemmSpec(2, 3, 4), device).measurements
    assert (measured.status, measured.device_us, measured.host_us) == ("passed", None, None)


def test_a_crash_an_error_or_a_hang_costs_only_its_own_problem():
    outcomes = map_specs(pool_jobs.misbehave, [GemmSpec(m, 1, 1) for m in range(1, 6)], ["cpu"], timeout_s=2)
    assert [(value, error) for _, value, error in outcomes] == [
        ((1, "cpu"), None),
        (None, CRASHED),
        (None, "RuntimeError: no luck"),
        (None, CRASHED),
        ((5, "cpu"), None),
    ]


def local_cluster(workers, threads):
    from distributed import LocalCluster  # the other tests also run on GPU hosts that lack it

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, threads_per_worker=threads, processes=True, **options)


@pytest.fixture
def cluster():
    with local_cluster(2, 2) as started:
        yield started.scheduler_address


def test_dask_loses_and_doubles_nothing_when_a_worker_is_killed(cli, cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "measure", functools.partial(pool_jobs.measure_or_die, tmp_path))
    write_shapes(range(1, 13))
    printed = cli(f"bench shapes.csv -o out.json --scheduler {cluster} {QUICK}")
    assert (tmp_path / "killed").exists()
    assert sorted(int(line.split()[1].partition("x")[0]) for line in printed.out.splitlines()) == list(range(1, 13))
    assert len(json.loads(Path("out.json").read_text())["problems"]) == 12
    rows = read_results(Path("out.json")).rows.values()
    assert [[measured.status for measured in row.measurements] for row in rows] == [["passed"]] * 12


def test_dask_workers_on_one_device_take_turns(cluster, tmp_path):
    job, specs = functools.partial(pool_jobs.alone, tmp_path), [GemmSpec(m, 1, 1) for m in range(12)]
    assert [outcome.value for outcome in map_specs(job, specs, ["cpu"], cluster)] == [True] * 12


def test_without_dask_the_remedy_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[dask]" in cli("bench smoke --scheduler tcp://127.0.0.1:1", 2).err


def test_dask_does_not_blame_a_crash_on_the_problem_that_waits_behind_it():
    def job(spec, device):
        time.sleep(0.2)  # so that the other is surely waiting
        return os._exit(1) if spec.m == 2 else spec.m

    with local_cluster(1, 1) as started:
        outcomes = list(map_specs(job, [GemmSpec(m, 1, 1) for m in (2, 3, 4)], ["cpu"], started.scheduler_address))
    assert sorted((spec.m, value, error) for spec, value, error in outcomes) == [
        (2, None, CRASHED),
        (3, 3, None),
        (4, 4, None),
    ]


def test_a_worker_that_comes_to_have_another_device_gives_no_result(cluster):
    def become_another(device):
        device.hardware = device.hardware._replace(model="Other Card")

    with open_pool(["cpu"], cluster) as pool:
        pool.survey(become_another)
        with pytest.raises(InvalidProblem, match="has Other Card, but the run is on"):
            next(pool.map(pool_jobs.misbehave, [GemmSpec(1, 1, 1)]))


def test_problems_left_from_another_workload_are_pointed_out(cli):
    write_shapes([1, 2])
    assert "earlier problems" not in cli(f"bench shapes.csv -o out.json --in-process {QUICK}").err
    write_shapes([3])
    assert "keeps 2 earlier problems" in cli(f"bench shapes.csv -o out.json --in-process {QUICK}").err
    assert list(stored()) == [1, 2, 3]
