"""How records show that an engine started again. The detector, the store, the report and the outlets all go by this."""

import math
from operator import attrgetter

import numpy as np

from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Scrape

MAX_ENGINES = 1024  # that any part of alh follows at once
COUNTERS = (
    "spec_steps", "accepted_tokens", "cache_queried_tokens", "cache_hit_tokens", "output_tokens",
    "finished_requests", "preemptions", "ttft_sum_s", "ttft_count", "tpot_sum_s", "tpot_count",
    "prompt_tokens", "external_hit_tokens", "failed_requests", "http_responses", "http_server_errors",
)  # fmt: skip
_SCRAPED_JITTER_S = 1.0
_LOGGED_JITTER_S = 2.0  # of a start time that was derived from an uptime
_CLOCK_SKEW_S = 2.0
_FRESH_SHARE = 0.25  # of the tokens that the process before it had counted
_counters = attrgetter(*COUNTERS)


def restarted_between(before: Scrape, after: Scrape) -> bool:
    """Of two readings of one engine. Not every server gives its start time, so a counter that fell counts too."""
    was, now = before.engine_started_at, after.engine_started_at
    return bool(was and now and now > was + _SCRAPED_JITTER_S) or any(
        old is not None and new is not None and -math.inf < new - old < 0
        for old, new in zip(_counters(before), _counters(after), strict=True)
    )


def is_new_process(before: Scrape, after: Scrape) -> bool:
    """Whether what looks like a restart is one. A balancer that turns to another worker looks much the same."""
    was, now = before.engine_started_at, after.engine_started_at
    if was and now and abs(now - was) > _SCRAPED_JITTER_S:
        if now < was:
            return False
        if now > before.observed_at - _CLOCK_SKEW_S:
            return True
    return (after.output_tokens or 0) <= _FRESH_SHARE * (before.output_tokens or 0)


class NewestStart:
    """Follows the `engine_started_at` of requests, where several replicas may share a log."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._newest: float | None = None

    def is_restart(self, started_at: float) -> bool:
        known = self._newest
        self._newest = started_at if known is None else max(known, started_at)
        return known is not None and started_at > max(known + _LOGGED_JITTER_S, self._origin)

    def expect(self, at: float) -> None:
        """A start that is known from an event must not count again when requests show it."""
        self._newest = at


class UnrecordedRestarts:
    """Makes an event of each restart that alh did not cause, and that therefore has none."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], Scrape] = {}  # the stalest first
        self._starts: NewestStart | None = None
        self._has_scrapes = False

    def seen_in(self, batch: Batch) -> list[Event]:
        if batch.is_empty:
            return []
        self._starts = self._starts or NewestStart(batch.first_moment)
        relaunches = [event for event in batch.events if event.kind is EventKind.ENGINE_RESTARTED]
        records: list[Scrape | Event] = [*batch.scrapes, *relaunches]
        found = []
        for record in sorted(records, key=lambda record: record.observed_at):
            if isinstance(record, Event):
                self._last.clear()
                self._starts.expect(record.observed_at)
            elif record.error is None and self._follows_restart(record):
                found.append(_restart(record.observed_at, record.source))
        if not self._has_scrapes:
            starts = batch.requests.engine_started_at
            found += map(_restart, filter(self._starts.is_restart, np.unique(starts[starts > 0]).tolist()))
        return list(dict.fromkeys(found))  # a replica's data-parallel engines restart together

    def _follows_restart(self, scrape: Scrape) -> bool:
        self._has_scrapes = True
        before = self._last.pop((scrape.source, scrape.engine), scrape)
        self._last[scrape.source, scrape.engine] = scrape
        if len(self._last) > MAX_ENGINES:
            del self._last[next(iter(self._last))]
        return restarted_between(before, scrape)


def _restart(at: float, source: str = "") -> Event:
    message = f"{source or 'The engine'} restarted."
    return Event(observed_at=at, kind=EventKind.ENGINE_RESTARTED, message=message)
