"""Jobs for worker processes, which must be able to import them."""

import os
import signal
import time
from pathlib import Path


def misbehave(spec, device):
    """m chooses how."""
    if spec.m == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if spec.m == 3:
        raise RuntimeError("no luck")
    if spec.m == 4:
        time.sleep(600)
    return spec.m, device.name


def alone(folder, spec, device):
    """Whether no other job was on the device while this one was."""
    mark = Path(folder, f"busy-{spec.m}")
    mark.touch()
    time.sleep(0.05)
    marks = list(Path(folder).glob("busy-*"))
    mark.unlink()
    return marks == [mark]


def measure_or_die(folder, method, spec, device):
    """Measures, but the first worker to get the problem with 5 rows is killed as it finishes."""
    from unigemm.benching.measuring import measure

    row, mark = measure(method, spec, device), Path(folder, "killed")
    if spec.m == 5 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return row
