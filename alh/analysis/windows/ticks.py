"""Cuts traffic into ticks: the short stretches that are summed up and judged.

Where a tick ends depends only on the records, never on how they were batched. That is what makes a replay
give the live run's findings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from alh.analysis.windows.table import Ints, number, ratio
from alh.model.batch import Bools, Floats, Requests

# A tick's length. Each costs the same to judge, so they grow with the run as far as a quick alert allows.
_SHORTEST_S = 5.0
_SHARE_OF_RUN = 1 / 20
_CHECK_S = 50.0  # so that an outage shows within a minute
_LONGEST_BUSY_S = 99.0  # two checks, for a tick that has either of:
_BUSY_REQUESTS = 1000
_BUSY_SHARE = 1 / 150  # of the requests so far
_MOST_REQUESTS = 10_000  # an open tick is in memory, so heavy traffic gets short ones
# The burst of requests gone plainly wrong that ends a tick early. A false one costs only a short tick.
_SYMPTOMS = 3
_LEAST_BURST = 8  # requests
_BURST_Z = 4.0
_KEPT = 0.7  # of what is remembered, at each tick; a lasting fault soon becomes the usual
# The request rate.
_RATE_REQUESTS = 200  # enough to know it within 7%
_RATE_MEMORY_S = 60.0  # older load says little about a request
_LARGE_TICK = 30  # requests; enough to tell a pause from a usual gap
_IDLE_GAPS = 10  # one Poisson gap in 22,000 is so many times the usual, so a longer one is a pause


@dataclass(frozen=True)
class Span:
    """A stretch of the run, in seconds from its first record."""

    start_s: float
    end_s: float
    load: float  # requests a second
    # Of the mean request: its prompt tokens, cached or not, its output tokens and its decode steps. 0 if unknown.
    sizes: Floats = field(default_factory=lambda: np.zeros(3), kw_only=True)

    @property
    def arrivals(self) -> tuple[float, float]:
        """A number of requests, and the seconds in which they came. No two spans count the same one."""
        seconds = self.end_s - self.start_s
        return self.load * seconds, seconds

    def followed_by(self, later: Span) -> Span:
        """Both as one span. One without tokens was idle, whatever least load it was given."""
        requests = np.array([span.arrivals[0] * span.sizes.any() for span in (self, later)])
        load = float(requests.sum()) / (later.end_s - self.start_s) or later.load
        sizes = ratio(requests @ np.array([self.sizes, later.sizes]), requests.sum())
        return Span(self.start_s, later.end_s, load, sizes=sizes)


@dataclass(frozen=True)
class Tick(Span):
    """The traffic that ended in a span."""

    requests: Requests
    names: list[str]
    codes: Ints  # each request's type, as an index into `names`
    active_s: float  # in which they came

    @property
    def arrivals(self) -> tuple[float, float]:
        return len(self.codes), self.active_s

    @cached_property
    def ok(self) -> Bools:
        return self.requests.ok

    @cached_property
    def log_prompt_tokens(self) -> Floats:
        """Zero where they are unknown."""
        return np.log(np.fmin(np.fmax(self.requests.prompt_tokens, 1), 2**30))

    def by_type(self, amounts: Floats | Bools) -> Floats:
        return np.bincount(self.codes, amounts, len(self.names)).astype(np.float64, copy=False)


def _held_to_expected_hits(r: Requests) -> Requests:
    """A trace's prefixes come back after any time, so what a healthy cache has evicted moves through a run."""
    known = r.expected_hit_tokens >= 0
    if not known.any():
        return r
    return r.with_columns(cacheable_tokens=np.where(known, r.expected_hit_tokens, r.cacheable_tokens))


def _mean_tokens(tokens: Floats) -> float:
    known = tokens[(tokens > 0) & (tokens < math.inf)]
    return float(known.mean()) if len(known) else 0.0


def _running_symptoms(r: Requests) -> Floats:
    """Row i counts, among the first i requests: failures, dead drafts, and misses of the cache."""
    dead = 4 * r.accepted_tokens <= r.spec_steps
    missed = 4 * r.cached_tokens < np.fmin(r.cacheable_tokens, r.prompt_tokens)
    counts = np.zeros((len(r) + 1, _SYMPTOMS))
    np.cumsum(np.column_stack([~r.ok, dead, missed]), axis=0, out=counts[1:])
    return counts


class _UsualSymptoms:
    """Raises no alert: it only has an outage judged within a minute, however thin the traffic or old the run."""

    def __init__(self) -> None:
        self._counts = np.zeros(_SYMPTOMS)
        self._requests = 0.0

    def add(self, counts: Floats, requests: int) -> None:
        self._counts = _KEPT * self._counts + counts
        self._requests = _KEPT * self._requests + requests

    def are_exceeded_by(self, counts: Floats, requests: int) -> bool:
        scale = requests / max(self._requests, 1)
        return any(
            count - usual * scale >= max(_LEAST_BURST, _BURST_Z * (usual * scale * (1 + scale)) ** 0.5)
            for count, usual in zip(counts.tolist(), self._counts.tolist(), strict=True)
        )


class Ticker:
    """A tick lasts a twentieth of the run so far; enough requests end it after 100 s, and symptoms after 50."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._first_at: float | None = None
        self._start_at = self._check_at = math.inf
        self._pending: list[Requests] = []
        self._pending_count = self._closed_count = 0
        self._pending_symptoms = np.zeros(_SYMPTOMS)
        self._usual_symptoms = _UsualSymptoms()
        self._remembered = (1.0, 1.0)  # requests and seconds behind the last rate
        self._closed_at = self._answered_at = origin

    def cut(self, traffic: Requests, now: float) -> Iterator[Tick]:
        """The ticks that have ended by `now`, the time of the newest record of any kind."""
        traffic = _held_to_expected_hits(traffic)
        times = traffic.observed_at
        running = _running_symptoms(traffic)
        taken = 0

        def hold(stop: int) -> None:
            if stop > taken:
                self._pending.append(traffic[taken:stop])
                self._pending_count += stop - taken
                self._pending_symptoms += running[stop] - running[taken]

        while True:
            if self._start_at == math.inf and taken < len(times):
                self._open(float(times[taken]))
            if self._check_at > now:
                break
            reached = max(taken, int(times.searchsorted(self._check_at)))
            if self._is_complete(reached - taken, running[reached] - running[taken]):
                hold(reached)
                taken = reached
                yield self._close(self._check_at)
            else:
                self._check_at += _CHECK_S
        hold(len(times))

    def flush(self, now: float) -> Tick | None:
        """The last tick, cut short by the end of the records."""
        return self._close(now) if self._pending else None

    @property
    def _full_length_s(self) -> float:
        assert self._first_at is not None
        requests, seconds = self._remembered
        filled_s = _MOST_REQUESTS * seconds / requests
        longest_s = filled_s if filled_s < _LONGEST_BUSY_S else math.inf
        return max(_SHORTEST_S, min((self._start_at - self._first_at) * _SHARE_OF_RUN, longest_s))

    def _open(self, at: float) -> None:
        self._first_at = at if self._first_at is None else self._first_at
        self._start_at = max(at, self._closed_at)  # a followed log may be a little out of order
        self._check_at = self._start_at + min(self._full_length_s, _CHECK_S)

    def _is_complete(self, further_requests: int, further_symptoms: Floats) -> bool:
        count = self._pending_count + further_requests
        busy = count >= min(_BUSY_REQUESTS, _BUSY_SHARE * self._closed_count)
        return (
            self._check_at >= self._start_at + self._full_length_s
            or (busy and self._check_at >= self._start_at + _LONGEST_BUSY_S)
            or self._usual_symptoms.are_exceeded_by(self._pending_symptoms + further_symptoms, count)
        )

    def _close(self, end_at: float) -> Tick:
        requests = Requests.joined(self._pending)
        start_s = self._start_at - self._origin
        active_s = self._active_s(requests)
        load = self._rate(len(requests), active_s, end_at)
        self._closed_count += len(requests)
        self._usual_symptoms.add(self._pending_symptoms, len(requests))
        self._pending, self._pending_count, self._pending_symptoms = [], 0, np.zeros(_SYMPTOMS)
        self._start_at = self._check_at = math.inf
        return Tick(
            start_s,
            end_at - self._origin,
            load,
            requests,
            *number(requests.prompt_type.tolist()),
            active_s,
            sizes=np.array([_mean_tokens(requests.prompt_tokens), _mean_tokens(requests.output_tokens), 0]),
        )

    def _active_s(self, r: Requests) -> float:
        """Since the last tick's last answer, less the pauses that a lull, a stopped watch or thinning leaves."""
        ended_at = np.append(self._answered_at if self._closed_count else r.timestamp.min(), r.observed_at)
        self._answered_at, seconds = ended_at[-1], ended_at[-1] - ended_at[0]
        idle_s = np.minimum.accumulate(r.timestamp[::-1])[::-1] - ended_at[:-1]  # with no request in flight
        if len(r) < _LARGE_TICK:
            gap_s = (ended_at[0] - self._origin) / max(self._closed_count, 1)
            return max(float(seconds - (idle_s - max(_IDLE_GAPS * gap_s, _SHORTEST_S)).clip(0).sum()), 1.0)
        is_pause = idle_s > max(_IDLE_GAPS * np.ptp(ended_at[1:]) / len(r), _SHORTEST_S)
        return max(float((seconds - idle_s @ is_pause) / (1 - is_pause.mean())), 1.0)

    def _rate(self, count: int, active_s: float, end_at: float) -> float:
        """A small tick borrows from the minute before it, unless its own count shows that the rate changed."""
        # A small tick cannot tell a pause, so silence at either end is part of its rate.
        since_at = max(self._closed_at, self._start_at - max(_RATE_MEMORY_S, end_at - self._start_at))
        seconds = max(active_s if count >= _LARGE_TICK else end_at - since_at, 1.0)
        earlier, earlier_s = self._remembered
        expected = earlier * seconds / earlier_s
        changed = abs(count - expected) > 3 * math.sqrt(expected + 1)
        kept = (
            0.0 if changed else min(1.0, max(0, _RATE_REQUESTS - count) / earlier, _RATE_MEMORY_S / earlier_s)
        )
        self._remembered = (count + kept * earlier, seconds + kept * earlier_s)
        self._closed_at = end_at
        return self._remembered[0] / self._remembered[1]
