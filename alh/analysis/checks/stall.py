"""A stall: requests wait, and no token comes for any of them. One long prefill looks the same for a while."""

import math
from collections.abc import Iterator

import numpy as np

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.windows.fleet import Departure, Interval, Restart
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.batch import Floats
from alh.model.records import Event, EventKind, Pulse
from alh.model.verdict import Coverage, Evidence, Signal

_LONE_REQUEST = 5  # times `stall_s`: with no other to starve, it may be one long prefill
_LEAST_REQUESTS = 20  # to know the usual time for an answer
_SLOW_ANSWER = 5  # times the usual time for its tokens; up to this, a long request explains a long wait
_UNDECIDED = "One request has had no token for over `stall_s`: a long prefill, or a hang. Run for longer."


class Stall(Check):
    signal = Signal.STALL

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._last_pulse: Pulse | None = None
        self._prefilling_at_s = -math.inf  # when an engine last took KV blocks without making a token
        self._moved_at_s: dict[str, float] = {}  # when each engine last made progress, or had nothing to do
        self._undecided: set[str | None] = set()  # engines, and None for the pulses
        self._last_success_at = -math.inf
        self._timed = np.zeros(4)  # of a log: requests, seconds, output tokens and computed prompt tokens

    def take(self, seen: Observation, now_s: float) -> None:
        match seen:
            case Pulse():
                self._last_pulse = seen
                silent_s = min(seen.silent_s, now_s - self._prefilling_at_s)
                if self._is_stall(None, silent_s, seen.in_flight):
                    self._report_pulse(seen, now_s)
                elif seen.silent_s < self._policy.stall_s:
                    self._resolve(now_s, Evidence.TRAFFIC)
            case Event(kind=EventKind.HUNG) if self._last_pulse:
                self._report_pulse(self._last_pulse, now_s)
            case Interval():
                self._take_interval(seen, now_s)
            case Restart() | Departure():
                self._moved_at_s.pop(seen.engine.name, None)
                self._undecided.discard(seen.engine.name)

    def _is_stall(self, who: str | None, silent_s: float, requests: float) -> bool:
        patience_s = self._policy.stall_s * (_LONE_REQUEST if requests <= 1 else 1)
        (self._undecided.add if self._policy.stall_s <= silent_s < patience_s else self._undecided.discard)(
            who
        )
        return silent_s >= patience_s

    def _take_interval(self, interval: Interval, now_s: float) -> None:
        before, after, engine = interval.before, interval.after, interval.engine
        if after.output_tokens is None or (after.running is None and after.waiting is None):
            return
        held = [(scrape.running or 0) + (scrape.waiting or 0) for scrape in (before, after)]
        frozen = all(held) and (after.output_tokens, after.prompt_tokens) == (
            before.output_tokens,
            before.prompt_tokens,
        )
        # vLLM counts a prompt at its first token, but takes blocks for it chunk by chunk.
        if frozen and (after.kv_cache_usage or 0) > (before.kv_cache_usage or 0):
            self._prefilling_at_s, frozen = now_s, False
        moved_at_s = self._moved_at_s.get(engine.name, now_s - (after.observed_at - before.observed_at))
        self._moved_at_s[engine.name] = moved_at_s = moved_at_s if frozen else now_s
        if self._is_stall(engine.name, now_s - moved_at_s, held[1]):
            self._report_stall(now_s, now_s - moved_at_s, Evidence.METRICS, engine.name, engine.name)
        elif not frozen:
            self._resolve(now_s, Evidence.METRICS, engine.name)

    def add(self, tick: Tick) -> None:
        """A log has no pulses, so it shows a stall as a long wait during which no request finished."""
        if self._run.is_soak:
            return
        r, timed = tick.requests, tick.ok & (tick.requests.latency_s > 0)
        ended_at = r.observed_at
        sizes = np.fmax([r.output_tokens, r.prompt_tokens - np.fmax(r.cached_tokens, 0)], 1)
        successes = np.maximum.accumulate(
            np.append(self._last_success_at, np.where(tick.ok, ended_at, -np.inf))
        )
        waited_s = ended_at - np.maximum(r.timestamp, successes[:-1])
        if tick.ok.any():
            self._resolve(tick.end_s, Evidence.TRAFFIC)
        if self._timed[0] >= _LEAST_REQUESTS:
            for row in np.flatnonzero(waited_s >= self._policy.stall_s):
                # Others queue behind a long prefill, and may end before it does.
                began_before = r.timestamp <= ended_at[row] - waited_s[row] / 2
                beside = began_before & (ended_at >= ended_at[row]) & tick.ok
                usual_s = self._usual_s(sizes[0, row], sizes[1, beside].max(initial=1))
                if waited_s[row] > _SLOW_ANSWER * usual_s:
                    onset_s = float(ended_at[row] - waited_s[row]) - self._run.origin
                    self._report_stall(tick.end_s, float(waited_s[row]), Evidence.TRAFFIC, onset_s=onset_s)
                    break
        self._last_success_at = successes[-1]
        self._timed += timed.sum(), r.latency_s[timed].sum(), *sizes[:, timed].sum(axis=1)

    def _usual_s(self, output_tokens: float, prefill_tokens: float) -> float:
        usual: Floats = self._timed[1:] / self._timed[0]
        return float(usual[0] * max(1, output_tokens / usual[1], prefill_tokens / usual[2]))

    def _report_pulse(self, pulse: Pulse, now_s: float) -> None:
        """The replica is only named: pulses have one open stall, whichever replica it is on."""
        self._report_stall(now_s, pulse.silent_s, Evidence.TRAFFIC, pulse.silent_source)

    def _report_stall(
        self,
        now_s: float,
        silent_s: float,
        evidence: Evidence,
        name: str = "",
        source: str = "",
        onset_s: float | None = None,
    ) -> None:
        message = f"{name or 'The engine'}: requests waited for {format_duration(silent_s)} with no token."
        onset_s = max(now_s - silent_s if onset_s is None else onset_s, 0.0)
        self._report(now_s, message, evidence, onset_s=onset_s, source=source, current=silent_s)

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        run, stall_s = self._run, self._policy.stall_s
        detail = f"A wait of {format_duration(stall_s)} with no token would have shown."
        if run.is_soak:
            yield unchecked(self.signal, _UNDECIDED) if self._undecided else checked(self.signal, detail)
        elif self._timed[0]:
            yield checked(self.signal, f"{detail[:-1]}, once its requests had ended.")
        elif run.tally[Sum.SENT]:
            yield not_applicable(self.signal, "No request shows its latency.")
        for engine in run.fleet.engines.values() if run.watches_metrics else ():
            if engine.name in self._undecided:
                yield unchecked(self.signal, _UNDECIDED, source=engine.name)
            elif engine.name in self._moved_at_s:
                yield checked(self.signal, detail, source=engine.name)
            else:
                yield not_applicable(self.signal, "Its metrics do not show its queue.", source=engine.name)
