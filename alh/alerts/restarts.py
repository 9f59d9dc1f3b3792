"""The moments worth a mark on a dashboard: an engine restarted or exited, or its cache was reset."""

from collections.abc import Iterable
from dataclasses import dataclass

from alh.model.records import COLD_CACHE_EVENTS, Event


@dataclass(frozen=True)
class Restart:
    at: float
    text: str


def restarts_among(events: Iterable[Event]) -> list[Restart]:
    return [
        Restart(event.observed_at, event.message or COLD_CACHE_EVENTS[event.kind])
        for event in events
        if event.kind in COLD_CACHE_EVENTS
    ]
