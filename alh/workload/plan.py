"""What to send and when. A plan is a pure function of its spec and seed, never of the server's answers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

from alh.workload.prompt import Prompt
from alh.workload.spec import Spec
from alh.workload.traces.prefixes import Chain

# From a request's type and number. Only requests of one route are sure to reach one cache, and in order.
Route = Callable[[str, int], int]


@dataclass(frozen=True, slots=True)
class Planned:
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
