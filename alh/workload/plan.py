"""What to send and when. A plan is a pure function of its spec and seed, so a slow server cannot bend it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, repeat
from random import Random
from typing import Protocol

import msgspec

from alh.workload.prompt import Prompt
from alh.workload.spec import Arrivals, Spec
from alh.workload.traces.prefixes import Chain

# From a request's type and number. Only requests of one route are sure to reach one cache, and in order.
Route = Callable[[str, int], int]
_BURSTINESS = 0.25  # gaps then vary twice as much as Poisson's


class Planned(msgspec.Struct, frozen=True):
    number: int  # its place in the plan, and its prompt's `prompt_id`
    offset_s: float | None  # when it is due, from the start of traffic; None in a closed loop
    write: Callable[[], Prompt]  # lazy, so that a shard or a resumed run skips others' requests cheaply
    lane: int | None = None  # the turns of a conversation share one, and stay on one shard and replica
    chain: Chain | None = None  # a trace's blocks
    lost_tokens: int = 0  # of those that are cached, what may still not hit


class Plan(Protocol):
    @property
    def spec(self) -> Spec: ...

    @property
    def seed(self) -> int: ...

    @property
    def type_names(self) -> Sequence[str]:
        """There are `spec.types.count`, and the first `spec.types.hot` are the hot ones."""

    @property
    def type_shares(self) -> Sequence[float]:
        """Of the requests, roughly."""

    @property
    def prefix_tokens(self) -> int:
        """About how much cache it takes to hold every type."""

    @property
    def workload_digest(self) -> str:
        """Equal for plans whose traffic is alike, whatever their seeds."""

    @property
    def prompts_digest(self) -> str:
        """Equal for plans that send the same prompts."""

    def warmups(self) -> Iterator[Prompt]:
        """What to send, one at a time, before the baseline."""

    def requests(self, route: Route | None = None) -> Iterator[Planned]:
        """In order. Endless, except for a trace that is not looped. `route` changes only the expected hits."""

    def sentinels(self, index: int) -> list[Prompt]: ...

    def questions(self, index: int, count: int) -> list[Prompt]:
        """Different greedy questions about one document, so that a fresh twin pays for one prefill only."""


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def offsets_s(arrivals: Arrivals, seed: int) -> Iterator[float | None]:
    """Endless, in seconds from the start of traffic. None in a closed loop, where the answers set the pace."""
    return repeat(None) if arrivals.clients else _due_times_s(arrivals, seed)


def pauses_s(mean_s: float, seed: int, client: int) -> Iterator[float]:
    """A closed-loop client's endless think times."""
    rng = Random(f"{seed}/pauses/{client}")
    while True:
        yield mean_s and mean_s * rng.expovariate(1)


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
