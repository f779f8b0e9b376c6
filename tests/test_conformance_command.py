"""The conformance matrix catches each kind of fault, survives it, and reports it."""

import concurrent.futures
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from select import select as wait_for
from xml.etree import ElementTree

import faulty_backend
import pytest

from unigemm.conformance.catalogue import all_cases, select
from unigemm.conformance.checks import Request, run_case
from unigemm.conformance.results import Cell, Column, read_json
from unigemm.conformance.suite import conformance_test
from unigemm.device import HOST
from unigemm.dtypes import FOUR_BIT, OPERANDS, RESULTS
from unigemm.errors import InvalidProblem

TESTS = Path(__file__).parent
TWO_CASES = "--case dtypes/f32/integers --case dtypes/f16/integers --backend faulty --device cpu"


@pytest.fixture
def cell(install, monkeypatch):
    install(faulty_backend, "faulty")

    def run(fault, name, **options):
        monkeypatch.setenv("FAULT", fault)
        return run_case(all_cases()[name], Request("faulty", HOST, **options))

    return run


@pytest.fixture
def command(tmp_path):
    """Runs a command line where the faulty backend is installed."""
    about = tmp_path / "faulty-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[unigemm]\nfaulty = faulty_backend\n")
    path = os.pathsep.join([str(tmp_path), str(TESTS), os.environ.get("PYTHONPATH", "")])

    def run(fault, line, status):
        environment = os.environ | {"PYTHONPATH": path, "FAULT": fault}
        words = [sys.executable, "-m", *shlex.split(line)]
        done = subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == status, done
        return done.stderr if status == 2 else done.stdout

    return run


@pytest.mark.parametrize(
    ("fault", "name", "reason"),
    [
        ("unwritten", "dtypes/f32/normal", "unwritten row 23: every wrong element holds nan"),
        ("unwritten", "dtypes/int8/integers", "unwritten row 23"),
        ("unwritten", "field-reports/very-wide", "9,530,399 of 38,121,596 elements are unwritten"),
        ("overrun", "dtypes/f16/integers", "outside the result, 2304 bytes"),
        ("gap", "strides/f32/padded", "outside the result, 128 bytes"),
        ("input", "strides/f32/padded", "changed its input a"),
        ("reads-d", "dtypes/f32/integers", "out of bounds"),
        ("clears-c", "in-place/f32/aligned", "out of bounds"),
        ("lost-term", "field-reports/tf32-keeps-alpha", "is 129, not 131"),
        ("raise", "dtypes/f32/integers", "RuntimeError"),
    ],
)
def test_a_fault_fails_its_case(cell, fault, name, reason):
    found = cell(fault, name)
    assert (found.status, found.kernels) == ("failed", ["kernel 0"])
    assert reason in found.reason


def test_exact_cases_catch_one_lost_term_in_every_dtype(cell):
    cases = [case for case in select(["dtypes", "result-dtypes", "sizes/*/long"]) if case.data == "integers"]
    assert {case.spec.b.dtype for case in cases} == {*OPERANDS, *FOUR_BIT}
    assert {case.spec.d.dtype for case in cases} == set(RESULTS)
    assert [case.name for case in cases if cell("lost-term", case.name).status != "failed"] == []


def test_all_algos_tries_more_than_the_first(cell):
    assert cell("second-algo", "dtypes/f32/integers").status == "native"
    found = cell("second-algo", "dtypes/f32/integers", all_algos=True)
    assert (found.status, found.kernels) == ("failed", ["kernel 1"])


def test_properties_and_refusals_are_reported_but_do_not_fail(cell):
    found = cell("jitter", "dtypes/f32/normal")
    assert (found.status, found.repeatable) == ("native", False)
    assert cell("jitter", "batch-invariance/f32").batch_invariant is False
    assert cell("no-int8", "dtypes/f64/integers").status == "unsupported"
    assert "only float32 sums" in cell("no-int8", "dtypes/f64/normal").reason


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("crash", "it crashed with SIGSEGV"), ("hang", "it hung, and was ended after 3 s"), ("offers", "in the hook")],
)
def test_the_run_goes_on_after_a_crash_or_a_hang(command, fault, reason):
    (column,) = json.loads(command(fault, f"unigemm conformance {TWO_CASES} --jobs 1 --timeout 3 --json", 1))["columns"]
    assert [cell["status"] for cell in column["cells"]] == ["failed", "native"]
    assert reason in column["cells"][0]["reason"]


def test_a_failure_comes_with_a_command_that_repeats_it(command):
    printed = command("second-algo", f"unigemm conformance {TWO_CASES} --all-algos", 1)
    first, _ = re.findall(r"unigemm conformance .*", printed)
    assert first.endswith("--case dtypes/f32/integers --backend faulty --device cpu --algo 'kernel 1'")
    assert command("second-algo", first, 1).endswith("\n0 passed, 1 failed\n")
    assert command("none", f"unigemm conformance {TWO_CASES}", 0).endswith("\n2 passed, 0 failed\n")


def test_reports_keep_a_backends_text_as_text(command, tmp_path):
    saved = command("raise", f"unigemm conformance {TWO_CASES} --json", 1)
    (tmp_path / "run.json").write_text(saved, "utf-8-sig", newline="\r\n")
    shown = command("", "unigemm conformance --from run.json --junit run.xml --html run.html --markdown run.md", 1)
    assert "[bold]" in shown
    assert "\x1b" not in shown
    suite = ElementTree.parse(tmp_path / "run.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    assert "<script>" in suite.find("testcase/failure").get("message")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "| dtypes | 2 failed |" in (tmp_path / "run.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--case nothing", "the groups are dtypes"),
        ("--backend blis", "backend is 'blis'"),
        ("--from faulty-1.dist-info/METADATA", "is not the output of"),
        ("--html absent/run.html", "cannot be written"),
        ("--backend cublaslt --device cpu", "nothing was checked"),
    ],
)
def test_bad_command_line(command, flags, message):
    assert message in command("none", f"unigemm conformance {flags}", 2)


def test_format_1_stays_readable(tmp_path):
    cell = {"case": "dtypes/x", "status": "lowered", "kernels": ("k",), "steps": ("s",), "repeatable": True}
    column = {"backend": "triton", "device": "hip:0", "arch": "gfx942", "simulated": True, "cells": [cell]}
    (tmp_path / "run.json").write_text(json.dumps({"unigemm_conformance": 1, "columns": [column]}))
    (read,) = read_json(tmp_path / "run.json")
    assert read == Column("triton", "hip:0", arch="gfx942", simulated=True, cells=[Cell(**cell)])
    assert read.title == "triton on simulated gfx942"


def test_the_support_table_covers_todays_cases():
    rows = re.findall(r"^\| ([\w-]+) \| ([^|]+) \|", (TESTS.parent / "docs" / "support.md").read_text(), re.MULTILINE)
    counted = {group: sum(map(int, re.findall(r"\d+", cells))) for group, cells in rows}
    assert all(counted[case.group] == len(select([case.group])) for case in {c.group: c for c in select()}.values())


def test_a_second_launch_that_differs_is_judged_too(cell, monkeypatch):
    monkeypatch.setattr(faulty_backend, "launches", itertools.count())
    assert "at its second launch" in cell("every-other", "dtypes/f32/integers").reason


def test_passing_only_refusals_and_empty_products_is_not_a_pass(command):
    effortless = " ".join(f"--case {case.name}" for case in all_cases().values() if not case.spec.d.size)
    line = f"unigemm conformance --backend faulty --device cpu --jobs 0 {effortless}"
    command("one-row", line, 0)
    assert "nothing was checked" in command("one-row", f"{line} --case dtypes/f32/integers", 2)


def test_the_suite_fails_for_a_backend_that_takes_nothing(install, monkeypatch):
    install(faulty_backend, "faulty")
    monkeypatch.setenv("FAULT", "idle")
    test = conformance_test("faulty", cases="dtypes/f32/integers")
    (case,) = test.pytestmark[0].args[1]
    with pytest.raises(pytest.fail.Exception, match="takes no case on cpu: it takes little"):
        test(case)


def test_a_crash_is_repeated_with_the_flags_that_it_ran_under(command):
    shown = command("crash", f"unigemm conformance {TWO_CASES} --all-algos --timeout 50", 1)
    assert "--device cpu --all-algos --timeout 50" in shown
    assert Column("broken", None).command(Cell("plugin/loads", "failed")) == "unigemm info"


def test_a_hung_worker_ends_with_a_killed_command(command, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(command, "hang", f"unigemm conformance {TWO_CASES} --jobs 1 --timeout 60", -signal.SIGKILL)
        while not ((tmp_path / "hung").exists() and (worker := (tmp_path / "hung").read_text())):
            time.sleep(0.05)
        handle = os.pidfd_open(int(worker))
        os.kill(int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1]), signal.SIGKILL)
    assert wait_for([handle], [], [], 30)[0]
    os.close(handle)


@pytest.mark.parametrize("damage", [{"reason": 5}, {"kernels": "one"}, {"repeatable": "yes"}, {"seconds": None}])
def test_a_saved_cell_of_the_wrong_type_is_refused(tmp_path, damage):
    cells = [{"case": "a/b", "status": "native"} | damage]
    run = {"unigemm_conformance": 1, "columns": [{"backend": "x", "device": "cpu", "cells": cells}]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(InvalidProblem, match=next(iter(damage))):
        read_json(tmp_path / "run.json")


def test_flags_that_would_be_ignored_are_refused_or_obeyed(command):
    assert "whole files" in command("", "unigemm conformance --from run.json --backend faulty", 2)
    assert json.loads(command("", "unigemm conformance --list --json", 0)).keys() == all_cases().keys()
