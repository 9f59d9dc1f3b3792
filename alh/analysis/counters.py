"""Takes the scrapes of every engine and the harness's pulses: stalls, leaks, preemptions and blended rates."""

import math

from msgspec.structs import replace

from alh.analysis import measures
from alh.analysis.engines import CounterTotals, Engine
from alh.analysis.journal import Journal, subject
from alh.analysis.policy import Policy
from alh.analysis.restarts import MAX_ENGINES
from alh.analysis.samples import Sample
from alh.analysis.stalls import stall
from alh.analysis.ticks import Span
from alh.analysis.trend import Trend
from alh.analysis.verdict import Evidence, Signal
from alh.analysis.wording import some_of
from alh.records import Pulse, Scrape

_MEMORY_SPAN_S = 58.0
_MEMORY_WARM_UP_S = 300.0
_GONE_S = 3600.0
_ROLL_CALL_S = 60.0


class _MemoryWatch:
    """One process or process tree, from a few minutes after it was first seen."""

    def __init__(self, policy: Policy, journal: Journal, source: str) -> None:
        self.trend = Trend(measures.memory(policy), policy, journal, source)
        self._since_s: float | None = None
        self._loads: list[float] = []

    def add(self, now_s: float, memory_bytes: float | None, busy: float | None, rivals: int = 1) -> None:
        if memory_bytes is None or not 0 < memory_bytes < math.inf:
            return
        if self._since_s is None:
            self._since_s = now_s + _MEMORY_WARM_UP_S
        if now_s > self._since_s:
            self._loads.append(busy or 0.0)
        if now_s >= self._since_s + _MEMORY_SPAN_S:
            span = Span(self._since_s, now_s, 1 + sum(self._loads) / len(self._loads))
            self.trend.add(span, Sample.untyped([(math.log(memory_bytes), 1.0)]), rivals)
            self._since_s, self._loads = now_s, []


class Counters:
    def __init__(self, policy: Policy, journal: Journal, origin: float) -> None:
        self.totals = CounterTotals()
        self.active_scrapes = self.failed_scrapes = 0
        self.has_pulses = False  # so this is a soak, whose own requests say more than any blend
        self.engines: dict[tuple[str, str], Engine] = {}
        self._policy = policy
        self._journal = journal
        self._origin = origin
        self._memory: dict[str, _MemoryWatch] = {}
        self._tree_memory: _MemoryWatch | None = None
        self._last_active_at: dict[str, float] = {}
        self._roll_call_s = 0.0
        self._last_pulse: Pulse | None = None

    def add_pulse(self, pulse: Pulse) -> None:
        now_s = pulse.observed_at - self._origin
        self.has_pulses = True
        self._last_pulse = pulse
        if pulse.silent_s >= self._policy.stall_s:
            self.report_stall(now_s)
        elif (
            stalled := self._journal.get((Signal.STALL, None, None, None))
        ) and stalled.evidence is Evidence.TRAFFIC:
            self._journal.resolve(subject(stalled), now_s)
        if pulse.engine_memory_bytes:
            self._tree_memory = self._tree_memory or _MemoryWatch(self._policy, self._journal, "")
            self._tree_memory.add(now_s, pulse.engine_memory_bytes, pulse.in_flight)

    def report_stall(self, now_s: float) -> None:
        """Of the silence that the last pulse showed."""
        if pulse := self._last_pulse:
            # The replica is only named: pulses have one open stall, whichever replica it is on.
            named = stall(now_s, pulse.silent_s, Evidence.TRAFFIC, pulse.silent_source or None)
            self._journal.report(replace(named, source=None))

    def forget_process_tree(self, now_s: float) -> None:
        """A new engine's memory grows as it warms up, which is no leak."""
        if self._tree_memory:
            self._tree_memory.trend.finish(now_s)
            self._tree_memory = _MemoryWatch(self._policy, self._journal, "")

    def add_scrape(self, scrape: Scrape) -> None:
        now_s = scrape.observed_at - self._origin
        if now_s >= self._roll_call_s:
            self._call_roll(now_s)
        if scrape.error is not None:
            self.failed_scrapes += 1
        elif engine := self.engines.get((scrape.source, scrape.engine)):
            self._add_reading(engine, scrape, now_s)
        elif self._make_room(now_s):
            self.engines[scrape.source, scrape.engine] = Engine(scrape, now_s, self._policy, self._journal)

    def finish(self, now_s: float) -> None:
        watches = [self._tree_memory] if self._tree_memory else list(self._memory.values())
        for trend in [w.trend for w in watches] + [
            t for e in self.engines.values() for t in e.trends.values()
        ]:
            trend.finish(now_s)
        preempted, finished = self.totals.preemptions, self.totals.finished_requests
        if preempted and finished and preempted / finished >= self._policy.minimum_effect.preemptions:
            self._journal.note(f"The server preempted {preempted:,.0f} times in {finished:,.0f} requests.")
        if self.failed_scrapes:
            self._journal.note(f"Failed readings of /metrics: {self.failed_scrapes:,}.")
        unjudged = [e.name or "the engine" for e in self.engines.values() if not e.totals.spec_steps]
        if unjudged and not self.has_pulses:
            self._journal.note(
                f"The metrics of {some_of(unjudged)} show no drafts, so they say nothing of acceptance."
            )

    def _add_reading(self, engine: Engine, scrape: Scrape, now_s: float) -> None:
        if self.has_pulses:
            engine.trends = {Signal.PREEMPTIONS: engine.trends[Signal.PREEMPTIONS]}
        if (rises := engine.add(scrape, now_s, len(self.engines))) is None:
            self._memory.pop(scrape.source, None)
            self._journal.resolve((Signal.MEMORY, None, scrape.source or None, None), now_s)
            return
        self.totals.add(rises)
        if rises.get("output_tokens") or rises.get("spec_steps"):
            self.active_scrapes += self._last_active_at.get(scrape.source) != scrape.observed_at
            self._last_active_at[scrape.source] = scrape.observed_at
        if self._tree_memory is None and scrape.memory_bytes:
            if scrape.source not in self._memory:
                self._memory[scrape.source] = _MemoryWatch(self._policy, self._journal, scrape.source)
            self._memory[scrape.source].add(now_s, scrape.memory_bytes, scrape.running, len(self.engines))

    def _call_roll(self, now_s: float) -> None:
        """The alerts of a replica that has left would otherwise stay open for ever."""
        self._roll_call_s = now_s + _ROLL_CALL_S
        present = {engine.name for engine in self.engines.values() if now_s - engine.seen_at_s < _GONE_S}
        for finding in self._journal.open_alerts:
            gone = finding.evidence is Evidence.METRICS and (finding.source or "") not in present
            if gone and now_s - finding.alerted_at_s >= _GONE_S:
                self._journal.resolve(subject(finding), now_s)

    def _make_room(self, now_s: float) -> bool:
        """Only an engine that has left gives up its place. Live ones would evict each other, and none be judged."""
        if len(self.engines) < MAX_ENGINES:
            return True
        key = min(self.engines, key=lambda key: self.engines[key].seen_at_s)
        if now_s - self.engines[key].seen_at_s < _GONE_S:
            self._journal.note(
                f"There are more than {MAX_ENGINES:,} engines, and the later ones are not judged; "
                "share them among several watches."
            )
            return False
        del self.engines[key]
        self._memory.pop(key[0], None)
        self._last_active_at.pop(key[0], None)
        return True
