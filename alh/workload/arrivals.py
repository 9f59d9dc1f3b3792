"""When requests are due. Pacing is a pure function of the seed, so a slow server cannot bend it."""

from collections.abc import Iterator
from itertools import cycle, repeat
from random import Random

from alh.workload.spec import Arrivals

_BURSTINESS = 0.25  # gaps then vary twice as much as Poisson's


def offsets_s(arrivals: Arrivals, seed: int) -> Iterator[float | None]:
    """Endless, in seconds from the start of traffic. None in a closed loop, where the answers set the pace."""
    return repeat(None) if arrivals.clients else _due_times_s(arrivals, seed)


def pauses_s(mean_s: float, seed: int, client: int) -> Iterator[float]:
    """A closed-loop client's endless think times."""
    rng = Random(f"{seed}/pauses/{client}")
    while True:
        yield mean_s * rng.expovariate(1)


def _due_times_s(arrivals: Arrivals, seed: int) -> Iterator[float]:
    """Gaps are counted in expected requests and carry over between stages, so every pattern keeps its rate."""
    stages = arrivals.cycle
    cycle_s = sum(stage.duration_s for stage in stages)
    cycle_requests = sum(stage.duration_s * stage.rate for stage in stages)
    gaps = _gaps(arrivals, Random(f"{seed}/arrivals"))
    start_s, ahead = 0.0, next(gaps)
    for stage in cycle(stages):
        empty_cycles, ahead = divmod(ahead, cycle_requests)
        start_s += empty_cycles * cycle_s
        expected = stage.duration_s * stage.rate
        while ahead < expected:
            yield start_s + ahead / stage.rate
            ahead += next(gaps)
        ahead -= expected
        start_s += stage.duration_s


def _gaps(arrivals: Arrivals, rng: Random) -> Iterator[float]:
    """With a mean of 1."""
    if arrivals.pattern == "steady":
        yield 0.5  # so that rounding cannot move a request across a stage's end
        yield from repeat(1.0)
    shape = (arrivals.burstiness or _BURSTINESS) if arrivals.pattern == "bursty" else 1.0
    while True:
        yield rng.gammavariate(shape, 1 / shape)
