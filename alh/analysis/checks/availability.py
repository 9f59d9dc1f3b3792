"""Replicas that are down or keep crashing, and a source that has dried up. An idle server is available."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.finding_log import subject
from alh.analysis.run import Observation, Run
from alh.analysis.windows.fleet import EXTERNAL_TIER, GONE_S, Restart
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.counters import MAX_ENGINES
from alh.model.records import Event, EventKind, Scrape
from alh.model.verdict import Coverage, Evidence, Signal

_CRASHES = 3  # a rollout and its rollback are two
_CRASH_WINDOW_S = 7200.0  # rollouts come further apart
_CALM_GAPS = 3  # times the loop's own period
_LEFT_S = 300.0  # Prometheus takes a series for stale after as long
_LEFT_SCRAPES = 3  # of another replica, so that a pause of alh's own is nobody's departure
_ROLL_CALL_S = 60.0  # it goes through every replica, so not at each scrape
_NO_METRICS = ("HTTP 4", "it has no metrics")  # from a server that is up


@dataclass
class _Replica:
    tried_at_s: deque[float] = field(default_factory=lambda: deque(maxlen=_LEFT_SCRAPES))
    restarts_s: deque[float] = field(default_factory=lambda: deque(maxlen=_CRASHES))
    has_answered: bool = False
    down_since_s: float = math.inf
    error: str = ""

    @property
    def down_s(self) -> float:
        return max(self.tried_at_s[-1] - self.down_since_s, 0.0)

    def is_crash_looping(self, now_s: float, stall_s: float) -> bool:
        if (
            len(self.restarts_s) < _CRASHES
            or (took_s := self.restarts_s[-1] - self.restarts_s[0]) > _CRASH_WINDOW_S
        ):
            return False
        return now_s - self.restarts_s[-1] < max(stall_s, _CALM_GAPS * took_s / (_CRASHES - 1))


class Availability(Check):
    signal = Signal.AVAILABILITY

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._replicas: dict[str, _Replica] = {}
        self._silence: str | None = None  # of a watch's source, in its own words
        self._answered_at_s = -math.inf
        self._relaunched = False  # by alh, which has said why
        self._roll_call_s = 0.0

    def add(self, tick: Tick) -> None:
        if tick.ok.any():
            self._answered_at_s = tick.end_s

    def take(self, seen: Observation, now_s: float) -> None:
        match seen:
            case Scrape():
                self._take_scrape(seen, now_s)
            case Restart(is_certain=True) if not self._relaunched and (
                replica := self._replicas.get(seen.engine.source)
            ):
                if now_s not in replica.restarts_s:  # its data-parallel engines restart together
                    replica.restarts_s.append(now_s)
            case Event(kind=EventKind.ENGINE_RESTARTED | EventKind.RESUMED):
                self._relaunched |= seen.kind is EventKind.ENGINE_RESTARTED
                for each in self._replicas.values():
                    each.down_since_s = math.inf
            case Event(kind=EventKind.SOURCE_QUIET):
                self._silence = seen.message
            case Event(kind=EventKind.SOURCE_DRY):
                self._silence = seen.message
                self._report(now_s, seen.message, Evidence.METRICS, onset_s=now_s)
            case Event(kind=EventKind.SOURCE_BACK):
                self._silence = None
                self._resolve(now_s, Evidence.METRICS)

    def _take_scrape(self, scrape: Scrape, now_s: float) -> None:
        source = scrape.source
        if source not in self._replicas and len(self._replicas) >= MAX_ENGINES:
            return
        replica = self._replicas.setdefault(source, _Replica())
        if now_s not in replica.tried_at_s:
            replica.tried_at_s.append(now_s)
        if scrape.error is None:
            replica.has_answered, replica.down_since_s = True, math.inf
        else:
            replica.error, replica.down_since_s = scrape.error, min(replica.down_since_s, now_s)
        self._judge(source, replica, now_s)
        if now_s >= self._roll_call_s and len(replica.tried_at_s) == _LEFT_SCRAPES:
            self._call_roll(min(replica.tried_at_s[0], now_s - _LEFT_S), now_s)

    def _judge(self, source: str, replica: _Replica, now_s: float) -> None:
        title = source or "The server"
        if replica.down_s >= self._policy.stall_s and not self._only_lacks_metrics(source, replica):
            since = "has not answered for" if replica.has_answered else "has never answered, in"
            message = f"{title} {since} {format_duration(replica.down_s)} ({replica.error})."
            self._report(now_s, message, Evidence.METRICS, onset_s=replica.down_since_s, source=source)
        elif replica.is_crash_looping(now_s, self._policy.stall_s):
            onset_s = replica.restarts_s[0]
            message = f"{title} keeps crashing: it restarted {_CRASHES} times in {format_duration(now_s - onset_s)}."
            self._report(now_s, message, Evidence.METRICS, onset_s=onset_s, source=source)
        elif replica.down_since_s > now_s and (source or self._silence is None):
            self._resolve(now_s, Evidence.METRICS, source)

    def _only_lacks_metrics(self, source: str, replica: _Replica) -> bool:
        """A soak sees for itself that its server is up. Of several workers, only the scrapes tell which."""
        if not self._run.is_soak:
            return False
        if source:
            return replica.error.startswith(_NO_METRICS)
        return not replica.has_answered or self._answered_at_s > replica.down_since_s

    def _call_roll(self, since_s: float, now_s: float) -> None:
        """The alerts of a replica that has left would otherwise stay open for ever."""
        self._roll_call_s = now_s + _ROLL_CALL_S
        for source in [source for source, each in self._replicas.items() if each.tried_at_s[-1] < since_s]:
            self._finding_log.note(f"{source} is no longer among the replicas.")
            self._run.fleet.failing.pop(source, None)
            del self._replicas[source]
        present = {e.name for e in self._run.fleet.engines.values() if now_s - e.seen_at_s < GONE_S}
        for finding in self._finding_log.open_alerts:
            if finding.signal is self.signal:
                has_left = finding.source is not None and finding.source not in self._replicas
            else:
                name = (finding.source or "").removesuffix(EXTERNAL_TIER)
                has_left = name not in present and now_s - finding.alerted_at_s >= GONE_S
            if has_left and finding.evidence is Evidence.METRICS:
                self._finding_log.resolve(subject(finding), now_s)

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        run = self._run
        if run.fleet.failed_scrapes:
            self._finding_log.note(f"Failed readings of /metrics: {run.fleet.failed_scrapes:,}.")
        if self._silence is not None:
            yield unchecked(self.signal, self._silence)
        jumping = {engine.source for engine in run.fleet.engines.values() if engine.jumps}
        for source, replica in self._replicas.items():
            yield self._coverage_of(source, replica, source in jumping)
        if run.is_soak and not self._replicas:
            yield checked(self.signal, "By the soak's own requests.")
        elif not self._replicas:
            yield not_applicable(
                self.signal, "A request log shows only the requests that reached its writer."
            )

    def _coverage_of(self, source: str, replica: _Replica, jumps: bool) -> Coverage:
        is_soak = self._run.is_soak
        if jumps:
            detail = "Its metrics jump between processes, as a load balancer's do, so they were not judged."
            if not is_soak:
                return unchecked(self.signal, f"{detail} Give each replica's own URL.", source=source)
            self._finding_log.note(f"{source or 'The server'}: {detail} Give each worker's as --metrics-url.")
        if replica.down_since_s < math.inf:
            is_up = self._only_lacks_metrics(source, replica)
            if not replica.has_answered and not is_up:
                detail = f"No metrics could be read ({replica.error}); check the address, and that the server is up."
                return unchecked(self.signal, detail, source=source)
            if replica.has_answered and (not is_up or replica.down_s >= self._policy.stall_s):
                detail = f"Its metrics have stopped answering ({replica.error}); check that the server is up."
                return unchecked(self.signal, detail, source=source)
        detail = (
            f"An outage of {format_duration(self._policy.stall_s)}, or a loop of crashes, would have shown."
        )
        return checked(self.signal, detail, source=source)
