"""One engine, as its counters show it. Every rate here is a blend of whatever prompts it was sent."""

import math
from dataclasses import dataclass

from alh.analysis import measures
from alh.analysis.journal import Journal
from alh.analysis.policy import Policy
from alh.analysis.restarts import COUNTERS, restarted_between
from alh.analysis.samples import Sample
from alh.analysis.stalls import stall
from alh.analysis.ticks import Span
from alh.analysis.trend import Trend
from alh.analysis.verdict import Evidence, Finding, Shape, Signal
from alh.records import Scrape

_LONGEST_SPAN_S = 58.0  # just under a multiple of the usual interval, so that jitter does not add a scrape
_SHARE_OF_RUN = 1 / 60


@dataclass
class CounterTotals:
    """How far each of `COUNTERS` has risen. `None` until one is reported."""

    spec_steps: float | None = None
    accepted_tokens: float | None = None
    cache_queried_tokens: float | None = None
    cache_hit_tokens: float | None = None
    output_tokens: float | None = None
    finished_requests: float | None = None
    preemptions: float | None = None
    ttft_sum_s: float | None = None
    ttft_count: float | None = None
    tpot_sum_s: float | None = None
    tpot_count: float | None = None
    prompt_tokens: float | None = None
    external_hit_tokens: float | None = None
    failed_requests: float | None = None
    http_responses: float | None = None
    http_server_errors: float | None = None

    def add(self, rises: dict[str, float]) -> None:
        for name, rise in rises.items():
            setattr(self, name, (getattr(self, name) or 0.0) + rise)


# The counters whose ratio gives each signal, and the rise of the second that makes one reading.
_RATIOS = {
    Signal.PREEMPTIONS: ("preemptions", "finished_requests", 5),
    Signal.ACCEPTANCE_LENGTH: ("accepted_tokens", "spec_steps", 200),
    Signal.CACHE_HIT_RATE: ("cache_hit_tokens", "cache_queried_tokens", 2000),
    Signal.TIME_TO_FIRST_TOKEN: ("ttft_sum_s", "ttft_count", 5),
    Signal.TIME_PER_OUTPUT_TOKEN: ("tpot_sum_s", "tpot_count", 5),
}


class _Ratio:
    """Turns the rises of two counters into readings, none of which rests on a handful of events."""

    def __init__(self, measure: measures.Measure) -> None:
        self._measure = measure
        self._above = self._below = 0.0
        self._readings: list[tuple[float, float]] = []

    def add(self, rises: dict[str, float]) -> None:
        above, below, enough = _RATIOS[self._measure.signal]
        if above not in rises or below not in rises:
            return
        self._above += rises[above]
        self._below += rises[below]
        if self._below >= enough:
            value = self._above / self._below + (self._measure.signal is Signal.ACCEPTANCE_LENGTH)
            self._readings.append((self._measure.level(value), self._below))
            self._above = self._below = 0.0

    def take(self) -> Sample | None:
        readings, self._readings = self._readings, []
        return Sample.untyped(readings) if readings else None


def _rises(before: Scrape, after: Scrape) -> dict[str, float]:
    pairs = ((name, getattr(before, name), getattr(after, name)) for name in COUNTERS)
    return {
        name: new - old for name, old, new in pairs if None not in (old, new) and math.isfinite(new - old)
    }


class Engine:
    def __init__(self, first: Scrape, now_s: float, policy: Policy, journal: Journal) -> None:
        rank = f"engine {first.engine}" if first.engine not in ("", "0") else ""
        self.name = f"{first.source} {rank}".strip()
        self.totals = CounterTotals()
        self.seen_at_s = self._first_s = now_s
        followed = [
            measures.preemptions(policy),
            measures.blended_acceptance_length(policy),
            measures.blended_cache_hit_rate(policy),
            *measures.blended_latencies(policy),
        ]
        self.trends = {measure.signal: Trend(measure, policy, journal, self.name) for measure in followed}
        self._ratios = {measure.signal: _Ratio(measure) for measure in followed}
        self._stall_s = policy.stall_s
        self._journal = journal
        self._last = self._span_start = first
        self._moved_at_s = now_s  # when it last made a token, or had nothing to do

    def add(self, scrape: Scrape, now_s: float, rivals: int) -> dict[str, float] | None:
        """How far each counter rose; None after a restart. `rivals` engines share the false-alarm rate."""
        last, self._last, self.seen_at_s = self._last, scrape, now_s
        if restarted_between(last, scrape):
            self._span_start, self._moved_at_s = scrape, now_s
            for trend in self.trends.values():
                trend.reset(now_s)
            self._journal.note(f"{self.name or 'The engine'} restarted: its counters began again.")
            return None
        self.totals.add(rises := _rises(last, scrape))
        self._watch_progress(last, scrape, now_s)
        for signal in self.trends:
            self._ratios[signal].add(rises)
        seconds = scrape.observed_at - self._span_start.observed_at
        if seconds > min((now_s - self._first_s) * _SHARE_OF_RUN, _LONGEST_SPAN_S):
            self._watch_rates(_rises(self._span_start, scrape), now_s, seconds, rivals)
            self._span_start = scrape
        return rises

    def _watch_progress(self, last: Scrape, scrape: Scrape, now_s: float) -> None:
        holds_requests = all((s.running or 0) + (s.waiting or 0) > 0 for s in (last, scrape))
        frozen = (scrape.output_tokens, scrape.prompt_tokens) == (last.output_tokens, last.prompt_tokens)
        if not (holds_requests and frozen and scrape.output_tokens is not None):
            self._moved_at_s = now_s
            self._journal.resolve((Signal.STALL, None, self.name or None, None), now_s)
        elif now_s - self._moved_at_s >= self._stall_s:
            self._journal.report(stall(now_s, now_s - self._moved_at_s, Evidence.METRICS, self.name or None))

    def _watch_rates(self, rises: dict[str, float], now_s: float, seconds: float, rivals: int) -> None:
        # An engine that counts no requests still shows its load in its tokens.
        requests = rises.get(
            "finished_requests", rises.get("ttft_count", rises.get("output_tokens", 0) / 100)
        )
        span = Span(
            now_s - seconds,
            now_s,
            max(requests, 1) / seconds,
            prompt_rate=rises.get("prompt_tokens", rises.get("cache_queried_tokens", 0)) / seconds,
            output_rate=rises.get("output_tokens", 0) / seconds,
        )
        for signal, trend in self.trends.items():
            if sample := self._ratios[signal].take():
                trend.add(span, sample, rivals)
        self._watch_level(now_s)

    def _watch_level(self, now_s: float) -> None:
        steps, accepted = self.totals.spec_steps or 0, self.totals.accepted_tokens
        judged = Signal.ACCEPTANCE_LENGTH in self.trends and steps >= measures.LEAST_STEPS
        if judged and accepted is not None and (length := 1 + accepted / steps) < measures.USELESS_LENGTH:
            self._journal.report(
                Finding(
                    signal=Signal.ACCEPTANCE_LENGTH,
                    prompt_type=None,
                    shape=Shape.LEVEL,
                    alerted_at_s=now_s,
                    baseline=None,
                    current=length,
                    message=f"{self.name or 'The engine'}: {measures.describe_useless(length)}",
                    evidence=Evidence.METRICS,
                    source=self.name or None,
                )
            )
