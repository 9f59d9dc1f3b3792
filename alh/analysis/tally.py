"""Plain totals of the workload's traffic, for each type and for the run."""

from enum import IntEnum

import numpy as np

from alh.analysis.table import Table
from alh.analysis.ticks import Tick
from alh.batch import Floats

_LATE_S = 1.0


class Sum(IntEnum):
    SENT = 0
    OK = 1
    LATE = 2  # sent long after it was due
    DRAFTED = 3  # requests with verify steps
    STEPS = 4
    ACCEPTED = 5
    ESTIMATED = 6
    HIT_REQUESTS = 7  # of `DRAFTED`, those that hit the cache for most of their prompt
    HIT_STEPS = 8
    HIT_ACCEPTED = 9
    MISS_REQUESTS = 10
    MISS_STEPS = 11
    MISS_ACCEPTED = 12
    PROMPT_TOKENS = 13  # of requests that report their hits
    CACHED_TOKENS = 14
    CACHEABLE_REQUESTS = 15
    CACHEABLE_TOKENS = 16
    CHECKED_REQUESTS = 17  # of `CACHEABLE_REQUESTS`, those that report their hits
    CHECKED_TOKENS = 18
    SERVED_TOKENS = 19


class Tally:
    def __init__(self) -> None:
        self.types: Table[str] = Table(len(Sum))
        self.totals: Floats = np.zeros(len(Sum))

    def __getitem__(self, which: Sum) -> float:
        return float(self.totals[which])

    def add(self, tick: Tick) -> None:
        r, ok = tick.requests, tick.ok
        drafted = ok & (r.spec_steps > 0) & (r.accepted_tokens >= 0)
        hit = drafted & (2 * r.cached_tokens > r.prompt_tokens)
        miss = drafted & (r.cached_tokens == 0)
        reported = ok & (r.cached_tokens >= 0) & (r.prompt_tokens > 0)
        cacheable = ok & (r.cacheable_tokens > 0)
        checked = cacheable & (r.cached_tokens >= 0)
        terms = {
            Sum.SENT: np.ones(len(r), dtype=bool),
            Sum.OK: ok,
            Sum.LATE: r.timestamp - r.due_at > _LATE_S,
            Sum.DRAFTED: drafted,
            Sum.STEPS: np.where(drafted, r.spec_steps, 0),
            Sum.ACCEPTED: np.where(drafted, r.accepted_tokens, 0),
            Sum.ESTIMATED: drafted & (r.counts_estimated == 1),
            Sum.HIT_REQUESTS: hit,
            Sum.HIT_STEPS: np.where(hit, r.spec_steps, 0),
            Sum.HIT_ACCEPTED: np.where(hit, r.accepted_tokens, 0),
            Sum.MISS_REQUESTS: miss,
            Sum.MISS_STEPS: np.where(miss, r.spec_steps, 0),
            Sum.MISS_ACCEPTED: np.where(miss, r.accepted_tokens, 0),
            Sum.PROMPT_TOKENS: np.where(reported, r.prompt_tokens, 0),
            Sum.CACHED_TOKENS: np.where(reported, r.cached_tokens, 0),
            Sum.CACHEABLE_REQUESTS: cacheable,
            Sum.CACHEABLE_TOKENS: np.where(cacheable, r.cacheable_tokens, 0),
            Sum.CHECKED_REQUESTS: checked,
            Sum.CHECKED_TOKENS: np.where(checked, r.cacheable_tokens, 0),
            Sum.SERVED_TOKENS: np.where(checked, r.cached_tokens, 0),
        }
        amounts = np.array([tick.by_type(terms[which]) for which in Sum])
        self.types.add(tick.names, amounts)
        self.totals = self.totals + amounts.sum(axis=1)
