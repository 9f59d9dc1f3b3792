"""What two readings of an engine show: how far its counters rose, and whether it started again.

The detector, the store, the reports and the probes all go by this.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Scrape

MAX_ENGINES = 1024  # that any part of alh follows at once
COUNTERS = (
    "spec_steps", "accepted_tokens", "cache_queried_tokens", "cache_hit_tokens", "output_tokens",
    "finished_requests", "preemptions", "ttft_sum_s", "ttft_count", "tpot_sum_s", "tpot_count",
    "prompt_tokens", "external_hit_tokens", "failed_requests", "http_responses", "http_server_errors",
    "draft_tokens",
)  # fmt: skip
_SCRAPED_JITTER_S = 1.0
_LOGGED_JITTER_S = 2.0  # of a start time that was derived from an uptime
_CLOCK_SKEW_S = 2.0
_WORST_CLOCK_SKEW_S = 600.0
_FRESH_SHARE = 0.25  # of the tokens that the process before it had counted
_KNOWN_PROCESSES = 8
_TAKEN_UP_SHARE = 0.05
_counters = attrgetter(*COUNTERS)

Rises = Mapping[str, float]  # by the names in `COUNTERS`


def rises(before: Scrape, after: Scrape) -> Rises:
    """A counter is left out if either reading lacks it, or if it fell."""
    return {
        name: new - old
        for name, old, new in zip(COUNTERS, _counters(before), _counters(after), strict=True)
        if old is not None and new is not None and 0 <= new - old < math.inf
    }


def summed(scrapes: Sequence[Scrape]) -> Scrape:
    """The counters of several engines as one's. A counter that any of them lacks is unknown."""
    columns = zip(COUNTERS, zip(*map(_counters, scrapes), strict=True), strict=False)
    totals: dict[str, Any] = {name: sum(column) for name, column in columns if None not in column}
    return Scrape(observed_at=max((scrape.observed_at for scrape in scrapes), default=0.0), **totals)


def decoded_tokens(risen: Rises) -> float:
    """Those that speculation could have drafted: a request's first comes from its prefill."""
    return risen.get("output_tokens", 0) - risen.get("finished_requests", 0)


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
        if now < before.observed_at - _WORST_CLOCK_SKEW_S:  # it was already running beside the other
            return False
    return (after.output_tokens or 0) <= _FRESH_SHARE * (before.output_tokens or 0)


class Processes:
    """Those that have answered for one engine. None comes back from a restart, so one that does is a balancer's."""

    def __init__(self) -> None:
        self._left: deque[Scrape] = deque(maxlen=_KNOWN_PROCESSES)  # the last reading of each

    def returns(self, before: Scrape, after: Scrape) -> bool:
        """Takes each pair of readings in turn."""
        if has_restarted := restarted_between(before, after):
            self._left.append(before)
        if after.engine_started_at and before.engine_started_at:
            return not _same_start(before, after) and any(_same_start(left, after) for left in self._left)
        # With no start time: in one interval, it is back where it was left after a long life.
        return not has_restarted and any(_takes_up(left, before, after) for left in self._left)


def _same_start(one: Scrape, other: Scrape) -> bool:
    return abs((one.engine_started_at or 0) - (other.engine_started_at or 0)) <= _SCRAPED_JITTER_S


def _takes_up(left: Scrape, before: Scrape, after: Scrape) -> bool:
    was, low, now = (scrape.output_tokens or 0 for scrape in (left, before, after))
    return low <= _FRESH_SHARE * was and was <= now < (1 + _TAKEN_UP_SHARE) * was


class LastScrapes:
    """Each engine's latest reading. The stalest makes room."""

    def __init__(self) -> None:
        self._by_engine: dict[tuple[str, str], Scrape] = {}

    def swap(self, scrape: Scrape) -> Scrape:
        """Keeps it, and returns the one before it. An engine's first follows itself."""
        before = self._by_engine.pop((scrape.source, scrape.engine), scrape)
        self._by_engine[scrape.source, scrape.engine] = scrape
        if len(self._by_engine) > MAX_ENGINES:
            del self._by_engine[next(iter(self._by_engine))]
        return before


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
        self._last = LastScrapes()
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
                self._last = LastScrapes()
                self._starts.expect(record.observed_at)
            elif record.error is None:
                self._has_scrapes = True
                if self._is_restart(record):
                    found.append(_restart(record.observed_at, record.source))
        if not self._has_scrapes:
            starts = batch.requests.engine_started_at
            found += map(_restart, filter(self._starts.is_restart, np.unique(starts[starts > 0]).tolist()))
        return list(dict.fromkeys(found))  # a replica's data-parallel engines restart together

    def _is_restart(self, scrape: Scrape) -> bool:
        """Not where a balancer may have turned to another worker."""
        before = self._last.swap(scrape)
        return restarted_between(before, scrape) and is_new_process(before, scrape)


def _restart(at: float, source: str = "") -> Event:
    message = f"{source or 'The engine'} restarted."
    return Event(observed_at=at, kind=EventKind.ENGINE_RESTARTED, message=message)
