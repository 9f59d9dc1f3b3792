"""The engines behind a run's scrapes. The checks take what each did between two of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from alh.analysis.finding_log import FindingLog
from alh.analysis.windows.ticks import Span
from alh.model.counters import MAX_ENGINES, Processes, Rises, is_new_process, restarted_between, rises
from alh.model.records import Scrape

GONE_S = 3600.0  # longer than any restart
EXTERNAL_TIER = " external cache"  # follows an engine's name in the source of a finding about that
_LONGEST_SPAN_S = 58.0  # just under a multiple of the usual interval, so that jitter does not add a scrape
_SHARE_OF_RUN = 1 / 60  # so that a short watch has enough spans
_USUAL_OUTPUT_TOKENS = 100  # any would do, since only ratios of load count
_RESTARTED = "restarted: its counters began again."
_MAY_HAVE_RESTARTED = "restarted, or another process answered for it."


@dataclass(frozen=True)
class Interval:
    """What an engine did between two scrapes."""

    engine: Engine
    before: Scrape
    after: Scrape
    rises: Rises
    span: Span | None  # the stretch that ends here, if one is long enough to have a load

    @property
    def is_active(self) -> bool:
        return bool(self.rises.get("output_tokens") or self.rises.get("spec_steps"))

    @property
    def requests(self) -> float:
        return _requests(self.rises)


@dataclass(frozen=True)
class Restart:
    engine: Engine
    is_certain: bool  # otherwise a balancer may have passed the scrape to another worker


@dataclass(frozen=True)
class Departure:
    engine: Engine


class Engine:
    def __init__(self, first: Scrape, now_s: float) -> None:
        rank = f"engine {first.engine}" if first.engine not in ("", "0") else ""
        self.source = first.source
        self.name = f"{first.source} {rank}".strip()
        self.totals: dict[str, float] = {}
        self.has_worked = False
        self.seen_at_s = self.first_s = now_s
        self._last = self._span_start = first
        self._processes = Processes()
        self._doubted_at_s = self._jumped_at_s = -math.inf

    @property
    def title(self) -> str:
        return self.name or "The engine"

    @property
    def jumps(self) -> bool:
        """Whether its scrapes come from several processes, which makes their differences meaningless."""
        return self.seen_at_s - self._jumped_at_s < GONE_S

    def advance(self, scrape: Scrape, now_s: float, was_down: bool) -> Interval | Restart:
        last, self._last, self.seen_at_s = self._last, scrape, now_s
        if was_down:
            self._processes = Processes()
        elif self._processes.returns(last, scrape):
            self._jumped_at_s = now_s
        # One that crashes before its first token has no counter that could fall.
        if restarted_between(last, scrape) or (was_down and _may_have_restarted_idle(last, scrape)):
            self._span_start = scrape
            if not (is_certain := was_down or is_new_process(last, scrape)):
                self._jumped_at_s = now_s if now_s - self._doubted_at_s < GONE_S else self._jumped_at_s
                self._doubted_at_s = now_s
            return Restart(self, is_certain)
        return Interval(self, last, scrape, rises(last, scrape), self._end_span(scrape, now_s))

    def _end_span(self, scrape: Scrape, now_s: float) -> Span | None:
        seconds = scrape.observed_at - self._span_start.observed_at
        if seconds <= min((now_s - self.first_s) * _SHARE_OF_RUN, _LONGEST_SPAN_S):
            return None
        risen, self._span_start = rises(self._span_start, scrape), scrape
        requests, output = max(_requests(risen), 1), risen.get("output_tokens", 0)
        prompt = risen.get("prompt_tokens", risen.get("cache_queried_tokens", 0))
        sizes = np.array([prompt, output, max(output - risen.get("accepted_tokens", 0), 0)]) / requests
        return Span(now_s - seconds, now_s, requests / seconds, sizes=sizes)


class Fleet:
    def __init__(self, finding_log: FindingLog) -> None:
        self.engines: dict[tuple[str, str], Engine] = {}
        self.totals: dict[str, float] = {}
        self.active_scrapes = self.failed_scrapes = 0
        self.failing: dict[str, str] = {}  # the sources whose last scrape failed, and why
        self.is_overfull = False  # an engine found no place
        self._finding_log = finding_log
        self._last_active_at: dict[str, float] = {}

    def add(self, scrape: Scrape, now_s: float) -> Iterator[Interval | Restart | Departure]:
        if scrape.error is not None:
            self.failed_scrapes += 1
            if len(self.failing) < MAX_ENGINES:
                self.failing[scrape.source] = scrape.error
            return
        # Any other error came from a process that was up.
        was_down = not self.failing.pop(scrape.source, "HTTP").startswith(("HTTP", "timed out"))
        if (engine := self.engines.get((scrape.source, scrape.engine))) is None:
            yield from self._admit(scrape, now_s)
            return
        step = engine.advance(scrape, now_s, was_down)
        if engine.jumps:
            self._finding_log.retract(
                *(f"{engine.title} {words}" for words in (_RESTARTED, _MAY_HAVE_RESTARTED))
            )
            return
        if isinstance(step, Interval):
            self._count(step)
        elif step.is_certain:
            self._finding_log.note(f"{engine.title} {_RESTARTED}")
        else:
            self._finding_log.note(f"{engine.title} {_MAY_HAVE_RESTARTED}")
        yield step

    def _count(self, interval: Interval) -> None:
        for totals in (self.totals, interval.engine.totals):
            for name, rise in interval.rises.items():
                totals[name] = totals.get(name, 0.0) + rise
        if interval.is_active:
            scrape = interval.after
            interval.engine.has_worked = True
            self.active_scrapes += self._last_active_at.get(scrape.source) != scrape.observed_at
            self._last_active_at[scrape.source] = scrape.observed_at

    def _admit(self, scrape: Scrape, now_s: float) -> Iterator[Departure]:
        """Only an engine that has left gives up its place. Live ones would evict each other, and none be judged."""
        if len(self.engines) >= MAX_ENGINES:
            key = min(self.engines, key=lambda key: self.engines[key].seen_at_s)
            if now_s - self.engines[key].seen_at_s < GONE_S:
                self.is_overfull = True
                return
            self._last_active_at.pop(key[0], None)
            yield Departure(self.engines.pop(key))
        self.engines[scrape.source, scrape.engine] = Engine(scrape, now_s)


def _requests(risen: Rises) -> float:
    """An engine that counts no requests still shows its load in its tokens."""
    by_tokens = risen.get("output_tokens", 0) / _USUAL_OUTPUT_TOKENS
    return risen.get("finished_requests", risen.get("ttft_count", by_tokens))


def _may_have_restarted_idle(before: Scrape, after: Scrape) -> bool:
    return after.engine_started_at is None and before.output_tokens == after.output_tokens == 0
