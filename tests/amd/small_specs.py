"""Random specs that the simulator runs in about a second."""

import itertools
import random

from random_specs import random_spec

MOST_FLOPS = 3e6


def small_spec(number, card):
    """Each architecture gets its own series."""
    rng = random.Random(f"{number} {card.hardware.arch}")
    specs = (random_spec(rng.getrandbits(32)) for _ in itertools.count())
    return next(spec for spec in specs if 0 < spec.flops <= MOST_FLOPS)
