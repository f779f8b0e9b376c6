"""Finds the quickest way to run a spec: a kernel, and the rewrites that it needs."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unigemm.device import Device
from unigemm.hookspec import Offer, Refusal, Step
from unigemm.lowering.batches import fold_batch, merge_batch_axes
from unigemm.lowering.rewrites import REWRITES, Lowered
from unigemm.lowering.stages import Stages
from unigemm.plugins import registry, transforms_for
from unigemm.spec import GemmSpec

_LEAST_LAUNCH_US = 1.0


class Route(NamedTuple):
    """A kernel with its rewrites."""

    backend: str
    offer: Offer
    stages: Stages
    folded: bool
    rivals: Sequence[Offer]  # all that its backend offers after the same rewrites

    @property
    def time_us(self) -> float:
        return self.offer.time_us + self.stages.time_us

    @property
    def steps(self) -> tuple[str, ...]:
        """The rewrites, in the order that they run."""
        transforms = (stage.description for stage in (*self.stages.before, *self.stages.after))
        return *["fold the batch into m"] * self.folded, *transforms

    def build(self, device: Device) -> Step:
        """Compiles and loads all that it launches."""
        with device.current():
            kernel = Step(self.offer.build(), self.offer.workspace_bytes)
            return self.stages.assemble(kernel, lambda: transforms_for(device))


class Search(NamedTuple):
    """What a search found."""

    best: Route | None
    answers: dict[str, list[Offer] | Refusal]  # of each backend, to the spec as it is
    lacked_memory: bool  # whether a route was passed over for the scratch memory that it needs


def search(
    spec: GemmSpec,
    device: Device,
    backend: str | None = None,
    allowed: Callable[[str, str], bool] | None = None,
    most_scratch: float = math.inf,
) -> Search:
    """The route of the lowest estimate, among the (backend, kernel) pairs that are `allowed`.

    Rewrites are tried in the order of their floors, and only while a floor is below the best estimate.
    """
    source = merged = merge_batch_axes(spec)
    while (folded := fold_batch(source)) is not source:
        source = folded
    plugins, hardware = registry(), device.hardware
    most_scratch = min(most_scratch, hardware.memory_bytes - sum(array.nbytes for array in spec.arrays.values()))
    best: Route | None = None
    first_answers, lacked_memory = None, False
    order, root = itertools.count(), Lowered(source)
    queue, seen = [(0.0, next(order), 0, root, Stages(source, root, device))], {root}
    with device.current():
        while queue and (best is None or queue[0][0] < best.time_us):
            _, _, position, lowered, stages = heapq.heappop(queue)
            answers = plugins.offers(merge_batch_axes(lowered.spec), device, backend)
            first_answers = answers if first_answers is None else first_answers
            for name, offers in sorted(answers.items()):
                if isinstance(offers, Refusal):
                    continue
                for offer in offers:
                    route = Route(name, offer, stages, source is not merged, offers)
                    if offer.workspace_bytes + sum(stages.scratch.values()) > max(0, most_scratch):
                        lacked_memory = True
                    elif (best is None or route.time_us < best.time_us) and (
                        not allowed or allowed(name, offer.kernel)
                    ):
                        best = route
            # One more transform cannot pay if the best is already this close to the floor.
            if best and best.time_us <= stages.time_us + hardware.ideal_us(lowered.spec) + 3 * _LEAST_LAUNCH_US:
                continue
            if isinstance(plugins.transforms(device), Refusal):
                continue
            for later, rewrite in enumerate(REWRITES[position:], position + 1):
                for child in rewrite(lowered, hardware):
                    if child not in seen:
                        seen.add(child)
                        needed = Stages(source, child, device)
                        floor = needed.time_us + hardware.ideal_us(child.spec) + _LEAST_LAUNCH_US
                        heapq.heappush(queue, (floor, next(order), later, child, needed))
    return Search(best, first_answers or {}, lacked_memory)
