"""Every judge of one run, and which records each of them gets."""

from collections import deque
from dataclasses import replace

from alh.analysis import levels, measures
from alh.analysis.backlog import Backlog
from alh.analysis.baseline import Baseline
from alh.analysis.counters import Counters
from alh.analysis.failures import Failures
from alh.analysis.fixed_prompts import fixed_prompts
from alh.analysis.incidents import incident
from alh.analysis.journal import Journal
from alh.analysis.policy import Policy
from alh.analysis.readings import Answer
from alh.analysis.refusals import Refusals
from alh.analysis.resets import Resets
from alh.analysis.samples import Sampler
from alh.analysis.schedule import Schedule
from alh.analysis.sentinels import Sentinels
from alh.analysis.stalls import LoggedStalls
from alh.analysis.tally import Sum, Tally
from alh.analysis.ticks import Tick, Ticker
from alh.analysis.trend import Trend
from alh.analysis.verdict import Evidence, Signal
from alh.analysis.versus import Versus
from alh.batch import Batch
from alh.records import (
    ALL_TRAFFIC,
    MIXED_TRAFFIC,
    Event,
    EventKind,
    Pulse,
    Record,
    RequestRecord,
    Role,
    Scrape,
)

_ENOUGH_DUE_HITS = 200
_SENTINELS_ONLY_NOTE = (
    "Only sentinels are watched for a loss of acceptance length, since traffic's moves with its prompts."
)
_MIXED_NOTE = (
    f"The prompts of {MIXED_TRAFFIC} are of no one kind, so only its sentinels are watched for a loss of "
    "acceptance length. To follow its traffic too, give the rows a `category`."
)


class Judges:
    """Traffic is judged a tick at a time; every other record at once, in the order of `observed_at`."""

    def __init__(self, policy: Policy, baseline: Baseline | None, origin: float) -> None:
        self.origin = self.now = origin
        self.journal = journal = Journal(policy)
        self.tally = Tally()
        self.sentinels = Sentinels(policy, journal)
        self.counters = Counters(policy, journal, origin)
        self.errors = Failures(Signal.ERRORS, policy, journal)
        self.answers = Failures(Signal.OUTPUT, policy, journal)
        followed = [
            measures.acceptance_length(policy),
            measures.cache_hit_rate(policy),
            measures.time_to_first_token(policy),
            measures.time_per_step(policy),
        ]
        self.trends = {measure.signal: Trend(measure, policy, journal) for measure in followed}
        self.versus = Versus(baseline, followed, policy, journal) if baseline else None
        self.backlog = Backlog()
        self.counts_unusable = self.doubts_estimate = self.interrupted = self.sent_sentinels = False
        self.missing: list[str] = []  # what the records lack, in sentences
        self._policy = policy
        self._baseline = baseline
        self._ticker = Ticker(origin)
        self._sampler = Sampler()
        self._refusals = Refusals(journal)
        self._unreadable: list[str] = []
        self._expects_hits = False
        self._stalls = LoggedStalls(policy, journal, origin)
        self._resets = Resets(journal, origin)
        self._level_schedule = Schedule()

    def feed(self, batch: Batch) -> None:
        self.now = max(self.now, batch.last_moment)
        requests = batch.requests
        if self._baseline:
            for estimated in set(requests.counts_estimated[requests.spec_steps > 0].tolist()) & {0, 1}:
                self._baseline.check_counts(bool(estimated))
        is_traffic = requests.has_role(Role.TRAFFIC)
        is_unsent = requests.has_role(Role.UNSENT)
        self.backlog.unsent += int(is_unsent.sum())
        rest = requests[~(is_traffic | is_unsent)]
        self.sent_sentinels |= bool(rest.has_role(Role.SENTINEL).any())
        others: list[Record] = [
            *fixed_prompts(rest),
            *batch.scrapes,
            *batch.pulses,
            *batch.events,
        ]
        waiting = deque(sorted(others, key=lambda record: record.observed_at))
        for tick in self._ticker.cut(requests if is_traffic.all() else requests[is_traffic], self.now):
            while waiting and waiting[0].observed_at - self.origin < tick.end_s:
                self._take(waiting.popleft())
            self._take_tick(tick)
        for record in waiting:
            self._take(record)

    def finish(self) -> None:
        """Judge what the last records show. Nothing can be fed afterwards."""
        now_s = self.now - self.origin
        if tick := self._ticker.flush(self.now):
            self._take_tick(tick)
        self.missing += self._unreadable + self._refusals.doubts()
        if self._expects_hits and (due := self.tally[Sum.CACHEABLE_REQUESTS]) < _ENOUGH_DUE_HITS:
            self.journal.note(
                f"Only {due:,.0f} requests were sure to hit the cache, so a cache that stopped "
                "hitting might not show."
            )
        self.sentinels.finish(now_s)
        self._judge_levels(now_s, last=True)
        for trend in self.trends.values():
            trend.finish(now_s)
        if self.versus:
            self.versus.judge(now_s, self.answers)
        self.counters.finish(now_s)

    def _take_tick(self, tick: Tick) -> None:
        if (
            not self.tally[Sum.SENT]
            and tick.names == [ALL_TRAFFIC]
            and not (tick.requests.cacheable_tokens >= 0).any()
        ):
            blend = measures.blended_cache_hit_rate(self._policy)
            self.trends[blend.signal].measure = replace(
                blend, least_sd=self.trends[blend.signal].measure.least_sd
            )
        self.tally.add(tick)
        taken = ~self._refusals.add(tick)
        self.errors.add(tick, taken, taken & ~tick.ok)
        self._expects_hits |= bool((tick.requests.expected_hit_tokens >= 0).any())
        if self._policy.sentinels_only:
            self.journal.note(_SENTINELS_ONLY_NOTE)
        elif MIXED_TRAFFIC in tick.names:
            self.journal.note(_MIXED_NOTE)
        answers = tick.requests.answer_correct
        self.answers.add(tick, tick.ok & (answers >= 0), tick.ok & (answers == 0))
        if not self.counters.has_pulses:
            self._stalls.add(tick)
        if (restarted_s := self._resets.restart_in(tick)) is not None:
            self._reset(restarted_s)
        self._resets.follow(tick)
        samples = self._sampler.samples(tick)
        for signal, trend in self.trends.items():
            if signal in samples and not (signal is Signal.ACCEPTANCE_LENGTH and self._policy.sentinels_only):
                trend.add(tick, samples[signal])
        if self._level_schedule.is_due(tick, len(tick.codes)):
            self._judge_levels(tick.end_s, last=False)
        if self.versus:
            self.versus.add(tick, samples, self.answers)

    def _judge_levels(self, now_s: float, last: bool) -> None:
        totals = self.counters.totals
        if not self.counts_unusable:
            self.doubts_estimate = levels.judge_acceptance(self.tally, totals, self.journal, now_s)
        levels.judge_hits(self.tally, totals, self.journal, now_s, last)

    def _reset(self, at_s: float) -> None:
        self._resets.record(at_s)
        self.journal.resolve((Signal.ACCEPTANCE_LENGTH, None, None, Evidence.ENGINE), at_s)
        self._sampler.forget_cache()
        for trend in self.trends.values():
            trend.reset(at_s)

    def _take(self, record: Record) -> None:
        now_s = record.observed_at - self.origin
        match record:
            case Pulse():
                self.counters.add_pulse(record)
                if not self.sentinels.quiet:
                    self.backlog.add(record)
            case Scrape():
                self.counters.add_scrape(record)
            case Event():
                self._take_event(record, now_s)
            case RequestRecord(sweep=int(sweep), prompt_id=int(prompt)):
                answer = Answer(record.spec_steps or 0, record.accepted_tokens or 0, record.text_crc)
                self.sentinels.add(record.prompt_type, record.role is Role.TWIN, sweep, prompt, answer, now_s)

    def _take_event(self, event: Event, now_s: float) -> None:
        if finding := incident(event, now_s):
            self.journal.report(finding)
        match event.kind:
            case EventKind.TRAFFIC_STARTED | EventKind.TRAFFIC_ENDED:
                self.sentinels.quiet = event.kind is EventKind.TRAFFIC_ENDED
            case EventKind.INTERRUPTED:
                self.interrupted = True
                self.journal.note("The run was interrupted; the verdict covers what was recorded.", "stops")
            case EventKind.RESUMED:
                self.interrupted = False
                self.journal.note(event.message, "stops")
            case EventKind.INCOMPLETE:
                self.missing.append(event.message)
            case EventKind.LOG_UNREADABLE | EventKind.LOG_READABLE:
                self._unreadable = [event.message] if event.kind is EventKind.LOG_UNREADABLE else []
            case EventKind.HUNG:
                self.counters.report_stall(now_s)
            case EventKind.ENGINE_RESTARTED:
                self._resets.starts.expect(event.observed_at)
                self.counters.forget_process_tree(now_s)
                self._reset(now_s)
            case EventKind.CACHE_RESET:
                self._reset(now_s)
            case EventKind.COUNTS_UNUSABLE:
                self._void_acceptance(event.message)
            case EventKind.NOTICE if event.message:
                self.journal.note(event.message)

    def _void_acceptance(self, reason: str) -> None:
        self.counts_unusable = True
        self.sentinels.judges_acceptance = False
        self.journal.note(reason or "The estimated acceptance counts disagree with the server's counters.")
        self.trends.pop(Signal.ACCEPTANCE_LENGTH, None)
        # The time per step was divided by the same counts. From here on it is the time per token.
        step_time = self.trends[Signal.TIME_PER_OUTPUT_TOKEN].measure
        self.trends[step_time.signal] = Trend(step_time, self._policy, self.journal)
        for signal in (Signal.ACCEPTANCE_LENGTH, step_time.signal):
            if self.versus:
                self.versus.drop(signal)
            for finding in self.journal.about(signal):
                if finding.evidence is not Evidence.ENGINE:
                    self.journal.withdraw(finding)
                    self.journal.note(f"Alerts on {signal} were withdrawn: they rested on unusable counts.")
