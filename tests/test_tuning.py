"""tune, and the cache that keeps its winners."""

import json
import os
import signal
import subprocess
import sys
import time
import types

import numpy as np
import pytest
from oracle import assert_right

import unigemm
from unigemm import GemmProblem, GemmSpec, KernelWarning, Offer, errors
from unigemm.device import HOST
from unigemm.host_memory import host_view
from unigemm.spec import A, B, D
from unigemm.trust import forget_choices
from unigemm.tuning import contest, store

SPEC = GemmSpec(20, 24, 28)
# Each kernel's estimate, and the time that the scripted clock gives it.
KERNELS = {
    "boastful": (0.1, 9.0),
    "modest": (0.2, 3.0),
    "wrong": (0.15, 1.0),
    "lazy": (0.16, 1.0),
    "broken": (0.17, 1.0),
}
HIDDEN = {"rare": (0.25, 2.0)}


def launcher(spec, kernel):
    def launch(pointers, stream):
        a, b, d = host_view(pointers[A], spec.a), host_view(pointers[B], spec.b), host_view(pointers[D], spec.d)
        rows = np.arange(spec.m) != (7 if kernel == "lazy" else -1)  # a row that the sample does not reach
        d[rows] = (a @ b)[rows] + (kernel == "wrong") + (1 // 0 if kernel == "broken" else 0)
        d[7] += kernel == "sly"

    return launch


@unigemm.hookimpl
def unigemm_offers(spec, device, algo):
    if spec.arrays.keys() != {"a", "b", "d"}:
        return unigemm.Refusal("plain only")
    kernels = KERNELS | {name: times for name, times in HIDDEN.items() if name == algo}
    return [Offer(name, estimate, lambda name=name: launcher(spec, name)) for name, (estimate, _) in kernels.items()]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("UNIGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(store, "_unsaved", [])
    store.versions_on.cache_clear()
    yield store.folder()
    forget_choices()


@pytest.fixture
def scripted(cache, install, monkeypatch):
    """A backend of several kernels, and a clock that knows their times."""
    module = types.ModuleType("several")
    module.unigemm_offers, module.all_algorithms = unigemm_offers, lambda spec, device: [None, *KERNELS, *HIDDEN]
    install(module, "several")

    def clock(rivals, device, library, rounds, round_us):
        return {key: contest.Timing((KERNELS | HIDDEN).get(key[1], (0, 50.0))[1], 0, 0) for key in rivals}

    monkeypatch.setattr(contest, "time_in_turns", clock)


def test_the_quickest_right_candidate_wins_and_run_uses_it(scripted):
    problem = SPEC.random()
    plan = unigemm.plan(problem)
    assert (plan.kernel, plan.tuned) == ("boastful", False)
    tuning = unigemm.tune(problem)
    assert (tuning.best.kernel, tuning.untuned.kernel, tuning.saved) == ("modest", "boastful", True)
    rejected = {candidate.kernel: candidate.rejected for candidate in tuning.candidates if candidate.rejected}
    assert rejected.keys() == {"wrong", "lazy", "broken"}
    assert "24 of 480 elements are unwritten" in rejected["lazy"]
    assert (plan.kernel, plan.tuned) == ("modest", True)
    assert_right(problem, plan())
    assert "modest, as tuned" in str(unigemm.explain(problem))
    assert [unigemm.plan(GemmSpec(m, 24, 28).random()).kernel for m in (30, 40)] == ["modest", "boastful"]
    assert unigemm.plan(problem, backend="reference").backend == "reference"
    assert json.loads(json.dumps(tuning.to_dict()))["best"]["kernel"] == "modest"


def test_thorough_and_named_candidates_reach_kernels_that_are_not_listed(scripted):
    assert unigemm.tune(SPEC, device="cpu", thorough=True).best.kernel == "rare"
    assert unigemm.plan(SPEC.random()).kernel == "rare"
    tuning = unigemm.tune(SPEC, device="cpu", algos=["rare", {"id": 7}])
    assert tuning.best.kernel == "rare"
    assert tuning.candidates[-1].kernel == "id=7"
    assert tuning.candidates[-1].rejected


def test_a_winner_serves_whatever_its_name_holds(scripted, monkeypatch):
    monkeypatch.setitem(KERNELS, "tile=8; stages=2", (0.2, 2.0))
    unigemm.tune(SPEC, device="cpu")
    assert unigemm.plan(SPEC.random()).kernel == "tile=8; stages=2"


def test_a_listed_candidate_is_pinned_with_its_rewrites(scripted):
    problem = GemmSpec(20, 24, 28, bias="float32").random()
    (candidate,) = [x for x in unigemm.tune(problem).candidates if x.kernel == "modest"][:1]
    assert candidate.steps
    plan = unigemm.plan(problem, algo=candidate.algo)
    assert repr(plan) == f"Plan({candidate.algo})"
    assert_right(problem, plan(), lowered=True)
    with pytest.raises(unigemm.Unsupported, match="is not offered"):
        unigemm.plan(problem, algo="several: modest")
    with pytest.raises(unigemm.InvalidProblem, match="names a kernel of several"):
        unigemm.plan(problem, backend="reference", algo=candidate.algo)


def test_tuning_leaves_a_problems_arrays_alone(place, cache):
    if place.hardware.simulated:
        with pytest.raises(unigemm.Unsupported, match="is simulated"):
            unigemm.tune(SPEC, device=place.device)
        return
    made = place.random(GemmSpec(16, 64, 256, a="bfloat16", b="int4", b_block=(128, 1), c="bfloat16"))
    problem, before = GemmProblem(made.a, made.b, c=made.c, out=made.c), unigemm.to_numpy(made.c).copy()
    tuning = unigemm.tune(problem)
    np.testing.assert_array_equal(unigemm.to_numpy(made.c), before)
    assert [candidate.rejected for candidate in tuning.candidates if candidate.rejected] == []
    assert 0 < tuning.best.time_us <= tuning.untuned.time_us
    plan = unigemm.plan(made)
    assert (plan.kernel, plan.steps, plan.tuned) == (tuning.best.kernel, tuning.best.steps, True)
    assert_right(made, plan(), lowered=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "is not a file of tuning results"),
        (lambda text: "[" * 100_000, "is not a file of tuning results"),
        (lambda text: text.replace('"modest"', "7"), "wrong type"),
        (lambda text: text.replace('"unigemm_tuning": 1', '"unigemm_tuning": 2'), "a later unigemm"),
        (lambda text: text.replace(np.__version__, "1.0"), "measured with numpy 1.0"),
        (lambda text: text.replace(" units", "0 units"), "measured on"),
    ],
)
def test_a_damaged_or_stale_entry_is_reported_once_and_ignored(scripted, cache, damage, message):
    unigemm.tune(SPEC, device="cpu")
    (path,) = cache.glob("*/*.json")
    path.write_text(damage(path.read_text()))
    with pytest.warns(KernelWarning, match=message):
        assert unigemm.plan(SPEC.random()).kernel == "boastful"
    assert unigemm.plan(GemmSpec(21, 24, 28).random()).kernel == "boastful"


def test_a_tuned_kernel_that_is_gone_or_wrong_gives_way(scripted, cache):
    unigemm.tune(SPEC, device="cpu")
    (path,) = cache.glob("*/*.json")
    stored, problem = path.read_text(), SPEC.random()
    path.write_text(stored.replace("modest", "gone"))
    with pytest.warns(KernelWarning, match="no longer offers gone"):
        assert (unigemm.plan(problem).kernel, unigemm.plan(problem).tuned) == ("boastful", False)
    path.write_text(stored.replace("modest", "wrong"))
    forget_choices()
    with pytest.warns(KernelWarning, match="kernel wrong failed"):
        assert_right(problem, unigemm.run(problem))


def test_a_cache_that_cannot_be_written_only_disables_saving(scripted, cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(KernelWarning, match="not saved"):
        assert not unigemm.tune(SPEC, device="cpu").saved
    assert unigemm.plan(SPEC.random()).kernel == "modest"


def test_format_1_stays_readable(tmp_path):
    entry = {"spec": {"m": 1, "n": 2, "k": 3, "a": "float16"}, "backend": "b", "kernel": "k", "steps": ["s"]}
    entry |= {"time_us": 1.5, "changed": True, "hardware": "h", "versions": {"unigemm": "0.1.0"}}
    (tmp_path / "fleet.json").write_text(json.dumps({"unigemm_tuning": 1, "winners": [entry]}), "utf-8-sig")
    want = store.Winner(GemmSpec(1, 2, 3, a="float16"), "b", "k", ("s",), 1.5, True, "h", {"unigemm": "0.1.0"})
    assert store.read_file(tmp_path / "fleet.json") == [want]


WRITER = """
import itertools, unigemm
from unigemm.device import HOST
from unigemm.tuning import store
about = store.hardware_of(HOST), store.versions_on(HOST)
for turn in itertools.count():
    spec = unigemm.GemmSpec(17 + turn % 8, 24, 28)
    store.save(store.Winner(spec, "reference", "numpy float32", (), turn, True, *about))
    if turn == 20:
        print(flush=True)
"""


def test_the_cache_survives_writers_that_race_and_are_killed(cache):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) for _ in range(3)]
    try:
        for writer in writers:
            assert writer.stdout.readline() == b"\n"
        for writer in writers:
            assert store.find(SPEC, HOST).spec == SPEC
            time.sleep(0.013)
            os.kill(writer.pid, signal.SIGKILL)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert sorted(entry["spec"]["m"] for entry in json.loads(store.export())["winners"]) == list(range(17, 25))
    assert unigemm.plan(SPEC.random()).tuned


def command(line, folder, cache, status=0):
    environment = os.environ | {"UNIGEMM_CACHE_DIR": str(folder / cache)}
    words = [sys.executable, "-m", "unigemm", *line.split()]
    done = subprocess.run(words, env=environment, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == status, done
    return done


def test_a_cache_is_tuned_exported_and_loaded_elsewhere(tmp_path):
    problem = "-m 8 -n 16 -k 32 --dtype float16 --device cpu"
    assert "candidates, 1." in command(f"tune {problem} --export fleet.json", tmp_path, "one").stdout
    assert "as tuned" not in command(f"explain {problem}", tmp_path, "two").stdout
    assert "1 results were added" in command("tune --load fleet.json", tmp_path, "two").stdout
    assert "as tuned" in command(f"explain {problem}", tmp_path, "two").stdout
    (tmp_path / "fleet.json").write_text("[]")
    assert "not a file of tuning results" in command("tune --load fleet.json", tmp_path, "two", 2).stderr


def test_loading_keeps_a_quicker_winner(tmp_path):
    command("tune -m 8 -n 16 -k 32 --dtype float16 --device cpu --export fleet.json", tmp_path, "one")
    fleet = json.loads((tmp_path / "fleet.json").read_text())
    for factor, added in (2, 0), (0.25, 1):
        fleet["winners"][0]["time_us"] *= factor
        (tmp_path / "other.json").write_text(json.dumps(fleet))
        done = command("tune --load other.json --export now.json", tmp_path, "one")
        assert done.stdout.startswith(f"{added} results were added")
        assert ("has quicker ones" in done.stderr) == (not added)
        assert (json.loads((tmp_path / "now.json").read_text()) == fleet) == bool(added)


@pytest.mark.parametrize(
    ("flags", "message"), [("--load gone.json", "gone.json cannot be read"), ("-m 8 --tokens 4", "name one, or leave")]
)
def test_flags_that_cannot_be_followed_are_refused(tmp_path, flags, message):
    assert message in command(f"tune {flags}", tmp_path, "one", 2).stderr


def test_an_algorithm_map_gives_candidates_and_says_which_rows_do_not_apply(tmp_path):
    rows = [
        "batch_size, seq_len, head_num, size_per_head dataType ### batchCount, n, m, k, algoId, ...",
        "1 1 4 8 0 ### 1 64 32 256 20 0 15 0 0 0 0 28 0.1",
        "1 1 4 8 0 ### 1 64 48 256 9999 0 15 2 0 2 0 0 0.1",
        "1 1 4 8 1 ### 1 32 8 64 103 -1 -1 -1 -1 -1 -1 -1 0.2",
    ]
    (tmp_path / "gemm_config.in").write_text("\r\n".join(rows))
    (tmp_path / "other.in").write_text("1 1 4 8 0 ### 1 64 32 256 21 0 15 0 0 0 0 28 0.1")
    done = command("tune --import gemm_config.in --import other.in --json", tmp_path, "one")
    assert "b is taken as row-major" in done.stderr
    report = json.loads(done.stdout)
    assert sorted(tuning["spec"]["m"] for tuning in report["tuned"]) == [8, 32, 48]
    kernels = {candidate["kernel"] for tuning in report["tuned"] for candidate in tuning["candidates"]}
    assert {"id=20 tile=15 stages=28", "id=21 tile=15 stages=28", "id=9999 tile=15 splitk=2 reduction=2"} <= kernels
    reasons = {row["spec"]["m"]: row["reason"] for row in report["rows_unused"]}
    assert "cublasGemmEx" in reasons[8]
    assert "cublaslt: " in reasons[48]


def test_a_quick_tuning_keeps_a_thorough_ones_winner(scripted):
    unigemm.tune(SPEC, device="cpu", thorough=True)
    assert unigemm.tune(SPEC, device="cpu").best.kernel == "rare"


def test_tuning_a_slower_backend_serves_only_calls_that_pin_it(scripted):
    unigemm.tune(SPEC, device="cpu")
    assert unigemm.tune(SPEC, device="cpu", backend="reference").best.backend == "reference"
    assert unigemm.plan(SPEC.random()).kernel == "modest"
    assert unigemm.plan(SPEC.random(), backend="reference").tuned
    assert "with backend=reference, as tuned: numpy float32" in str(unigemm.explain(SPEC, device="cpu"))


def test_a_winner_is_checked_on_every_element(scripted, monkeypatch):
    monkeypatch.setitem(KERNELS, "sly", (0.2, 1.0))
    tuning = unigemm.tune(GemmSpec(100, 100, 28), device="cpu")
    assert tuning.best.kernel == "modest"
    assert "100 of 10,000" in next(x.rejected for x in tuning.candidates if x.kernel == "sly")


def test_a_candidate_that_raises_while_it_is_timed_is_rejected_alone(scripted, monkeypatch):
    clock = contest.time_in_turns

    def failing(rivals, *rest):
        return 1 // 0 if any(key[1] == "modest" for key in rivals) else clock(rivals, *rest)

    monkeypatch.setattr(contest, "time_in_turns", failing)
    tuning = unigemm.tune(SPEC, device="cpu")
    assert tuning.best.kernel == "boastful"
    assert "ZeroDivisionError" in next(x.rejected for x in tuning.candidates if x.kernel == "modest")


def test_an_export_has_the_winners_that_could_not_be_saved(scripted, cache):
    cache.write_text("a file in the folder's place")
    with pytest.warns(KernelWarning, match="not saved"):
        unigemm.tune(SPEC, device="cpu")
    assert [winner["kernel"] for winner in json.loads(store.export())["winners"]] == ["modest"]


def test_tuning_a_backend_again_keeps_its_win_for_neighbours(scripted, monkeypatch):
    monkeypatch.setitem(KERNELS, "boastful", (1e5, 9.0))
    for name in ("wrong", "lazy", "broken"):
        monkeypatch.delitem(KERNELS, name)
    monkeypatch.setitem(KERNELS, "modest", (1e4, 3.0))
    assert unigemm.plan(GemmSpec(30, 24, 28).random()).backend == "reference"
    for _ in range(2):
        unigemm.tune(SPEC, device="cpu", backend="several")
        assert unigemm.plan(GemmSpec(30, 24, 28).random()).kernel == "modest"
