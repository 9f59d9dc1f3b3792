"""Restarts and cache flushes. A loss that one of them undoes is evidence of state that ages, and is reported."""

from dataclasses import dataclass

import numpy as np

from alh.analysis.finding_log import FindingLog
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.counters import NewestStart
from alh.model.verdict import Evidence, Finding, Shape, Signal

_TIMES_SHOWN = 5
_LEAST_REQUESTS, _ENOUGH_REQUESTS = 30, 1000  # to speak of a type's level; after which it may be ageing again


@dataclass
class _Since:
    """The traffic of a type with a finding, since the last reset."""

    finding: Finding
    requests: float = 0
    steps: float = 0
    accepted: float = 0


class Resets:
    def __init__(self, finding_log: FindingLog, origin: float) -> None:
        self.starts = NewestStart(origin)
        self._finding_log = finding_log
        self._origin = origin
        self._count = 0
        self._times_s: list[float] = []
        self._last_s = 0.0
        self._watched: dict[str, _Since] = {}

    def restart_in(self, tick: Tick) -> float | None:
        """When the engine restarted, if this tick shows that it did."""
        newest = float(np.fmax.reduce(tick.requests.engine_started_at))
        if np.isnan(newest) or not self.starts.is_restart(newest):
            return None
        return min(newest - self._origin, tick.end_s)

    def record(self, at_s: float) -> None:
        self._count += 1
        self._last_s = at_s
        self._times_s = [*self._times_s, at_s][:_TIMES_SHOWN]
        more = f" and {self._count - _TIMES_SHOWN} more times" if self._count > _TIMES_SHOWN else ""
        times = ", ".join(map(format_duration, self._times_s))
        self._finding_log.note(f"The engine restarted, or its cache was reset, at {times}{more}.", "resets")
        self._watched = {
            finding.prompt_type: _Since(finding)
            for finding in self._finding_log.about(Signal.ACCEPTANCE_LENGTH)
            # Sentinels have levels of their own, which traffic cannot be compared with.
            if finding.prompt_type is not None
            and finding.shape is not Shape.LEVEL
            and finding.evidence is Evidence.TRAFFIC
        }

    def follow(self, tick: Tick) -> None:
        if not self._watched:
            return
        r = tick.requests
        after = tick.ok & (r.timestamp >= self._origin + self._last_s) & r.has_drafts
        sums = [tick.by_type(np.where(after, column, 0)) for column in (1.0, r.spec_steps, r.accepted_tokens)]
        for name, requests, steps, accepted in zip(tick.names, *sums, strict=True):
            if since := self._watched.get(name):
                since.requests += requests
                since.steps += steps
                since.accepted += accepted
                if since.requests >= _LEAST_REQUESTS:
                    self._note(name, since)
                if since.requests >= _ENOUGH_REQUESTS:
                    del self._watched[name]

    def _note(self, name: str, since: _Since) -> None:
        baseline, low = since.finding.baseline or 0.0, since.finding.current or 0.0
        length = 1 + since.accepted / since.steps
        outcome = "came back to" if length > (baseline + low) / 2 else "was still only"
        self._finding_log.note(
            f"{name}: after the restart or cache reset at {format_duration(self._last_s)}, acceptance length "
            f"{outcome} {length:.2f} (it began at {baseline:.2f}).",
            f"reset {name}",
        )
