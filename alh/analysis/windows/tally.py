"""Plain totals of the workload's traffic, for each type and for the run."""

from enum import IntEnum

import numpy as np

from alh.analysis.trend.groups import hot_count
from alh.analysis.windows.table import Table
from alh.analysis.windows.ticks import Tick
from alh.model.batch import Bools, Floats, Requests

_LATE_S = 1.0  # far beyond the event loop's jitter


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
    REPEAT_REQUESTS = 20  # of `CHECKED_REQUESTS`, those that came right after one of the same type
    REPEAT_TOKENS = 21
    REPEAT_SERVED_TOKENS = 22


class Tally:
    def __init__(self) -> None:
        self.types: Table[str] = Table(len(Sum))
        self.totals: Floats = np.zeros(len(Sum))
        self.other_prompt_tokens = self.other_cached_tokens = 0.0  # of alh's requests that are no traffic

    def __getitem__(self, which: Sum) -> float:
        return float(self.totals[which])

    def hot_types(self) -> list[str]:
        sent = self.types.cells[Sum.SENT]
        ranked = np.argsort(-sent, kind="stable")
        return [self.types.keys[i] for i in ranked[: hot_count(sent[ranked] / max(self[Sum.SENT], 1))]]

    def sent(self, name: str) -> float:
        return float(self.types.cells[Sum.SENT, self.types.index[name]]) if name in self.types.index else 0.0

    def acceptance_length(self, name: str | None = None) -> float | None:
        """Of one type, or of all."""
        if name is not None and name not in self.types.index:
            return None
        sums = self.totals if name is None else self.types.cells[:, self.types.index[name]]
        return float(1 + sums[Sum.ACCEPTED] / sums[Sum.STEPS]) if sums[Sum.STEPS] else None

    def add_others(self, r: Requests) -> None:
        self.other_prompt_tokens += float(r.prompt_tokens[r.reports_hits].sum())
        self.other_cached_tokens += float(r.cached_tokens[r.reports_hits].sum())

    def add(self, tick: Tick) -> None:
        r, ok = tick.requests, tick.ok
        drafted = ok & r.has_drafts
        hit = drafted & (2 * r.cached_tokens > r.prompt_tokens)
        miss = drafted & (r.cached_tokens == 0)
        reported = ok & r.reports_hits
        cacheable = ok & (r.cacheable_tokens > 0)
        checked = cacheable & (r.cached_tokens >= 0)
        repeated = checked & (np.diff(tick.codes, prepend=-1) == 0)
        # Which requests each sum covers, and of what; None counts them.
        terms: list[tuple[Bools, dict[Sum, Floats | None]]] = [
            (np.ones(len(r), dtype=bool), {Sum.SENT: None}),
            (ok, {Sum.OK: None}),
            (r.queued_s > _LATE_S, {Sum.LATE: None}),
            (drafted, {Sum.DRAFTED: None, Sum.STEPS: r.spec_steps, Sum.ACCEPTED: r.accepted_tokens}),
            (drafted & (r.counts_estimated == 1), {Sum.ESTIMATED: None}),
            (hit, {Sum.HIT_REQUESTS: None, Sum.HIT_STEPS: r.spec_steps, Sum.HIT_ACCEPTED: r.accepted_tokens}),
            (
                miss,
                {Sum.MISS_REQUESTS: None, Sum.MISS_STEPS: r.spec_steps, Sum.MISS_ACCEPTED: r.accepted_tokens},
            ),
            (reported, {Sum.PROMPT_TOKENS: r.prompt_tokens, Sum.CACHED_TOKENS: r.cached_tokens}),
            (cacheable, {Sum.CACHEABLE_REQUESTS: None, Sum.CACHEABLE_TOKENS: r.cacheable_tokens}),
            (checked, {Sum.CHECKED_REQUESTS: None, Sum.CHECKED_TOKENS: r.cacheable_tokens}),
            (checked, {Sum.SERVED_TOKENS: r.cached_tokens}),
            (repeated, {Sum.REPEAT_REQUESTS: None, Sum.REPEAT_TOKENS: r.cacheable_tokens}),
            (repeated, {Sum.REPEAT_SERVED_TOKENS: r.cached_tokens}),
        ]
        amounts = np.zeros((len(Sum), len(tick.names)))
        for covered, sums in terms:
            if len(codes := tick.codes[covered]):
                for which, column in sums.items():
                    amounts[which] = np.bincount(
                        codes, None if column is None else column[covered], len(tick.names)
                    )
        self.types.add(tick.names, amounts)
        self.totals = self.totals + amounts.sum(axis=1)
