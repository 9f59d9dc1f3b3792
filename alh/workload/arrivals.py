"""When requests are due. Pacing is a pure function of the seed, so a slow server cannot bend it."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from random import Random

from alh.workload.spec import Stage


def due_times_s(stages: Sequence[Stage], seed: int) -> Iterator[float]:
    """Endless Poisson arrivals through the repeating stages, in seconds from the start."""
    rng = Random(f"{seed}/arrivals")
    stage_start = 0.0
    for stage in cycle(stages):
        # The process has no memory, so each stage can start afresh.
        offset = 0.0
        while stage.rate and (offset := offset + rng.expovariate(stage.rate)) < stage.duration_s:
            yield stage_start + offset
        stage_start += stage.duration_s


def pauses_s(mean_s: float, seed: int, client: int) -> Iterator[float]:
    """A closed-loop client's endless think times."""
    rng = Random(f"{seed}/pauses/{client}")
    while True:
        yield mean_s * rng.expovariate(1)
