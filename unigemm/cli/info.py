"""unigemm info."""

import platform
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import unigemm
from unigemm.cli.flags import JsonFlag, print_json
from unigemm.hookspec import Availability, Refusal
from unigemm.plugins import registry


def _entry(name: str, about: Availability) -> dict[str, Any]:
    reason, remedy = about.missing or (None, None)
    state = {"available": about.missing is None, "reason": reason, "remedy": remedy or None}
    return {"name": name, **state, "versions": dict(about.versions)}


def _survey() -> dict[str, Any]:
    plugins = registry()
    devices = plugins.devices()
    backends = {name: plugins.availability(name) for name in plugins.backends}
    backends |= {name: Availability(missing=why) for name, why in plugins.broken.items()}
    absent = {name: why for name, why in plugins.device_answers().items() if isinstance(why, Refusal)}
    shown = ("model", "arch", "memory_bytes", "simulated")
    return {
        "versions": {"unigemm": unigemm.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("numpy", "ml_dtypes")},
        "devices": [
            {"name": device.name, **{key: getattr(device.hardware, key) for key in shown}} for device in devices
        ],
        "missing_devices": [_entry(name, Availability(missing=why)) for name, why in sorted(absent.items())],
        "backends": [_entry(name, about) for name, about in backends.items()],
    }


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def _state(entry: dict[str, Any]) -> str:
    state = "available" if entry["available"] else f"unavailable: {entry['reason']}"
    return "\n".join(filter(None, [state, entry["remedy"], _versions(entry["versions"])]))


def info(as_json: JsonFlag = False) -> None:
    """Show the devices, the backends and their versions, and how to get what is missing."""
    survey = _survey()
    if as_json:
        print_json(survey)
        return
    devices = [
        (d["name"], f"{d['model']}, {d['arch']}, {d['memory_bytes'] / 2**30:.0f} GiB" + ", simulated" * d["simulated"])
        for d in survey["devices"]
    ]
    sections = {
        "Devices": devices + [(entry["name"], _state(entry)) for entry in survey["missing_devices"]],
        "Backends": [(entry["name"], _state(entry)) for entry in survey["backends"]],
    }
    console = Console(highlight=False)
    console.print(Text(_versions(survey["versions"])))
    for title, rows in sections.items():
        table = Table(title, "", box=None, pad_edge=False)
        table.columns[0].min_width, table.columns[1].overflow = 10, "fold"
        for row in rows:
            table.add_row(*map(Text, row))
        console.print()
        console.print(table)
