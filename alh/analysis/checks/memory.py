"""Memory that leaks, by the widest view there is: a launched engine's processes, a pod, or the API process."""

import math
from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import replace
from enum import StrEnum

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.stats import measures
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.fleet import Departure, Interval, Restart
from alh.analysis.windows.samples import Sample
from alh.analysis.windows.ticks import Span, Tick
from alh.durations import format_duration
from alh.model.records import Event, EventKind, Pulse
from alh.model.verdict import Coverage, Evidence, Signal

_SPAN_S = 58.0  # just under a minute, so that jitter does not skip a reading
_WARM_UP_S = 300.0
_MOST_MISSING_S = 900.0  # cAdvisor's series may lapse for minutes


class _View(StrEnum):
    TREE = "Of the engine's whole process tree."
    POD = "Of the pod's working set."
    API_PROCESS = "Of the API process only; a leak in the engine's workers would not show."


class _Gauge:
    """From a few minutes after it was first seen, since a new engine's memory grows as it warms up."""

    def __init__(self, run: Run, source: str, view: _View, now_s: float) -> None:
        self.view = view
        self.trend = Trend(measures.memory(run.policy), run.policy, run.finding_log, source)
        self.first_s = self.read_at_s = now_s
        self.missing_s = 0.0
        self._since_s = now_s + _WARM_UP_S

    def __deepcopy__(self, memo: dict[int, object]) -> "_Gauge":
        """For a verdict, which changes only its trend."""
        copied = copy(self)
        copied.trend = deepcopy(self.trend, memo) if self.trend.wants_last_scan else self.trend
        return copied

    def add(self, now_s: float, memory_bytes: float | None, load: Span, rivals: int = 1) -> None:
        if memory_bytes is None or not 0 < memory_bytes < math.inf:
            self.missing_s = now_s - self.read_at_s
            return
        self.read_at_s, self.missing_s = now_s, 0.0
        if now_s >= self._since_s + _SPAN_S:
            span = replace(load, start_s=self._since_s, end_s=now_s)
            self.trend.add(span, Sample.untyped([(math.log(memory_bytes), 1.0)]), rivals)
            self._since_s = now_s


class Memory(Check):
    signal = Signal.MEMORY

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tree: _Gauge | None = None
        self._load = Span(0.0, 0.0, 1.0)  # of the latest traffic
        self._replicas: dict[str, _Gauge] = {}

    def add(self, tick: Tick) -> None:
        self._load = Span(0.0, 0.0, tick.load, sizes=tick.sizes)

    def take(self, seen: Observation, now_s: float) -> None:
        match seen:
            case Pulse(engine_memory_bytes=int(memory_bytes)):
                self._tree = self._tree or _Gauge(self._run, "", _View.TREE, now_s)
                self._tree.add(now_s, memory_bytes, self._load)
            case Event(kind=EventKind.ENGINE_RESTARTED) if self._tree:
                self._tree.trend.finish(now_s)
                self._tree = _Gauge(self._run, "", _View.TREE, now_s)
            case Restart() | Departure():
                self._replicas.pop(seen.engine.source, None)
                self._resolve(now_s, Evidence.METRICS, seen.engine.source)
            case Interval(span=Span() as span) if self._tree is None:
                self._take_interval(seen, span, now_s)

    def _take_interval(self, interval: Interval, span: Span, now_s: float) -> None:
        scrape = interval.after
        gauge = self._replicas.get(scrape.source)
        if scrape.pod_memory_bytes and not (gauge and gauge.view is _View.POD):
            gauge = self._replicas[scrape.source] = _Gauge(self._run, scrape.source, _View.POD, now_s)
        elif scrape.memory_bytes and not gauge:
            gauge = self._replicas[scrape.source] = _Gauge(self._run, scrape.source, _View.API_PROCESS, now_s)
        if gauge:
            memory_bytes = scrape.pod_memory_bytes if gauge.view is _View.POD else scrape.memory_bytes
            gauge.add(now_s, memory_bytes, span, len(self._run.fleet.engines))

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        sources = dict.fromkeys(engine.source for engine in self._run.fleet.engines.values())
        if self._tree:
            yield self._conclude_one(self._tree, "", now_s)
        elif not sources:
            yield not_applicable(self.signal, "Only an engine's metrics show it.")
        else:
            for source in sources:
                if gauge := self._replicas.get(source):
                    yield self._conclude_one(gauge, source, now_s)
                else:
                    yield not_applicable(self.signal, "Its metrics do not show memory.", source=source)

    def _conclude_one(self, gauge: _Gauge, source: str, now_s: float) -> Coverage:
        trend = gauge.trend
        trend.finish(now_s)
        if gauge.missing_s >= _MOST_MISSING_S:
            detail = (
                "Its memory is no longer reported. Check what exports it; if that is meant, start a new run."
            )
            return unchecked(self.signal, detail, source=source)
        needed_s = _WARM_UP_S + trend.measure.hold_s
        if gauge.read_at_s - gauge.first_s < needed_s and not trend.unexplained:
            detail = f"{gauge.view} A leak takes {format_duration(needed_s)} to show."
            return checked(self.signal, detail, source=source)
        return trend.coverage(gauge.view.value)
