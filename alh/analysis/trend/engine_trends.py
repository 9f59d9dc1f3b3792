"""One measure on every engine, from its metrics. Each rate is a blend of whatever prompts the engine was sent."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace

from alh.analysis.coverage import not_applicable, unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.stats.measures import Measure
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.fleet import Departure, Engine, Interval, Restart
from alh.analysis.windows.samples import Sample
from alh.analysis.windows.ticks import Span
from alh.model.verdict import Coverage

_MOST_UNCOUNTED_REQUESTS = 100  # a few may have no draft or no first token
_LONGEST_READING_S = 1800.0  # over more, a reading has no one load


@dataclass
class _Series:
    trend: Trend
    above: float = 0.0
    below: float = 0.0
    readings: list[tuple[float, float]] = field(default_factory=list)  # a level, and its weight
    span: Span | None = None  # since the last that had a reading
    uncounted_requests: float = 0.0  # since the metric last moved

    def __deepcopy__(self, memo: dict[int, object]) -> "_Series":
        """A verdict finishes a copy of every check. That changes only a series' trend, and few of a fleet's."""
        return replace(self, trend=deepcopy(self.trend, memo)) if self.trend.wants_last_scan else self


class EngineTrends:
    def __init__(self, run: Run, measure: Measure, enough: float = 1, part: str = "") -> None:
        """A reading waits until its denominator reaches `enough`. `part` follows the engine's name in a source."""
        self._run = run
        self._measure = measure
        self._enough = enough
        self._part = part
        self._series: dict[str, _Series] = {}

    def take(self, seen: Observation, now_s: float, above: str, below: str) -> None:
        """For a measure that is the ratio of two counters."""
        if isinstance(seen, Interval):
            self.add(seen, seen.rises.get(above), seen.rises.get(below))
        else:
            self.follow_engines(seen, now_s)

    def follow_engines(self, seen: Observation, now_s: float) -> None:
        if isinstance(seen, Departure):
            self._series.pop(seen.engine.name, None)
        elif isinstance(seen, Restart) and (series := self._series.get(seen.engine.name)):
            series.trend.reset(now_s)

    def add(self, interval: Interval, above: float | None, below: float | None) -> None:
        name, run = interval.engine.name, self._run
        series = self._series.get(name)
        if above is not None and below:
            if series is None:
                trend = Trend(self._measure, run.policy, run.finding_log, (name + self._part).strip())
                series = self._series[name] = _Series(trend)
            series.above, series.below = series.above + above, series.below + below
            series.uncounted_requests = 0
            if series.below >= self._enough:
                series.readings.append((self._measure.level(series.above / series.below), series.below))
                series.above = series.below = 0.0
        elif series:
            series.uncounted_requests += interval.requests
        if series and (span := interval.span):
            # In thin traffic a reading takes several spans, and its load is that of them all.
            if series.span and span.end_s - series.span.start_s < _LONGEST_READING_S:
                span = series.span.followed_by(span)
            series.span = span
            if series.readings:
                series.trend.add(span, Sample.untyped(series.readings), len(run.fleet.engines))
                series.readings, series.span = [], None

    def follows(self, engine: Engine) -> bool:
        return engine.name in self._series

    def finish(self, now_s: float) -> None:
        for series in self._series.values():
            series.trend.finish(now_s)

    def coverage(self, if_absent: str) -> Iterator[Coverage]:
        return (self.coverage_of(engine, if_absent) for engine in self._run.fleet.engines.values())

    def coverage_of(self, engine: Engine, if_absent: str) -> Coverage:
        measure, source = self._measure, (engine.name + self._part).strip()
        if (series := self._series.get(engine.name)) is None:
            detail = if_absent if engine.has_worked else "The engine did no work."
            return not_applicable(measure.signal, detail, source=source)
        if series.uncounted_requests >= _MOST_UNCOUNTED_REQUESTS:
            detail = (
                f"The metrics of {measure.label} stopped while requests went on. "
                "Check the server's options; if that is meant, start a new run."
            )
            return unchecked(measure.signal, detail, source=source)
        return series.trend.coverage("From the engine's metrics, which blend all prompts.")
