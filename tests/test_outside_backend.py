"""The example backend, installed as its author would: discovered, dispatched to and checked."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "outside_backend"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    shutil.copytree(EXAMPLE, folder / "source")
    install = "pip", "install", "-q", "--no-deps", "--target", folder / "site", folder / "source"
    subprocess.run([sys.executable, "-m", *install], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), os.environ.get("PYTHONPATH", "")])}
    shutil.copy(EXAMPLE / "test_vecdot.py", folder)
    return lambda line: subprocess.check_output([sys.executable, "-m", *line.split()], env=environment, cwd=folder)


def test_outside_backend(python):
    assert "vecdot" in [entry["name"] for entry in json.loads(python("unigemm info --json"))["backends"]]
    tiny = json.loads(python("unigemm run -m 4 -n 4 -k 4 --dtype float32 --device cpu --json"))
    assert (tiny["backend"], tiny["steps"], tiny["verdict"]) == ("vecdot", [], "passed")
    lowered = json.loads(python("unigemm run -m 16 -n 64 -k 256 --bias --device cpu --backend vecdot --json"))
    assert (lowered["backend"], len(lowered["steps"]), lowered["verdict"]) == ("vecdot", 3, "passed")
    (column,) = json.loads(python("unigemm conformance --backend vecdot --json"))["columns"]
    assert (column["summary"]["failed"], column["summary"]["lowered"] > 300) == (0, True)
    assert b"78 passed" in python("pytest -q test_vecdot.py -k dtypes/")
