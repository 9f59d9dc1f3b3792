"""Acceptance length: each type's traffic, its sentinels, each engine's counters, and drafts that stop."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from alh.analysis.checks.check import Check
from alh.analysis.checks.drafting import Drafting, poor_levels, steps_have_drafts
from alh.analysis.checks.step_oracle import StepOracle
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.run import ColdCache, Observation, Run
from alh.analysis.stats import measures
from alh.analysis.trend.engine_trends import EngineTrends
from alh.analysis.trend.schedule import ScanSchedule
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.fleet import Departure, Engine, Interval
from alh.analysis.windows.presence import Presence
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.batch import Bools
from alh.model.records import MIXED_TRAFFIC, Event, EventKind, RequestRecord
from alh.model.verdict import Coverage, Evidence, Shape, Signal

_STEPS_IN_A_READING = 200  # several answers' worth
_LONG_ANSWER_TOKENS = 16  # n-gram drafting may find no match in a shorter one
_LEAST_UNDRAFTED_TOKENS = 2000  # n-gram drafting may find no match in fewer
_COUNTS_REMAINING = 0.6  # so that one silent replica of two shows
_USELESS_BOUND = 0.6  # such a loss is a collapse
_NEVER_DRAFTS = "is set to speculate and made no draft in {:,.0f} tokens, so its acceptance length is 1.00."
_REAL_PROMPTS_NOTE = (
    "Real prompts' acceptance length moves with their mix, so only a collapse alerts in their traffic; "
    "sentinels are watched for a smaller loss."
)
_MIXED_NOTE = (
    f"The prompts of {MIXED_TRAFFIC} are of no one kind, so only a collapse of acceptance length alerts in "
    "its traffic. To follow it closely, give the rows a `category`, or the requests of a proxy a type."
)


class AcceptanceLength(Check):
    signal = Signal.ACCEPTANCE_LENGTH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trend = Trend(measures.acceptance_length(run.policy), run.policy, run.finding_log)
        self._engines = EngineTrends(run, measures.blended_acceptance_length(run.policy), _STEPS_IN_A_READING)
        self._drafting: dict[str, Drafting] = {}
        self._counts, self._drafts = Presence(_COUNTS_REMAINING), Presence()
        self._undrafted_tokens = 0.0
        self._counted_by_engine = self._doubts_estimate = False
        self._level_schedule = ScanSchedule()
        self._healed_at_s = -math.inf
        self._report_level = partial(self._report, onset_s=0.0, shape=Shape.LEVEL, current=1.0)
        self._oracle = StepOracle(run)

    def add(self, tick: Tick) -> None:
        run, r = self._run, tick.requests
        if run.counts_unusable:
            return
        if self._policy.sentinels_only:
            self._finding_log.note(_REAL_PROMPTS_NOTE)
        elif MIXED_TRAFFIC in tick.names:
            self._finding_log.note(_MIXED_NOTE)
        if (sample := run.samples.get(self.signal)) and tick.start_s > self._healed_at_s:
            self._trend.add(tick, sample)
        for finding in self._oracle.add(tick):
            self._finding_log.report(finding)
        has_counts = (r.spec_steps >= 0) & (r.accepted_tokens >= 0)
        self._counts.add(tick, tick.ok & ~(r.output_tokens <= 2), has_counts)
        self._follow_drafts(tick, tick.ok & has_counts & ~(r.output_tokens < _LONG_ANSWER_TOKENS))
        if self._level_schedule.is_due(tick, len(tick.codes)):
            self._judge_levels(tick.end_s)

    def take(self, seen: Observation, now_s: float) -> None:
        self._engines.follow_engines(seen, now_s)
        match seen:
            case RequestRecord():
                for finding in self._oracle.take(seen, now_s):
                    self._finding_log.report(finding)
            case Interval():
                self._take_interval(seen, now_s)
            case Departure():
                self._drafting.pop(seen.engine.name, None)
            case ColdCache():
                self._finding_log.resolve((self.signal, None, None, Evidence.ENGINE), now_s)
                self._trend.reset(now_s)
                self._forget_damage(now_s)
            case Event(kind=EventKind.KV_DAMAGED):
                message = seen.message or "Cached KV blocks changed."
                self._report(now_s, message, Evidence.ENGINE, onset_s=now_s, cache_damaged=True)
            case Event(kind=EventKind.COUNTS_UNUSABLE):
                self._finding_log.note(
                    seen.message or "The estimated acceptance counts disagree with the server's counters."
                )
                self._withdraw()

    def _forget_damage(self, now_s: float) -> None:
        """Sentinels soon resolve such an alert, and the traffic from before the reset would raise it again."""
        for finding in self._finding_log.about(self.signal) if self._finding_log.resolves else ():
            if finding.cache_damaged and finding.prompt_type:
                self._trend.forget(finding.prompt_type, finding.onset_s or 0.0)
                self._healed_at_s = now_s

    def _follow_drafts(self, tick: Tick, counted: Bools) -> None:
        r, tally = tick.requests, self._run.tally
        self._drafts.add(tick, counted, r.spec_steps > 0)
        self._undrafted_tokens += float(np.nansum(r.output_tokens[counted & (r.spec_steps == 0)]))
        self._counted_by_engine |= bool((r.engine_started_at[counted] > 0).any())
        for gap in self._drafts.open_gaps():
            self._report(
                tick.end_s,
                f"{gap.prompt_type or 'All traffic'}: no request has had a draft since about "
                f"{format_duration(gap.since_s)}, so acceptance length is 1.00.",
                Evidence.TRAFFIC,
                onset_s=gap.since_s,
                prompt_type=gap.prompt_type,
                baseline=tally.acceptance_length(gap.prompt_type),
                current=1.0,
            )

    def _judge_levels(self, now_s: float) -> None:
        run, tally = self._run, self._run.tally
        poor = list(poor_levels(tally, untouched=not self._finding_log.about(self.signal)))
        # An estimate from chunks shows a step with no draft as a draft that was rejected.
        self._doubts_estimate = bool(
            poor and tally[Sum.ESTIMATED] and not steps_have_drafts(run.fleet.totals)
        )
        for name, baseline, current, message in () if self._doubts_estimate else poor:
            self._report_level(
                now_s, message, Evidence.TRAFFIC, prompt_type=name, baseline=baseline, current=current
            )
        # Only a server that is set to speculate puts counts in its responses. A log's writer may fill in zeros.
        if run.is_soak and not tally[Sum.DRAFTED] and self._undrafted_tokens >= _LEAST_UNDRAFTED_TOKENS:
            message = f"The server {_NEVER_DRAFTS.format(self._undrafted_tokens)}"
            self._report_level(now_s, message, Evidence.TRAFFIC)

    def _take_interval(self, interval: Interval, now_s: float) -> None:
        engine, accepted = interval.engine, interval.rises.get("accepted_tokens")
        drafting = self._drafting.setdefault(engine.name, Drafting(now_s))
        steps = drafting.add(interval, now_s)
        length = drafting.acceptance_length
        if drafting.has_stopped and length is None:
            message = f"{engine.title} {_NEVER_DRAFTS.format(drafting.undrafted_tokens)}"
            self._report_level(now_s, message, Evidence.METRICS, source=engine.name)
        elif drafting.has_stopped:
            self._report(
                now_s,
                f"{engine.title}: drafts stopped at about {format_duration(drafting.drafted_at_s)} while tokens "
                f"went on, so acceptance length fell from {length:.2f} to 1.00.",
                Evidence.METRICS,
                onset_s=drafting.drafted_at_s,
                source=engine.name,
                baseline=length,
                current=1.0,
            )
        if self._run.is_soak:
            return
        self._engines.add(interval, None if accepted is None or steps is None else steps + accepted, steps)
        if (
            interval.span
            and length
            and drafting.steps >= measures.LEAST_STEPS
            and length < measures.USELESS_LENGTH
        ):
            message = f"{engine.title}: {measures.describe_useless(length)}"
            self._report_level(now_s, message, Evidence.METRICS, source=engine.name, current=length)

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        run = self._run
        if not run.counts_unusable:
            self._judge_levels(now_s)
            self._trend.finish(now_s, run.hot_types())
        self._engines.finish(now_s)
        if run.tally[Sum.ESTIMATED] and not run.counts_unusable:
            self._finding_log.note(
                "Acceptance length is an estimate from stream chunks, and reads a few percent low, or far lower "
                f"with n-gram drafts. For exact counts, {run.counts_advice}."
            )
        if reason := self._why_counts_are_useless():
            yield unchecked(self.signal, f"Acceptance length could not be judged: {reason}.")
            return
        yield from self._doubts(self._trend, self._counts, "speculation counts")
        if run.tally[Sum.SENT]:
            yield from self._traffic_coverage(now_s)
        if run.watches_metrics:
            yield from map(self._engine_coverage, run.fleet.engines.values())
            yield from (self._line_coverage(name, now_s) for name in run.sentinels.names)

    def _why_counts_are_useless(self) -> str | None:
        run, drafted = self._run, self._run.tally[Sum.DRAFTED]
        if run.counts_unusable:
            return f"its estimate disagrees with the server's counters; {run.counts_advice}"
        if self._doubts_estimate:
            return (
                "its estimate is far too low, but the server's counters do not show that every step had a "
                f"draft; {run.counts_advice}"
            )
        if run.is_soak and run.fleet.totals.get("spec_steps") and not drafted:
            return f"the server speculates, but no response had counts; {run.counts_advice}"
        if self._counted_by_engine and not drafted:
            return "the engine counts drafts, and made none; check its speculative configuration"
        if (
            self._policy.sentinels_only
            and drafted
            and run.sentinels.were_sent
            and not run.sentinels.were_compared
        ):
            return (
                "it rests on sentinels, and too few of them were answered; see the notes, and run for longer"
            )
        if run.baseline_check and run.baseline_check.lacks(self.signal):
            return (
                "the baseline run has one, and this run has too little to compare; check that it speculates"
            )
        return None

    def _traffic_coverage(self, now_s: float) -> Iterator[Coverage]:
        run = self._run
        if not run.tally[Sum.DRAFTED] and run.fleet.totals.get("spec_steps") and not self._counts.was_seen():
            detail = "The server speculates, but no response had counts, so no type is judged"
            yield unchecked(self.signal, f"{detail}; {run.counts_advice}.")
            return
        if not run.tally[Sum.DRAFTED]:
            yield not_applicable(self.signal, "No request shows speculative decoding.")
            return
        for name in run.hot_types():
            if run.tally.acceptance_length(name) is None:
                yield not_applicable(self.signal, "None of its requests had a draft.", prompt_type=name)
                continue
            by_traffic = self._trend.ruled_out.get(name, math.inf)
            by_sentinels = run.sentinel_bound(name, now_s) or math.inf
            yield self._ruling_out(name, min(by_traffic, by_sentinels), by_sentinels < by_traffic)

    def _engine_coverage(self, engine: Engine) -> Coverage:
        if (
            engine.totals.get("spec_steps") == 0
            and (drafting := self._drafting[engine.name]).undrafted_tokens
        ):
            detail = (
                f"It {_NEVER_DRAFTS.format(drafting.undrafted_tokens)} Check its speculative configuration."
            )
            return unchecked(self.signal, detail, source=engine.name)
        return self._engines.coverage_of(engine, "Its metrics show no speculative decoding.")

    def _line_coverage(self, name: str, now_s: float) -> Coverage:
        before, now = self._run.sentinels.lengths(name)
        if before is None:
            return not_applicable(self.signal, "Its sentinels have no speculation counts.", prompt_type=name)
        if now is None:
            detail = (
                "Its sentinels have a baseline and no reading to compare with it. "
                "Watch for longer, or raise --sentinel-budget."
            )
            return unchecked(self.signal, detail, prompt_type=name)
        return self._ruling_out(name, self._run.sentinel_bound(name, now_s) or math.inf, by_sentinels=True)

    def _ruling_out(self, name: str, loss: float, by_sentinels: bool) -> Coverage:
        if loss >= _USELESS_BOUND:
            detail = "Only a collapse would have shown in so little."
            return checked(self.signal, detail + self._oracle.coverage, prompt_type=name)
        detail = "By its sentinels." if by_sentinels else "By its traffic."
        return checked(self.signal, detail + self._oracle.coverage, prompt_type=name, smallest_change=loss)
