"""Finds the quickest way to run a spec: a kernel, and the rewrites that it needs."""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unigemm.device import Device
from unigemm.hookspec import Offer, Refusal, Step
from unigemm.lowering import by_group
from unigemm.lowering.batches import fold_batch, merge_batch_axes
from unigemm.lowering.rewrites import REWRITES, Lowered
from unigemm.lowering.stages import Stages
from unigemm.pins import Pin, read_pin
from unigemm.plugins import registry, transforms_for
from unigemm.spec import GemmSpec

_LEAST_LAUNCH_US = 1.0


class Route(NamedTuple):
    """A kernel with its rewrites."""

    backend: str
    offer: Offer
    spec: GemmSpec  # that the kernel gets
    stages: Stages
    folded: bool
    grouped: GemmSpec | None = None  # the product for each of whose groups all this is launched

    @property
    def time_us(self) -> float:
        once_us = self.offer.time_us + self.stages.time_us
        return by_group.total_us(self.grouped, once_us, self.stages.device) if self.grouped else once_us

    @property
    def steps(self) -> tuple[str, ...]:
        """The rewrites, in the order that they run."""
        transforms = (stage.description for stage in (*self.stages.before, *self.stages.after))
        return *["fold the batch into m"] * self.folded, *[by_group.STEP] * bool(self.grouped), *transforms

    def build(self, device: Device) -> Step:
        """Compiles and loads all that it launches."""
        with device.current():
            kernel = Step(self.offer.build(), self.offer.workspace_bytes)
            step = self.stages.assemble(kernel, lambda: transforms_for(device))
            return by_group.assemble(self.grouped, step, device) if self.grouped else step


def step_kinds(steps: Sequence[str]) -> tuple[str, ...]:
    """The steps without their sizes, which change within a class of problem."""
    return tuple(re.sub(r"\d+x\d+", "", step) for step in steps)


class Search(NamedTuple):
    """What a search found."""

    routes: list[Route]  # that it came across, in the order of their estimates
    answers: dict[str, list[Offer] | Refusal]  # of each backend, to the spec as it is
    lacked_memory: bool  # whether a route was passed over for the scratch memory that it needs

    @property
    def best(self) -> Route | None:
        return self.routes[0] if self.routes else None

    @property
    def refusals(self) -> list[str]:
        """Each backend's reason not to take the spec as it is."""
        return [f"{name}: {answer}" for name, answer in self.answers.items() if isinstance(answer, Refusal)]


def search(
    spec: GemmSpec,
    device: Device,
    backend: str | None = None,
    allowed: Callable[[str, str], bool] | None = None,
    *,
    algo: str | Pin | None = None,
    most_scratch: float = math.inf,
    slack: float = 1.0,
) -> Search:
    """The routes of the lowest estimates, among the (backend, kernel) pairs that are `allowed`.

    `algo` asks for one kernel, or for a route with the same `step_kinds`. Rewrites are tried in the order of their
    floors, and only while a floor is below `slack` times the best estimate.
    """
    pin = algo if isinstance(algo, Pin) else read_pin(backend, algo)
    find = functools.partial(_search, device, pin, allowed, most_scratch, slack)
    found = find(spec, None)
    if spec.offsets and not found.routes and not isinstance(registry().transforms(device), Refusal):
        plain = find(by_group.plain_spec(spec), spec)
        answers = found.answers if plain.routes else plain.answers
        return Search(plain.routes, answers, found.lacked_memory or plain.lacked_memory)
    return found


def _search(
    device: Device,
    pin: Pin,
    allowed: Callable[[str, str], bool] | None,
    most_scratch: float,
    slack: float,
    spec: GemmSpec,
    grouped: GemmSpec | None,
) -> Search:
    source = merged = merge_batch_axes(spec)
    while (folded := fold_batch(source)) is not source:
        source = folded
    plugins, hardware = registry(), device.hardware
    room = max(0, min(most_scratch, hardware.memory_bytes - sum(array.nbytes for array in spec.arrays.values())))
    room -= spec.d.nbytes if grouped else 0
    kinds = None if pin.steps is None else step_kinds(pin.steps)
    routes: list[Route] = []
    best_us, first_answers, lacked_memory = math.inf, None, False
    order, root = itertools.count(), Lowered(source)
    queue, seen = [(0.0, next(order), 0, root, Stages(source, root, device))], {root}
    with device.current():
        while queue and queue[0][0] < slack * best_us:
            _, _, position, lowered, stages = heapq.heappop(queue)
            asked = merge_batch_axes(lowered.spec)
            answers = plugins.offers(asked, device, pin.backend, pin.kernel)
            first_answers = answers if first_answers is None else first_answers
            for name, offers in sorted(answers.items()):
                for offer in () if isinstance(offers, Refusal) else offers:
                    route = Route(name, offer, asked, stages, source is not merged, grouped)
                    wanted = pin.kernel in (None, offer.kernel) and (kinds is None or kinds == step_kinds(route.steps))
                    if offer.workspace_bytes + sum(stages.scratch.values()) > room:
                        lacked_memory = True
                    elif wanted and (not allowed or allowed(name, offer.kernel)):
                        routes.append(route)
                        best_us = min(best_us, offer.time_us + stages.time_us)
            # One more transform cannot pay if the best is already this close to the floor.
            settled = slack * best_us <= stages.time_us + hardware.ideal_us(lowered.spec) + 3 * _LEAST_LAUNCH_US
            if settled or isinstance(plugins.transforms(device), Refusal):
                continue
            for later, rewrite in enumerate(REWRITES[position:], position + 1):
                for child in rewrite(lowered, hardware):
                    if child not in seen:
                        seen.add(child)
                        needed = Stages(source, child, device)
                        floor = needed.time_us + hardware.ideal_us(child.spec) + _LEAST_LAUNCH_US
                        heapq.heappush(queue, (floor, next(order), later, child, needed))
    return Search(sorted(routes, key=lambda route: route.time_us), first_answers or {}, lacked_memory)
