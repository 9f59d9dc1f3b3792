"""Spots the moments worth a mark on a dashboard: an engine restarted or exited, or its cache was reset."""

from dataclasses import dataclass

import numpy as np

from alh.batch import Batch
from alh.outlets.labels import label_value
from alh.records import EventKind, Scrape

MAX_ENGINES = 1000
_JITTER_S = 2.0  # of a start time that was derived from an uptime
_EVENTS = {
    EventKind.CACHE_RESET: "The prefix cache was reset.",
    EventKind.ENGINE_EXITED: "The engine exited.",
}


@dataclass(frozen=True)
class Restart:
    at: float
    text: str


class Restarts:
    def __init__(self) -> None:
        self._last: dict[tuple[str, str], Scrape] = {}
        self._newest_start: float | None = None

    def seen_in(self, batch: Batch) -> list[Restart]:
        # By replica, since its data-parallel engines restart together.
        restarted = {scrape.source: scrape.observed_at for scrape in batch.scrapes if self._restarted(scrape)}
        restarts = [
            Restart(at, f"{label_value(source) or 'The engine'} restarted.")
            for source, at in restarted.items()
        ]
        restarts += [
            Restart(event.observed_at, event.message or _EVENTS[event.kind])
            for event in batch.events
            if event.kind in _EVENTS
        ]
        return restarts if self._last else restarts + self._in_requests(batch)

    def _restarted(self, now: Scrape) -> bool:
        if now.error:
            return False
        before = self._last.pop((now.source, now.engine), now)
        self._last[now.source, now.engine] = now
        if len(self._last) > MAX_ENGINES:
            del self._last[next(iter(self._last))]
        if before.engine_started_at and now.engine_started_at:
            return now.engine_started_at > before.engine_started_at + _JITTER_S
        return now.output_tokens is not None and now.output_tokens < (before.output_tokens or 0)

    def _in_requests(self, batch: Batch) -> list[Restart]:
        """For a log, which has no scrapes."""
        known, newest = self._newest_start, float(np.fmax.reduce(batch.requests.engine_started_at, initial=0))
        if newest <= (known or 0) + _JITTER_S:
            return []
        self._newest_start = newest
        return [Restart(newest, "The engine restarted.")] if known else []
