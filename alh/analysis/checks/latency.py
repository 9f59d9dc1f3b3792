"""The two latencies, at like load: from requests where there are any, or else from each engine's histograms."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

from alh.analysis.checks.check import Check
from alh.analysis.coverage import as_change, checked, not_applicable
from alh.analysis.run import ColdCache, Observation, Run
from alh.analysis.stats import measures
from alh.analysis.stats.measures import Measure
from alh.analysis.trend.engine_trends import EngineTrends
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.fleet import Interval
from alh.analysis.windows.presence import Presence
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.batch import Bools, Requests
from alh.model.policy import Policy
from alh.model.records import Event, EventKind
from alh.model.verdict import Coverage, Signal

_REQUESTS_IN_A_READING = 5  # so that one long prompt is not a reading
_TIMES_REMAINING = 0.25  # clients that do not stream have no first token, and their share moves


class _Latency(Check):
    _measure: Callable[[Policy], Measure]
    _histogram: tuple[str, str]

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        measure = self._measure(run.policy)
        self._trend = Trend(measure, run.policy, run.finding_log)
        self._engines = EngineTrends(run, measures.blended_latency(measure), _REQUESTS_IN_A_READING)
        self._times = Presence(_TIMES_REMAINING)
        self._has_samples = False

    @abstractmethod
    def _is_timed(self, r: Requests) -> Bools: ...

    def add(self, tick: Tick) -> None:
        self._times.add(tick, tick.ok, self._is_timed(tick.requests))
        if sample := self._run.samples.get(self.signal):
            self._has_samples = True
            self._trend.add(tick, sample)

    def take(self, seen: Observation, now_s: float) -> None:
        if isinstance(seen, ColdCache):
            self._trend.reset(now_s)
        elif not self._run.is_soak and not self._is_untimed(seen):
            self._engines.take(seen, now_s, *self._histogram)

    def _is_untimed(self, seen: Observation) -> bool:
        """vLLM gives an answer of one token a time per token of 0."""
        seconds, count = self._histogram
        return isinstance(seen, Interval) and bool(seen.rises.get(count)) and seen.rises.get(seconds) == 0

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        measure = self._trend.measure
        self._trend.finish(now_s)
        self._engines.finish(now_s)
        yield from self._doubts(self._trend, self._times, measure.label)
        if self._has_samples and self._trend.ruled_out and now_s > 2 * measure.hold_s:
            change = as_change(measure, min(self._trend.ruled_out.values()))
            yield checked(self.signal, "By the traffic, at like load.", smallest_change=change)
        elif self._has_samples:
            needed = format_duration(measure.hold_s)
            yield checked(
                self.signal, f"Only a gross slowdown would have shown; a smaller one must last {needed}."
            )
        elif self._run.tally[Sum.SENT]:
            yield not_applicable(self.signal, f"No request shows its {measure.label}.")
        if self._run.watches_metrics:
            yield from self._engines.coverage("Its metrics have no such histogram.")


class TimeToFirstToken(_Latency):
    signal = Signal.TIME_TO_FIRST_TOKEN
    _measure = staticmethod(measures.time_to_first_token)
    _histogram = "ttft_sum_s", "ttft_count"

    def _is_timed(self, r: Requests) -> Bools:
        return r.ttft_s > 0


class TimePerToken(_Latency):
    signal = Signal.TIME_PER_OUTPUT_TOKEN
    _measure = staticmethod(measures.time_per_step)
    _histogram = "tpot_sum_s", "tpot_count"

    def take(self, seen: Observation, now_s: float) -> None:
        super().take(seen, now_s)
        if isinstance(seen, Event) and seen.kind is EventKind.COUNTS_UNUSABLE:
            # The time per step was divided by those counts. From here on it is the time per token.
            self._trend = Trend(self._trend.measure, self._policy, self._finding_log)
            self._withdraw()

    def _is_timed(self, r: Requests) -> Bools:
        return (r.latency_s > 0) & ((r.output_tokens > 0) | r.has_drafts)
