"""Hits as engines count them: in their own cache, and in an external tier such as LMCache or CPU offloading."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from alh.analysis.coverage import unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.stats import measures
from alh.analysis.trend.engine_trends import EngineTrends
from alh.analysis.windows.fleet import EXTERNAL_TIER, Departure, Engine, Interval
from alh.model.verdict import Coverage, Signal

DEAD_CACHE = 0.002  # of the tokens
_TOKENS_IN_A_READING = 2000
_EARLY_REQUESTS = 200
_MOST_REQUESTS_WITH_NO_HIT = 200
_WORKING_CACHE = 0.02
_LEAST_MISSED_SHARE = 0.2  # or a cache that hits nearly always would magnify the noise in the rest
_ADVICE = "The prompts may share nothing; `alh probe` on that server tells."


@dataclass
class _Hits:
    requests: float = 0.0
    early_rate: float = 0.0  # in its own cache
    requests_with_no_hit: float = 0.0  # in a row


class EngineHits:
    def __init__(self, run: Run) -> None:
        measure = measures.blended_cache_hit_rate(run.policy)
        external = replace(measure, label="hit rate in the external tier")
        self._run = run
        self._own = EngineTrends(run, measure, _TOKENS_IN_A_READING)
        self._external = EngineTrends(run, external, _TOKENS_IN_A_READING, EXTERNAL_TIER)
        self._hits: dict[str, _Hits] = {}

    def take(self, seen: Observation, now_s: float) -> None:
        self._own.take(seen, now_s, "cache_hit_tokens", "cache_queried_tokens")
        self._external.follow_engines(seen, now_s)
        if isinstance(seen, Departure):
            self._hits.pop(seen.engine.name, None)
        elif isinstance(seen, Interval):
            self._take_interval(seen)

    def _take_interval(self, interval: Interval) -> None:
        totals, rises = interval.engine.totals, interval.rises
        hits = self._hits.setdefault(interval.engine.name, _Hits())
        own, queried = rises.get("cache_hit_tokens", 0), rises.get("cache_queried_tokens", 0)
        if queried:
            if hits.requests < _EARLY_REQUESTS:
                hits.early_rate = totals.get("cache_hit_tokens", 0) / totals["cache_queried_tokens"]
            hits.requests += interval.requests
            hits.requests_with_no_hit = 0 if own else hits.requests_with_no_hit + interval.requests
        if totals.get("external_hit_tokens"):
            # A cache that warms up takes hits from the tier behind it, so those still count as the tier's.
            usual = min(own, hits.early_rate * queried, (1 - _LEAST_MISSED_SHARE) * queried)
            external = rises.get("external_hit_tokens")
            self._external.add(
                interval, None if external is None else own + external - usual, queried - usual
            )

    def conclude(self, now_s: float) -> Iterator[Coverage]:
        self._own.finish(now_s)
        self._external.finish(now_s)
        for engine in self._run.fleet.engines.values():
            if doubt := self._doubt(engine):
                yield unchecked(Signal.CACHE_HIT_RATE, f"{doubt} {_ADVICE}", source=engine.name)
            else:
                yield self._own.coverage_of(engine, "Its metrics show no prefix cache.")
            if self._external.follows(engine):
                yield self._external.coverage_of(engine, "")

    def _doubt(self, engine: Engine) -> str | None:
        totals = engine.totals
        if not (queried := totals.get("cache_queried_tokens")):
            return None
        own = totals.get("cache_hit_tokens", 0)
        if own + totals.get("external_hit_tokens", 0) < DEAD_CACHE * queried:
            return "Its prefix cache is on, and next to nothing hit it."
        hits = self._hits.get(engine.name, _Hits())
        had_worked = max(hits.early_rate, own / queried) >= _WORKING_CACHE
        if had_worked and hits.requests_with_no_hit >= _MOST_REQUESTS_WITH_NO_HIT:
            return "Its prefix cache has stopped hitting."
        return None
