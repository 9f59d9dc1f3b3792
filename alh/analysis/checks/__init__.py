"""A check for each signal, and the order in which they see a run."""

from collections import deque

from alh.analysis.baseline import Baseline, BaselineCheck
from alh.analysis.checks.acceptance import AcceptanceLength
from alh.analysis.checks.availability import Availability
from alh.analysis.checks.check import Check, Result
from alh.analysis.checks.errors import Errors
from alh.analysis.checks.hits import CacheHits
from alh.analysis.checks.kv_usage import KvUsage
from alh.analysis.checks.latency import TimePerToken, TimeToFirstToken
from alh.analysis.checks.memory import Memory
from alh.analysis.checks.output import Output
from alh.analysis.checks.preemptions import Preemptions
from alh.analysis.checks.resets import Resets
from alh.analysis.checks.slos import Slos
from alh.analysis.checks.stall import Stall
from alh.analysis.completeness import Completeness
from alh.analysis.run import ColdCache, Observation, Run
from alh.analysis.sentinels.fixed_prompts import fixed_prompts
from alh.analysis.sentinels.readings import Answer
from alh.analysis.stats import measures
from alh.analysis.windows.samples import Sampler
from alh.analysis.windows.ticks import Tick, Ticker
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Pulse, Record, RequestRecord, Role, Scrape
from alh.model.verdict import Signal

_CHECKS = (
    AcceptanceLength, CacheHits, TimeToFirstToken, TimePerToken, Errors,
    Stall, Output, Memory, Preemptions, KvUsage, Availability, Slos,
)  # fmt: skip


class Checks:
    """Traffic is judged a tick at a time; every other record at once, in the order of `observed_at`."""

    def __init__(self, policy: Policy, baseline: Baseline | None, origin: float, is_soak: bool) -> None:
        self.now = origin
        self.run = run = Run(policy, origin, is_soak)
        self.completeness = Completeness(run)
        if baseline:
            compared = [
                measures.acceptance_length(policy),
                measures.cache_hit_rate(policy),
                measures.time_to_first_token(policy),
                measures.time_per_step(policy),
            ]
            run.baseline_check = BaselineCheck(baseline, compared, policy, run.finding_log)
            run.doubts |= baseline.doubts
        self._checks: list[Check] = [check(run) for check in _CHECKS]
        self._baseline = baseline
        self._ticker = Ticker(origin)
        self._sampler = Sampler()
        self._resets = Resets(run.finding_log, origin)

    def feed(self, batch: Batch) -> None:
        self.now = max(self.now, batch.last_moment)
        requests = batch.requests
        if self._baseline:
            for estimated in set(requests.counts_estimated[requests.spec_steps > 0].tolist()) & {0, 1}:
                self._baseline.check_counts(bool(estimated))
        is_traffic = requests.has_role(Role.TRAFFIC)
        is_unsent = requests.has_role(Role.UNSENT)
        self.completeness.unsent += int(is_unsent.sum())
        self.run.tally.add_others(rest := requests[~(is_traffic | is_unsent)])
        others: list[Record] = [*fixed_prompts(rest), *batch.scrapes, *batch.pulses, *batch.events]
        waiting = deque(sorted(others, key=lambda record: record.observed_at))
        for tick in self._ticker.cut(requests if is_traffic.all() else requests[is_traffic], self.now):
            while waiting and waiting[0].observed_at - self.run.origin < tick.end_s:
                self._take(waiting.popleft())
            self._add(tick)
        for record in waiting:
            self._take(record)

    def finish(self) -> list[Result]:
        """Judge what the last records show. Nothing can be fed afterwards."""
        run, now_s = self.run, self.now - self.run.origin
        if tick := self._ticker.flush(self.now):
            self._add(tick)
        run.sentinels.finish(now_s)
        if run.baseline_check:
            run.baseline_check.judge(now_s, run.answers)
        return [check.finish(now_s) for check in self._checks]

    def _add(self, tick: Tick) -> None:
        run = self.run
        run.tally.add(tick)
        run.meter.add(tick)
        if (restarted_s := self._resets.restart_in(tick)) is not None:
            self._empty_cache(restarted_s)
        self._resets.follow(tick)
        run.samples = self._sampler.samples(tick)
        for check in self._checks:
            check.add(tick)
        if run.baseline_check:
            run.baseline_check.add(tick, run.samples, run.answers)

    def _take(self, record: Record) -> None:
        run, now_s = self.run, record.observed_at - self.run.origin
        match record:
            case Pulse():
                run.sentinels.loads.add(record.in_flight, engine="alh")
            case Scrape():
                if record.running is not None:
                    run.sentinels.loads.add(record.running, record.source, record.engine)
                for step in run.fleet.add(record, now_s):
                    self._show(step, now_s)
            case Event():
                self._take_event(record, now_s)
            case RequestRecord(role=Role.SENTINEL | Role.TWIN, sweep=int(sweep), prompt_id=int(prompt)):
                run.sentinels.were_sent = True
                if record.error is None:
                    answer = Answer.of(record)
                    run.sentinels.add(
                        record.prompt_type, record.role is Role.TWIN, sweep, prompt, answer, now_s
                    )
        self.completeness.take(record)
        self._show(record, now_s)

    def _take_event(self, event: Event, now_s: float) -> None:
        match event.kind:
            case EventKind.TRAFFIC_STARTED | EventKind.TRAFFIC_ENDED:
                self.run.sentinels.loads.is_quiet = event.kind is EventKind.TRAFFIC_ENDED
                if event.kind is EventKind.TRAFFIC_STARTED:
                    self.run.meter.start_traffic(event.observed_at)
            case EventKind.ENGINE_RESTARTED:
                self._resets.starts.expect(event.observed_at)
                self._empty_cache(now_s)
            case EventKind.CACHE_RESET:
                self._empty_cache(now_s)
            case EventKind.COUNTS_UNUSABLE:
                self.run.counts_unusable = True
                self.run.sentinels.judges_acceptance = False
            case EventKind.FRONT:
                self.run.front = event.message
            case EventKind.COUNTS_HIDDEN:
                self.run.hidden[Signal.ACCEPTANCE_LENGTH] = event.message
            case EventKind.HITS_HIDDEN:
                self.run.hidden[Signal.CACHE_HIT_RATE] = event.message
            case EventKind.DOUBT:
                self.run.doubts[Signal(event.signal)] = event.message
            case EventKind.COUNTS_ADVICE:
                self.run.counts_advice = event.message
            case EventKind.NOTICE if event.message:
                self.run.finding_log.note(event.message)

    def _empty_cache(self, at_s: float) -> None:
        self._resets.record(at_s)
        self._sampler.forget_cache()
        self._show(ColdCache(), at_s)

    def _show(self, seen: Observation, now_s: float) -> None:
        for check in self._checks:
            check.take(seen, now_s)
