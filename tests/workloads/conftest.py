import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from unigemm.cli import main


class Printed(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["unigemm", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = Printed(*capsys.readouterr())
        assert stop.value.code == status, printed
        return printed

    return command


@pytest.fixture
def listing(cli):
    """What `unigemm workload --json` prints for a file with some content, in the file's order."""

    def read(content, flags="", status=0):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        Path("source").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli(f"workload source --json --sort source {flags}", status)

    return read
