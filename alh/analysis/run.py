"""What all the checks of one run share: its policy, its findings so far, and the totals that several need."""

from dataclasses import dataclass

from alh.analysis.baseline import BaselineCheck
from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.judge import SentinelJudge
from alh.analysis.stats.failures import Failures
from alh.analysis.windows.fleet import Departure, Fleet, Interval, Restart
from alh.analysis.windows.meter import Meter
from alh.analysis.windows.samples import Sample
from alh.analysis.windows.tally import Tally
from alh.model.policy import Policy
from alh.model.records import Record
from alh.model.slo import parse_slos
from alh.model.verdict import Signal

_COUNTS_ADVICE = "have the engine give them (vLLM 0.29 or later: --per-request-spec-decode-metrics summary)"
_RECENT_SHARE = 0.75  # of the run; an older sweep says too little about its end
_FAR_BUSIER = 2  # times; with few types, each cold one may be as busy as the last hot one


@dataclass(frozen=True)
class ColdCache:
    """The server that takes the traffic restarted, or its cache was reset."""


Observation = Record | Interval | Restart | Departure | ColdCache


class Run:
    def __init__(self, policy: Policy, origin: float, is_soak: bool) -> None:
        self.policy = policy
        self.origin = origin  # in epoch seconds; every `_s` time counts from it
        self.finding_log = FindingLog(policy)
        self.tally = Tally()
        self.meter = Meter(parse_slos(policy.slos))
        self.samples: dict[Signal, Sample] = {}  # of the tick that is being judged
        self.fleet = Fleet(self.finding_log)
        self.sentinels = SentinelJudge(policy, self.finding_log)
        self.answers = Failures(Signal.OUTPUT, policy, self.finding_log)
        self.baseline_check: BaselineCheck | None = None
        self.is_soak = is_soak  # alh sends the traffic, whose responses say more than any blend of counters
        self.counts_unusable = False
        self.counts_advice = _COUNTS_ADVICE
        self.front = ""  # why the engines' metrics are not seen, and what to do
        self.hidden: dict[Signal, str] = {}  # the same, of what responses should show
        self.doubts: dict[Signal, str] = {}  # what a log holds and could not give, and what to do

    @property
    def watches_metrics(self) -> bool:
        return not self.is_soak and bool(self.fleet.engines or self.fleet.failed_scrapes)

    def sentinel_bound(self, name: str, now_s: float) -> float | None:
        return self.sentinels.ruled_out(name, _RECENT_SHARE * now_s)

    def hot_types(self) -> list[str]:
        """The busiest. In a soak they are its workload's hot types, and any other that was far busier than one."""
        busiest, sent = self.tally.hot_types(), self.tally.sent
        planned = [name for name in self.sentinels.hot_names if self.is_soak and sent(name)]
        least = min(map(sent, planned), default=0.0)
        return list(
            dict.fromkeys([*planned, *(name for name in busiest if sent(name) > _FAR_BUSIER * least)])
        )
