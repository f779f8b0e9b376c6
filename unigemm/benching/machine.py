"""What a run is measured on."""

import dataclasses
import platform
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import unigemm
from unigemm.benching.results import Machine
from unigemm.benching.torch_rival import TORCH, torch_library
from unigemm.device import Device
from unigemm.plugins import registry

_DRIVER_QUERY = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]


def _driver(device: Device) -> str:
    try:
        if device.kind == "cuda":
            answer = subprocess.run(_DRIVER_QUERY, capture_output=True, text=True, timeout=20, check=True)
            return answer.stdout.partition("\n")[0]
        module = Path("/sys/module/amdgpu/version")  # the driver that comes with Linux has no version of its own
        return module.read_text().strip() if module.exists() else f"of Linux {platform.release()}"
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")


def describe_machine(device: Device) -> Machine:
    """The device, with the versions of all that runs on it."""
    hardware, plugins = device.hardware, registry()
    versions = {"unigemm": unigemm.__version__}
    versions |= {"numpy": version("numpy")} if device.kind == "cpu" else {"driver": _driver(device)}
    if torch_library(device):  # first, so that the backends find the vendor libraries that torch has loaded
        versions[TORCH] = version(TORCH)
    for backend in plugins.backends if device.kind != "cpu" else ():
        if not (about := plugins.availability(backend)).missing:
            versions |= about.versions
    model = f"{_processor()}, {hardware.model}" if device.kind == "cpu" else hardware.model
    rates = hardware.bytes_per_us, dict(hardware.flops_per_us)
    return Machine(device.kind, model, hardware.arch, hardware.simulated, versions, *rates)


def common_machine(machines: Sequence[Machine]) -> Machine:
    """One description of workers that have the same device. Where their versions differ, it lists them all."""
    names = dict.fromkeys(name for machine in machines for name in machine.versions)
    versions = {name: " or ".join(sorted({each.versions.get(name, "none") for each in machines})) for name in names}
    return dataclasses.replace(machines[0], versions=versions, simulated=any(each.simulated for each in machines))
