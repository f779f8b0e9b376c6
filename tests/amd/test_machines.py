"""The command line on machines with parts of ROCm missing, and with two cards. Each is a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import amdsim
import pytest

SIMULATE = Path(amdsim.__file__).with_name("run")
SMALL_RUN = ("run", "-m", "5", "-n", "40", "-k", "130")

# They do not depend on the card of this process, so one card is enough.
pytestmark = [pytest.mark.simulator, pytest.mark.arch("gfx942")]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def reasons(*python):
    info = json.loads(output_of(*python, "info", "--json"))
    return {entry["name"]: (entry["reason"], entry["remedy"]) for entry in info["missing_devices"] + info["backends"]}


def ran(*command):
    result = json.loads(output_of(*command, "--json"))
    assert result["verdict"] == "passed"
    return result


def test_without_hip_python():
    python = sys.executable, "-c", "import sys; sys.modules['rocm'] = None; from unigemm.cli import main; main()"
    for reason, remedy in map(reasons(*python).get, ("hip", "hipblaslt")):
        assert "cannot be imported" in reason
        assert ".[rocm]" in remedy
    assert ran(*python, *SMALL_RUN)["backend"] == "reference"


def test_hip_python_without_rocm():
    python = sys.executable, "-m", "unigemm"
    found = reasons(*python)
    assert found["hip"][0] == "hip-python finds no HIP runtime"
    assert found["hipblaslt"][0] == "hip-python finds no hipBLASLt"
    assert "install ROCm" in found["hip"][1]
    assert ran(*python, *SMALL_RUN)["backend"] == "reference"


def test_rocm_without_a_card():
    """hipblasLtCreate would end this process."""
    python = SIMULATE, "--devices", "0", "gfx90a", "unigemm"
    found = reasons(*python)
    assert found["hip"][0] == "ROCm finds no AMD GPU: hipErrorNoDevice"
    assert found["hipblaslt"][0] == "there is no HIP device"
    assert ran(*python, *SMALL_RUN)["backend"] == "reference"


def test_a_card_that_hipblaslt_has_no_kernels_for():
    result = ran(SIMULATE, "gfx942", "unigemm", *SMALL_RUN)
    assert result["backend"] == "triton"
    assert result["kernel"].startswith("portable float8_e4m3fnuz")


def test_a_second_card_runs_and_is_labelled_simulated():
    result = ran(SIMULATE, "--devices", "2", "gfx90a", "unigemm", *SMALL_RUN, "--device=hip:1", "--backend=hipblaslt")
    assert result["device"].startswith("hip:1 (simulated gfx90a")
    assert result["time_us"] is result["tflops"] is None


def test_the_simulator_fails_when_it_cannot_be_set_up(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNIGEMM_AMDSIM_DIR", str(tmp_path / "file" / "folder"))
    failed = subprocess.run([SIMULATE, "gfx942", "platform"], capture_output=True, text=True, check=False)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "set-up failed" in failed.stderr
