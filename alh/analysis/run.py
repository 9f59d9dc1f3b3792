"""What all the checks of one run share: its policy, its findings so far, and the totals that several need."""

from dataclasses import dataclass

from alh.analysis.failures import Failures
from alh.analysis.fleet import Departure, Fleet, Interval, Restart
from alh.analysis.journal import Journal
from alh.analysis.policy import Policy
from alh.analysis.samples import Sample
from alh.analysis.sentinels import Sentinels
from alh.analysis.tally import Tally
from alh.analysis.verdict import Signal
from alh.analysis.versus import Versus
from alh.records import Record

_RECENT_SHARE = 0.75  # of the run; an older sweep says too little about its end


@dataclass(frozen=True)
class ColdCache:
    """The server that takes the traffic restarted, or its cache was reset."""


Observation = Record | Interval | Restart | Departure | ColdCache


class Run:
    def __init__(self, policy: Policy, origin: float) -> None:
        self.policy = policy
        self.origin = origin  # in epoch seconds; every `_s` time counts from it
        self.journal = Journal(policy)
        self.tally = Tally()
        self.samples: dict[Signal, Sample] = {}  # of the tick that is being judged
        self.fleet = Fleet(self.journal)
        self.sentinels = Sentinels(policy, self.journal)
        self.answers = Failures(Signal.OUTPUT, policy, self.journal)
        self.versus: Versus | None = None
        self.is_soak = False  # alh sends the traffic, whose responses say more than any blend of counters
        self.counts_unusable = False

    @property
    def watches_metrics(self) -> bool:
        return not self.is_soak and bool(self.fleet.engines or self.fleet.failed_scrapes)

    def sentinel_bound(self, name: str, now_s: float) -> float | None:
        return self.sentinels.ruled_out(name, _RECENT_SHARE * now_s)

    def hot_types(self, now_s: float) -> list[str]:
        """In a soak the workload says which types are hot: those that every sweep covers."""
        busiest = self.tally.hot_types()
        swept = [name for name in busiest if self.sentinel_bound(name, now_s)]
        return swept if 2 * len(swept) > len(busiest) else busiest
