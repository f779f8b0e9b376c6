"""Turns what tuning remembered into a route."""

from collections.abc import Callable

from unigemm.device import Device
from unigemm.errors import warn_once
from unigemm.lowering.search import Route, search
from unigemm.pins import Pin
from unigemm.spec import GemmSpec
from unigemm.tuning import store


def tuned_route(
    spec: GemmSpec, device: Device, backend: str | None, allowed: Callable[[str, str], bool]
) -> Route | None:
    """The route that won for this class of problem, if there is one and it also takes this spec."""
    winner = store.find(spec, device, backend)
    if winner is None or not allowed(winner.backend, winner.kernel):
        return None
    if not winner.changed and winner.spec != spec:
        return None  # the estimates were right for its neighbour, and they know this spec's own sizes
    route = search(spec, device, algo=Pin(winner.backend, winner.kernel, tuple(winner.steps))).best
    if route is None and winner.spec == spec:
        gone = f"{winner.backend} no longer offers {winner.kernel}"
        warn_once(gone, f"{gone}, which was tuned for {spec}, so that runs untuned; tune it again")
    return route
