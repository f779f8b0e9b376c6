"""Finds plugins and calls their hooks, so that one plugin's failure harms no other."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import pluggy

from unigemm import hookspec
from unigemm.absent import AbsentDevice
from unigemm.device import HOST, Device, Hardware
from unigemm.errors import InvalidProblem, Unsupported, warn
from unigemm.hookspec import Availability, Offer, Refusal, Transforms
from unigemm.spec import GemmSpec


def _listed_offers(answer: Any) -> list[Offer]:
    offers = [answer] if isinstance(answer, Offer) else list(answer)
    for offer in offers:
        if not (isinstance(offer, Offer) and isinstance(offer.kernel, str) and callable(offer.build)):
            raise TypeError(f"{offer!r} is not an Offer(kernel, time_us, build)")
        if not (offer.time_us >= 0 and offer.workspace_bytes >= 0):
            raise ValueError(f"{offer.kernel} has a time or a workspace that is not 0 or more")
    return offers


class Registry:
    """The plugins of this process, and what they have provided."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("unigemm")
        self.manager.add_hookspecs(hookspec)
        self.broken: dict[str, Refusal] = {}
        self.faults: dict[str, Refusal] = {}  # the last exception from each plugin that has raised one
        self._lock = threading.RLock()
        self._devices: dict[str, Any] | None = None
        self._transforms: dict[Device, Transforms | Refusal] = {}

    def load_entry_points(self) -> None:
        """Registers every installed plugin that imports."""
        from importlib.metadata import entry_points

        for entry in entry_points(group="unigemm"):
            try:
                self.manager.register(entry.load(), entry.name)
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = self._failure(entry.name, "loading", error)

    @property
    def backends(self) -> list[str]:
        """The names of the plugins that offer kernels."""
        return sorted(hook.plugin_name for hook in self.manager.hook.unigemm_offers.get_hookimpls())

    def offers(
        self, spec: GemmSpec, device: Device, backend: str | None = None, algo: str | None = None
    ) -> dict[str, list[Offer] | Refusal]:
        """Each backend's answer, or that of `backend` alone. Only those that say they know of groups hear of them."""
        ask = functools.partial(self._ask, "unigemm_offers", read=_listed_offers, spec=spec, device=device, algo=algo)
        if not spec.offsets:
            return ask(backend)
        answers: dict[str, list[Offer] | Refusal] = {}
        for name in self.backends if backend is None else [backend]:
            knows = getattr(self.manager.get_plugin(name), "TAKES_OFFSETS", False)
            answers |= ask(name) if knows else {name: Refusal("it has no grouped kernel")}
        return answers

    def check_backend(self, backend: object) -> None:
        """Refuses a `backend=` argument that is neither None nor a backend's name."""
        if backend is not None and backend not in self.backends:
            broken = "".join(f"; {name}: {why}" for name, why in self.broken.items())
            raise InvalidProblem(f"backend is {backend!r}; use one of {', '.join(self.backends)}{broken}")

    def availability(self, backend: str, devices: list[Device] | None = None) -> Availability:
        """What a backend says of itself on these devices, or on all, if it says anything."""
        tell = getattr(self.manager.get_plugin(backend), "availability", None)
        try:
            return tell(devices or self.devices()) if tell else Availability()
        except Exception as error:
            return Availability(missing=self._failure(backend, "availability", error))

    def architectures(self) -> dict[str, Hardware]:
        """A typical card of each architecture that some plugin knows."""
        known: dict[str, Hardware] = {}
        for name, plugin in self.manager.list_name_plugin():
            try:
                known |= {card.arch: card for card in getattr(plugin, "architectures", tuple)()}
            except Exception as error:
                self._failure(name, "architectures", error)
        return known

    def device_answers(self) -> dict[str, Any]:
        """Each device plugin's devices, or its refusal."""
        with self._lock:
            if self._devices is None:
                self._devices = self._ask("unigemm_devices", None, list)
            return self._devices

    def devices(self) -> list[Device]:
        """Every device, the CPU last."""
        found = (answer for answer in self.device_answers().values() if not isinstance(answer, Refusal))
        return [*(device for answer in found for device in answer), HOST]

    def transforms(self, device: Device) -> Transforms | Refusal:
        """The transforms for `device`, or why there are none."""
        with self._lock:
            if device not in self._transforms:
                answers = self._ask("unigemm_transforms", None, lambda given: given, device=device)
                given = (answer for answer in answers.values() if not isinstance(answer, Refusal))
                reasons = "; ".join(f"{name}: {answer}" for name, answer in answers.items())
                self._transforms[device] = next(given, Refusal(f"no plugin converts arrays on {device}: {reasons}"))
            return self._transforms[device]

    def _ask(self, hook_name: str, only: str | None, read: Callable[[Any], Any], **arguments: object) -> dict[str, Any]:
        """Each plugin's refusal, or what `read` makes of its answer."""
        answers = {}
        for hook in getattr(self.manager.hook, hook_name).get_hookimpls():
            if only in (None, hook.plugin_name):
                try:
                    answer = hook.function(*(arguments[name] for name in hook.argnames))
                    answer = answer if answer is None or isinstance(answer, Refusal) else read(answer)
                except (Exception, SystemExit) as error:
                    answer = self._failure(hook.plugin_name, hook_name, error)
                answers[hook.plugin_name] = answer or Refusal("it gave nothing, and no reason")
        return answers

    def _failure(self, plugin: str, action: str, error: BaseException) -> Refusal:
        refusal = Refusal(f"{action} failed with {type(error).__name__}: {error}")
        first, self.faults[plugin] = plugin not in self.faults, refusal
        if first:
            warn(f"the unigemm plugin {plugin!r} is passed over: {refusal}")
        return refusal


_first_use = threading.RLock()


@functools.cache
def _load_registry() -> Registry:
    loaded = Registry()
    loaded.load_entry_points()
    return loaded


def registry() -> Registry:
    """The process's registry, loaded on first use."""
    with _first_use:
        return _load_registry()


def devices() -> list[str]:
    """The names of the devices that are present, the GPUs first."""
    return [device.name for device in registry().devices()]


def find_device(name: object) -> Device:
    """The device called "cpu", "cuda:0", "hip:0" and so on. A kind alone means its first device."""
    if isinstance(name, Device):
        return name
    if str(name) == "cpu":
        return HOST
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", str(name))
    if not match:
        raise InvalidProblem(f'device is {name!r}; name one as "cpu", "cuda:0" or "hip:0"')
    for device in registry().devices():
        if (device.kind, device.index) == (match[1], int(match[2] or 0)):
            return device
    answers = registry().device_answers().items()
    reasons = "".join(f"; {plugin}: {answer}" for plugin, answer in answers if isinstance(answer, Refusal))
    raise Unsupported(f"there is no device {name}, only {', '.join(devices())}{reasons}")


def find_architecture(arch: object) -> Device:
    """A stand-in for a card of the architecture called "sm_90", "gfx942" and so on."""
    known = registry().architectures()
    if not (isinstance(arch, str) and arch in known):
        raise InvalidProblem(f"arch is {arch!r}; use one of {', '.join(known)}")
    return AbsentDevice(known[arch])


def transforms_for(device: Device) -> Transforms:
    """The transforms for `device`, which must have some."""
    transforms = registry().transforms(device)
    if isinstance(transforms, Refusal):
        raise Unsupported(str(transforms))
    return transforms
