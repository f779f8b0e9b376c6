"""Asks hipBLASLt's heuristic for its algorithms, and launches them."""

import functools
from collections.abc import Sequence

from unigemm import Offer
from unigemm.blas import BlasCall
from unigemm.device import Device
from unigemm.hookspec import Launch
from unigemm_hipblaslt.handles import handles_of
from unigemm_hipblaslt.matmul import Algorithm, Matmul
from unigemm_hipblaslt.pieces import pieces

_CANDIDATES = 4


def library_offers(call: BlasCall, compute: str, device: Device, time_us: float) -> list[Offer]:
    """The heuristic's candidates, in its order."""
    cut = pieces(call.first() if call.needs_loop else call)
    matmuls = {part: Matmul(part, compute) for part in {piece.call for piece in cut}}
    handle = handles_of(device).for_stream(0)
    candidates = {part: matmul.algorithms(handle, _CANDIDATES) for part, matmul in matmuls.items()}
    offers = []
    for rank in range(min(map(len, candidates.values()))):
        launches = [(matmuls[part], candidates[part][rank], offsets) for part, offsets in cut]
        name = f"solution={launches[0][1].index}" + (f" in {len(cut)} pieces" if len(cut) > 1 else "")
        workspace_bytes = max(algorithm.workspace_bytes for _, algorithm, _ in launches)
        build = functools.partial(_launcher, call, launches, device)
        offers.append(Offer(name, time_us * (1 + rank / 100), build, workspace_bytes))
    return offers


def _launcher(call: BlasCall, launches: Sequence[tuple[Matmul, Algorithm, dict[int, int]]], device: Device) -> Launch:
    handle_for = handles_of(device).for_stream

    def launch(pointers: Sequence[int], stream: int) -> None:
        handle = handle_for(stream)
        for matmul, algorithm, offsets in launches:
            moved = [pointer + offsets.get(slot, 0) for slot, pointer in enumerate(pointers)] if offsets else pointers
            matmul.launch(handle, algorithm, moved, stream)

    return call.one_by_one(launch) if call.needs_loop else launch
