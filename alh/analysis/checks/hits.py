"""Prefix-cache hits: each type's share of its cacheable tokens, and the counters where responses do not tell."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.run import ColdCache, Observation, Run
from alh.analysis.stats import measures
from alh.analysis.trend.engine_trends import EngineTrends
from alh.analysis.trend.schedule import ScanSchedule
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.fleet import EXTERNAL_TIER, Departure, Engine, Interval
from alh.analysis.windows.presence import Presence
from alh.analysis.windows.samples import Sample
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Tick
from alh.model.records import ALL_TRAFFIC, Event, EventKind
from alh.model.verdict import Coverage, Evidence, Shape, Signal

# A cache that is wrong from the start, as shares of the tokens.
_DEAD_CACHE = 0.002
_WORKING_CACHE = 0.02  # ten times that, so its end is no chance
_BROKEN_CACHE = 0.2  # rounding to blocks, less the block that EAGLE drops, leaves a third of a prefix or none
_POOR_CACHE = 0.6  # only a note, since a small cache is a choice
# The requests that it takes to say so.
_LEAST_REQUESTS = 100  # the first of each type miss in any cache
_LEAST_REPEATS = 20  # each of which a healthy cache serves
_ENOUGH_DUE_HITS = 200  # for a fall to show
_REQUESTS_FOR_A_HIT = 2000  # within so many, even a tiny cache gets lucky
_MOST_REQUESTS_WITH_NO_HIT = 200  # a working cache would have served four
_COUNTS_REMAINING = 0.6  # so that one silent replica of two shows
# An engine's counters.
_TOKENS_IN_A_READING = 2000  # many blocks, so that rounding to them is small
_EARLY_REQUESTS = 200  # give the hit rate before its own cache warmed up
_LEAST_MISSED_SHARE = 0.2  # or a cache that hits nearly always would magnify the noise in the rest
_REQUEST_COUNTS = ("finished_requests", "ttft_count")  # without one, no request's length is known
_ADVICE = "The prompts may share nothing; `alh probe` on that server tells."


@dataclass
class _Hits:
    requests: float = 0.0
    early_rate: float = 0.0  # in its own cache
    requests_with_no_hit: float = 0.0  # in a row


class _EngineHits:
    """As engines count them: in their own cache, and in an external tier such as LMCache or CPU offloading."""

    def __init__(self, run: Run) -> None:
        measure = measures.blended_cache_hit_rate(run.policy)
        external = replace(measure, label="hit rate in the external tier")
        self._run = run
        self._own = EngineTrends(run, measure, _TOKENS_IN_A_READING)
        self._external = EngineTrends(run, external, _TOKENS_IN_A_READING, EXTERNAL_TIER)
        self._hits: dict[str, _Hits] = {}

    def take(self, seen: Observation, now_s: float) -> None:
        if isinstance(seen, Interval) and seen.span and seen.rises.keys().isdisjoint(_REQUEST_COUNTS):
            # vLLM's log counts only the prompt tokens that missed, so lost hits would pass for longer prompts.
            seen = replace(seen, span=replace(seen.span, sizes=np.ones(3)))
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
        if own + totals.get("external_hit_tokens", 0) < _DEAD_CACHE * queried:
            return "Its prefix cache is on, and next to nothing hit it."
        hits = self._hits.get(engine.name, _Hits())
        had_worked = max(hits.early_rate, own / queried) >= _WORKING_CACHE
        if had_worked and hits.requests_with_no_hit >= _MOST_REQUESTS_WITH_NO_HIT:
            return "Its prefix cache has stopped hitting."
        return None


class CacheHits(Check):
    signal = Signal.CACHE_HIT_RATE

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trend = Trend(measures.cache_hit_rate(run.policy), run.policy, run.finding_log)
        self._by_counters = Trend(
            measures.blended_cache_hit_rate(run.policy), run.policy, run.finding_log, ""
        )
        self._counted = np.zeros(2)  # tokens hit and queried, since the last tick
        self._engines = _EngineHits(run)
        self._counts = Presence(_COUNTS_REMAINING)
        self._level_schedule = ScanSchedule()
        self._knows_cacheable = self._expects_hits = False

    def add(self, tick: Tick) -> None:
        run, r = self._run, tick.requests
        self._knows_cacheable |= bool((r.cacheable_tokens >= 0).any())
        self._expects_hits |= bool((r.expected_hit_tokens >= 0).any())
        if run.tally[Sum.SENT] == len(r) and tick.names == [ALL_TRAFFIC] and not self._knows_cacheable:
            blend = measures.blended_cache_hit_rate(self._policy)
            blend = replace(blend, least_sd=self._trend.measure.least_sd)
            self._trend = Trend(blend, self._policy, self._finding_log)
        if sample := run.samples.get(self.signal):
            self._trend.add(tick, sample)
        self._counts.add(
            tick, tick.ok, (r.cached_tokens >= 0) & ((r.prompt_tokens > 0) | (r.cacheable_tokens >= 0))
        )
        if not self._counts.was_seen():
            self._follow_counters(tick)
        if self._level_schedule.is_due(tick, len(tick.codes)):
            self._judge_level(tick.end_s, last=False)

    def take(self, seen: Observation, now_s: float) -> None:
        if not self._run.is_soak:
            self._engines.take(seen, now_s)
        match seen:
            case Interval(rises={"cache_hit_tokens": hit, "cache_queried_tokens": queried}):
                self._counted += hit + seen.rises.get("external_hit_tokens", 0), queried
            case ColdCache():
                self._trend.reset(now_s)
            case Event(kind=EventKind.PREFIX_HITS_FAILED):
                self._report(now_s, seen.message, Evidence.PROBE, onset_s=now_s, shape=Shape.LEVEL)

    def _follow_counters(self, tick: Tick) -> None:
        """Against what the same traffic could have hit, since a trace's reuse moves."""
        r, (hit, queried) = tick.requests, self._counted
        cacheable, prompts = np.nansum(r.cacheable_tokens[tick.ok]), np.nansum(r.prompt_tokens[tick.ok])
        self._counted = np.zeros(2)
        if queried and cacheable > 0 and prompts:
            share = min(hit / queried * prompts / cacheable, 1.0)
            self._by_counters.add(tick, Sample.untyped([(share, cacheable)] * min(len(r), _LEAST_REPEATS)))

    def _judge_level(self, now_s: float, last: bool) -> None:
        tally, totals = self._run.tally, self._run.fleet.totals
        if tally[Sum.CACHEABLE_REQUESTS] < _LEAST_REQUESTS or self._finding_log.about(self.signal):
            return
        if tally[Sum.CHECKED_REQUESTS] >= _LEAST_REQUESTS:
            served, evidence = tally[Sum.SERVED_TOKENS] / tally[Sum.CHECKED_TOKENS], Evidence.TRAFFIC
        elif self._counters_saw_traffic:
            # Older releases leave `cached_tokens` out when it is zero, so only the counters can tell.
            served, evidence = totals["cache_hit_tokens"] / tally[Sum.CACHEABLE_TOKENS], Evidence.METRICS
        else:
            return
        if self._is_broken(served, last) and not self._is_switched_off:
            told_by = ", by the server's counters" if evidence is Evidence.METRICS else ""
            message = f"All traffic: only {served:.1%} of the cacheable tokens hit the cache{told_by}, from the start."
            self._report(
                now_s, message, evidence, onset_s=0.0, shape=Shape.LEVEL, baseline=1.0, current=served
            )

    @property
    def _counters_saw_traffic(self) -> bool:
        totals, cacheable = self._run.fleet.totals, self._run.tally[Sum.CACHEABLE_TOKENS]
        return "cache_hit_tokens" in totals and totals.get("cache_queried_tokens", 0) >= cacheable / 2 > 0

    @property
    def _is_switched_off(self) -> bool:
        totals = self._run.fleet.totals
        never_looks = totals.get("cache_queried_tokens") == 0 and bool(totals.get("output_tokens"))
        return never_looks and not self._run.tally[Sum.CACHED_TOKENS]

    def _is_broken(self, served: float, last: bool) -> bool:
        """A small cache misses by design, but it still serves a type that has only just been used."""
        tally = self._run.tally
        if tally[Sum.REPEAT_REQUESTS] >= _LEAST_REPEATS:
            return max(served, tally[Sum.REPEAT_SERVED_TOKENS] / tally[Sum.REPEAT_TOKENS]) < _BROKEN_CACHE
        return served < _DEAD_CACHE and (last or tally[Sum.CACHEABLE_REQUESTS] >= _REQUESTS_FOR_A_HIT)

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        run = self._run
        self._judge_level(now_s, last=True)
        self._trend.finish(now_s, run.hot_types())
        self._by_counters.finish(now_s)
        self._note_weak_hits()
        yield from self._doubts(self._trend, self._counts, "count of cached tokens")
        if run.tally[Sum.SENT]:
            yield from self._traffic_coverage(now_s)
        if run.watches_metrics:
            yield from self._engines.conclude(now_s)

    def _traffic_coverage(self, now_s: float) -> Iterator[Coverage]:
        run, tally = self._run, self._run.tally
        if run.baseline_check and run.baseline_check.lacks(self.signal) and not tally[Sum.CACHED_TOKENS]:
            detail = "The baseline run has cache hits, and this run shows none. Start the server as the baseline's."
            yield unchecked(self.signal, detail)
        elif self._is_switched_off:
            yield not_applicable(self.signal, "Prefix caching is off: the server never looks in its cache.")
        elif self._knows_cacheable and not tally[Sum.CACHEABLE_TOKENS]:
            yield not_applicable(self.signal, "No request was sure to hit the cache.")
        elif not self._counts.was_seen() and self._counters_saw_traffic:
            detail = "From the server's counters, which blend all prompts."
            yield checked(self.signal, detail, smallest_change=self._by_counters.measure.min_effect)
        elif not self._counts.was_seen():
            yield not_applicable(self.signal, "No request has a count of cached tokens.")
        elif not self._knows_cacheable and tally[Sum.CACHED_TOKENS] < _DEAD_CACHE * tally[Sum.PROMPT_TOKENS]:
            detail = (
                "Next to nothing hit the cache, and alh cannot tell whether it should have. Add "
                "`cacheable_tokens` to the log, or run `alh probe` on the server."
            )
            yield unchecked(self.signal, detail)
        else:
            yield from map(self._type_coverage, run.hot_types())

    def _type_coverage(self, name: str) -> Coverage:
        if not self._counts.was_seen(name):
            return not_applicable(self.signal, "None of its requests counts cached tokens.", prompt_type=name)
        types, is_proxy = self._run.tally.types, self._run.watches_metrics
        if is_proxy and self._knows_cacheable and not types.cells[Sum.CACHEABLE_TOKENS, types.index[name]]:
            return not_applicable(self.signal, "None of its requests was sure to hit.", prompt_type=name)
        if (loss := self._trend.ruled_out.get(name, 1.0)) >= 1:
            return checked(self.signal, "Only a collapse would have shown in so little.", prompt_type=name)
        return checked(self.signal, "By its traffic.", prompt_type=name, smallest_change=loss)

    def _note_weak_hits(self) -> None:
        tally = self._run.tally
        served = tally[Sum.SERVED_TOKENS] / max(tally[Sum.CHECKED_TOKENS], 1)
        if (
            tally[Sum.CHECKED_REQUESTS] >= _LEAST_REQUESTS
            and served < _POOR_CACHE
            and not self._is_broken(served, last=True)
        ):
            self._finding_log.note(
                f"Only {served:.0%} of the cacheable tokens hit the cache; it may be too small for them."
            )
        if self._expects_hits and (due := tally[Sum.CACHEABLE_REQUESTS]) < _ENOUGH_DUE_HITS:
            self._finding_log.note(
                f"Only {due:,.0f} requests were sure to hit the cache, so a cache that stopped hitting might not show."
            )
