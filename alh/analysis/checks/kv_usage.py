"""KV blocks that leak: usage that climbs at like load, or that stays held by an engine with nothing to do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from alh.analysis.checks.check import Check
from alh.analysis.coverage import not_applicable, unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.stats.measures import Measure, Scale
from alh.analysis.trend.engine_trends import EngineTrends
from alh.analysis.windows.fleet import Departure, Interval, Restart
from alh.durations import format_duration
from alh.model.verdict import Coverage, Evidence, Signal

_HELD_STALLS = 3  # times `stall_s`; a prefill node holds blocks for a moment, until its decoder has them


@dataclass
class _Gauge:
    held_since_s: float = math.inf
    has_moved: bool = False
    is_stuck: bool = False


class KvUsage(Check):
    signal = Signal.KV_CACHE_USAGE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._least = run.policy.minimum_effect.kv_cache_usage
        measure = Measure(
            signal=self.signal,
            label="KV cache usage",
            template="{:.0%}",
            bounds=(0.0, 1.0),
            scale=Scale.ABSOLUTE,
            worse=1,
            min_effect=self._least,
            least_sd=0.02,
            slow_sd=0.02,
            load_sd=0.3,
            hold_s=1200,
            engine_wide=True,
            leaks_only=True,
            caveat=" Compared at like load, so blocks may be leaking.",
        )
        self._engines = EngineTrends(run, measure)
        self._gauges: dict[str, _Gauge] = {}

    def take(self, seen: Observation, now_s: float) -> None:
        self._engines.follow_engines(seen, now_s)
        if isinstance(seen, Restart | Departure):
            self._gauges.pop(seen.engine.name, None)
            self._resolve(now_s, Evidence.METRICS, seen.engine.name)
        # An engine that shows no queue may count blocks that are merely cached.
        elif isinstance(seen, Interval) and seen.after.running is not None:
            self._engines.add(seen, seen.after.kv_cache_usage, 1)
            if seen.after.kv_cache_usage is not None:
                self._follow_idle_usage(seen, seen.after.kv_cache_usage, now_s)

    def _follow_idle_usage(self, interval: Interval, usage: float, now_s: float) -> None:
        engine, scrapes = interval.engine, (interval.before, interval.after)
        gauge = self._gauges.setdefault(engine.name, _Gauge())
        gauge.has_moved |= usage != interval.before.kv_cache_usage
        has_tokens = interval.is_active or interval.rises.get("prompt_tokens")
        if has_tokens or any(s.running or s.waiting for s in scrapes) or usage < self._least:
            gauge.held_since_s = math.inf
            finding = self._finding_log.get((self.signal, None, engine.name or None, None))
            if finding and finding.rate_per_hour is None and usage < self._least:
                self._resolve(now_s, Evidence.METRICS, engine.name)
            return
        gauge.held_since_s = min(
            gauge.held_since_s, now_s - (scrapes[1].observed_at - scrapes[0].observed_at)
        )
        if (held_s := now_s - gauge.held_since_s) < _HELD_STALLS * self._policy.stall_s:
            return
        gauge.is_stuck = engine.has_worked and not gauge.has_moved
        if not gauge.is_stuck:
            self._report(
                now_s,
                f"{engine.title}: {usage:.0%} of the KV cache has been held for {format_duration(held_s)} with "
                "no request running, so blocks are leaking.",
                Evidence.METRICS,
                onset_s=gauge.held_since_s,
                source=engine.name,
                baseline=0.0,
                current=usage,
            )

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        self._engines.finish(now_s)
        if not self._run.fleet.engines:
            yield not_applicable(self.signal, "Only an engine's metrics show it.")
        for engine in self._run.fleet.engines.values():
            if (gauge := self._gauges.get(engine.name)) and gauge.is_stuck and not gauge.has_moved:
                detail = "Its KV usage is the same idle and busy: blocks are held, or the gauge is stuck. Restart it."
                yield unchecked(self.signal, detail, source=engine.name)
            else:
                yield self._engines.coverage_of(engine, "Its metrics do not show KV usage.")
