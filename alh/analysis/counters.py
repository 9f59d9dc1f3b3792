"""What the engines' own counters show, and the harness's pulses: stalls, leaks and preemptions."""

import math
from dataclasses import dataclass, fields

from alh.analysis import measures
from alh.analysis.journal import Journal
from alh.analysis.policy import Policy
from alh.analysis.samples import Sample
from alh.analysis.stalls import stall
from alh.analysis.ticks import Span
from alh.analysis.trend import Trend
from alh.analysis.verdict import Evidence, Signal
from alh.records import Pulse, Scrape

MAX_ENGINES = 256
_SHORTEST_SPAN_S = 14.0  # just under the usual interval, so that jitter does not skip every other scrape
_MEMORY_SPAN_S = 30.0
_MEMORY_WARM_UP_S = 300.0
_LEAST_STEPS = 20


@dataclass
class CounterTotals:
    """How far counters have risen, over all engines and restarts. `None` until one is reported."""

    spec_steps: float | None = None
    accepted_tokens: float | None = None
    cache_queried_tokens: float | None = None
    cache_hit_tokens: float | None = None
    output_tokens: float | None = None
    finished_requests: float | None = None
    preemptions: float | None = None


def _rises(before: Scrape, after: Scrape) -> dict[str, float]:
    pairs = {f.name: (getattr(before, f.name), getattr(after, f.name)) for f in fields(CounterTotals)}
    return {name: new - old for name, (old, new) in pairs.items() if _is_known(old) and _is_known(new)}


def _is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


class MemoryWatch:
    """One process or process tree, from a few minutes after it was first seen."""

    def __init__(self, policy: Policy, journal: Journal, source: str) -> None:
        self.trend = Trend(measures.memory(policy), policy, journal, source)
        self._since_s: float | None = None
        self._loads: list[float] = []

    def add(self, now_s: float, memory_bytes: float | None, busy: float | None) -> None:
        if memory_bytes is None or not 0 < memory_bytes < math.inf:
            return
        if self._since_s is None:
            self._since_s = now_s + _MEMORY_WARM_UP_S
        if now_s > self._since_s:
            self._loads.append(busy or 0.0)
        if now_s >= self._since_s + _MEMORY_SPAN_S:
            span = Span(self._since_s, now_s, 1 + sum(self._loads) / len(self._loads))
            self.trend.add(span, Sample.single(math.log(memory_bytes)))
            self._since_s, self._loads = now_s, []


class _Engine:
    def __init__(self, name: str, first: Scrape, now_s: float, policy: Policy, journal: Journal) -> None:
        self.name = name
        self.last = self.span_start = first
        self.moved_at_s = now_s  # when it last made a token, or had nothing to do
        self.preemptions = Trend(measures.preemptions(policy), policy, journal, name)
        self.acceptance = Trend(measures.blended_acceptance_length(policy), policy, journal, name)


class Counters:
    def __init__(self, policy: Policy, journal: Journal, origin: float) -> None:
        self.totals = CounterTotals()
        self.active_scrapes = self.failed_scrapes = self.unsent = 0
        self.has_pulses = False
        self.judges_acceptance = True  # until requests arrive, which know their types
        self._policy = policy
        self._journal = journal
        self._origin = origin
        self._engines: dict[tuple[str, str], _Engine] = {}
        self._memory: dict[str, MemoryWatch] = {}
        self._tree_memory: MemoryWatch | None = None
        self._last_active_at: dict[str, float] = {}

    def add_pulse(self, pulse: Pulse) -> None:
        now_s = pulse.observed_at - self._origin
        self.has_pulses = True
        self.unsent = max(self.unsent, pulse.unsent)
        if pulse.silent_s >= self._policy.stall_s:
            self._journal.report(stall(now_s, pulse.silent_s, Evidence.TRAFFIC))
        if pulse.engine_memory_bytes:
            self._tree_memory = self._tree_memory or MemoryWatch(self._policy, self._journal, "")
            self._tree_memory.add(now_s, pulse.engine_memory_bytes, pulse.in_flight)

    def add_scrape(self, scrape: Scrape) -> None:
        if scrape.error is not None:
            self.failed_scrapes += 1
            return
        now_s = scrape.observed_at - self._origin
        key = (scrape.source, scrape.engine)
        if (engine := self._engines.get(key)) is None:
            self._admit(scrape, now_s)
            return
        last, engine.last = engine.last, scrape
        rises = _rises(last, scrape)
        started = (last.engine_started_at, scrape.engine_started_at)
        if min(rises.values(), default=0) < 0 or (started[0] and started[1] and started[1] > started[0] + 1):
            self._restart(engine, scrape, now_s)
            return
        for name, rise in rises.items():
            setattr(self.totals, name, (getattr(self.totals, name) or 0.0) + rise)
        if rises.get("output_tokens") or rises.get("spec_steps"):
            self.active_scrapes += self._last_active_at.get(scrape.source) != scrape.observed_at
            self._last_active_at[scrape.source] = scrape.observed_at
        self._watch_progress(engine, last, scrape, now_s)
        self._watch_rates(engine, scrape, now_s)
        if self._tree_memory is None:
            if scrape.source not in self._memory:
                self._memory[scrape.source] = MemoryWatch(self._policy, self._journal, scrape.source)
            self._memory[scrape.source].add(now_s, scrape.memory_bytes, scrape.running)

    def finish(self, now_s: float) -> None:
        for watch in [self._tree_memory] if self._tree_memory else self._memory.values():
            watch.trend.finish(now_s)
        for engine in self._engines.values():
            engine.preemptions.finish(now_s)
            if self.judges_acceptance:
                engine.acceptance.finish(now_s)
        preempted, finished = self.totals.preemptions, self.totals.finished_requests
        if preempted and finished and preempted / finished >= self._policy.minimum_effect.preemptions:
            self._journal.note(f"The server preempted {preempted:,.0f} times in {finished:,.0f} requests.")
        if self.failed_scrapes:
            self._journal.note(f"{self.failed_scrapes:,} readings of /metrics failed.")

    def _admit(self, scrape: Scrape, now_s: float) -> None:
        if len(self._engines) >= MAX_ENGINES:
            # Replicas come and go over a long watch.
            gone = min(self._engines, key=lambda key: self._engines[key].last.observed_at)
            del self._engines[gone]
            self._memory.pop(gone[0], None)
            self._last_active_at.pop(gone[0], None)
        rank = f"engine {scrape.engine}" if scrape.engine not in ("", "0") else ""
        name = f"{scrape.source} {rank}".strip()
        self._engines[scrape.source, scrape.engine] = _Engine(
            name, scrape, now_s, self._policy, self._journal
        )

    def _restart(self, engine: _Engine, scrape: Scrape, now_s: float) -> None:
        engine.span_start, engine.moved_at_s = scrape, now_s
        engine.acceptance.reset(now_s)
        self._memory.pop(scrape.source, None)
        self._journal.note(f"{engine.name or 'The engine'} restarted: its counters began again.")

    def _watch_progress(self, engine: _Engine, last: Scrape, scrape: Scrape, now_s: float) -> None:
        holds_requests = all((s.running or 0) + (s.waiting or 0) > 0 for s in (last, scrape))
        frozen = (scrape.output_tokens, scrape.prompt_tokens) == (last.output_tokens, last.prompt_tokens)
        if not (holds_requests and frozen and scrape.output_tokens is not None):
            engine.moved_at_s = now_s
        elif now_s - engine.moved_at_s >= self._policy.stall_s and not self._journal.about(Signal.STALL):
            self._journal.report(
                stall(now_s, now_s - engine.moved_at_s, Evidence.METRICS, engine.name or None)
            )

    def _watch_rates(self, engine: _Engine, scrape: Scrape, now_s: float) -> None:
        seconds = scrape.observed_at - engine.span_start.observed_at
        if seconds < _SHORTEST_SPAN_S:
            return
        rises = _rises(engine.span_start, scrape)
        engine.span_start = scrape
        finished, steps = rises.get("finished_requests", 0), rises.get("spec_steps", 0)
        span = Span(now_s - seconds, now_s, max(finished, 1) / seconds)
        if finished and "preemptions" in rises:
            engine.preemptions.add(span, Sample.single(rises["preemptions"] / finished, finished))
        if self.judges_acceptance and steps >= _LEAST_STEPS and "accepted_tokens" in rises:
            engine.acceptance.add(span, Sample.single(1 + rises["accepted_tokens"] / steps, steps))
