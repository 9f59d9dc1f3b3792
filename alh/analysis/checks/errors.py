"""Requests that fail: in the traffic, among the sentinels, and by an engine's counters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.sentinels.loads import replica_of
from alh.analysis.stats import alpha
from alh.analysis.stats.failures import Failures, at_least
from alh.analysis.windows.fleet import Departure, Engine, Interval
from alh.analysis.windows.table import MAX_KEYS
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Span, Tick
from alh.durations import format_duration
from alh.model.error_kind import error_kind, is_clients_mistake
from alh.model.records import ALL_TRAFFIC, REFUSED, Event, EventKind, RequestRecord, Role
from alh.model.verdict import Coverage, Evidence, Signal

# Past these shares, a server that has begun to refuse good requests could pass.
_MOST_REFUSED = 0.1  # of a trace's prompts
_MOST_MISTAKEN = 0.5  # of a log's requests, in all or lately
_LATELY_REQUESTS = 200  # more than one client's retries
_LEAST_TRIES = 3  # one restart may fail two
_KEPT = 0.99  # of a type's record of sentinels, at each one
_USUAL_CHANCE = 0.01  # far above an alert's, so that it does not flap


@dataclass
class _Tries:
    """Of one type's sentinels. A run of failures counts once, since one restart fails many."""

    tries: float = 0.0
    spells: float = 0.0
    in_a_row: int = 0
    since_s: float = 0.0
    error: str = ""


@dataclass
class _Counted:
    """An engine's requests and failures that its test has not been given yet. Most never need a test."""

    since_s: float
    requests: float = 0.0
    failed: float = 0.0
    failures: Failures | None = None


class Errors(Check):
    signal = Signal.ERRORS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._traffic = Failures(self.signal, run.policy, run.finding_log)
        self._refused = self._mistaken = 0
        self._mistaken_in_a_row = 0
        self._sentinels: dict[str | None, _Tries] = {}  # None: all of a soak's
        self._sentinel_failures = 0
        self._refused_types: set[str] = set()
        self._engines: dict[str, _Counted] = {}

    def add(self, tick: Tick) -> None:
        errors, is_soak = tick.requests.error[~tick.ok], self._run.is_soak
        refused, mistaken = ~tick.ok, ~tick.ok
        refused[~tick.ok] = [error.startswith(REFUSED) for error in errors]
        # A soak's own requests are well formed, so a refusal of one is the server's doing.
        mistaken[~tick.ok] = [not is_soak and is_clients_mistake(error) for error in errors]
        self._refused += int(refused.sum())
        self._mistaken += int(mistaken.sum())
        is_mostly_mistaken = mistaken.mean() > _MOST_MISTAKEN
        self._mistaken_in_a_row = (self._mistaken_in_a_row + int(mistaken.sum())) * is_mostly_mistaken
        taken = ~(refused | mistaken)
        if (failed := taken & ~tick.ok).any():
            self._traffic.example = self._printable(tick.requests.error[failed][-1])
        self._traffic.add_requests(tick, taken, failed)

    def take(self, seen: Observation, now_s: float) -> None:
        match seen:
            case Event(kind=EventKind.ENGINE_EXITED):
                self._report(now_s, seen.message or "The engine exited.", Evidence.ENGINE, onset_s=now_s)
            case RequestRecord(role=Role.SENTINEL | Role.WARMUP) if (seen.error or "").startswith(REFUSED):
                if not self._run.is_soak:  # a soak's traffic covers the type
                    self._refused_types.add(seen.prompt_type)
            case RequestRecord(role=Role.SENTINEL | Role.WARMUP) if self._counts(seen):
                error = seen.error and self._printable(seen.error)
                self._take_sentinel(seen.prompt_type, error, now_s)
                if self._run.is_soak:
                    self._take_sentinel(None, error, now_s)
            case Interval() if not self._run.is_soak:
                self._take_interval(seen)
            case Departure():
                self._engines.pop(seen.engine.name, None)

    def _printable(self, error: str) -> str:
        """Only a soak knows whether its server has seen a user's text, and stores its words if not."""
        return error if self._run.is_soak else error_kind(error)

    def _counts(self, sentinel: RequestRecord) -> bool:
        if self._run.is_soak and sentinel.role is Role.WARMUP:
            return False
        if sentinel.error is None:
            return True
        # A replica that is down has one page for that already.
        replica, fleet = replica_of(sentinel.prompt_type), self._run.fleet
        is_down = replica in fleet.failing if replica else bool(fleet.failing)
        return self._run.is_soak or not is_down

    def _take_sentinel(self, name: str | None, error: str | None, now_s: float) -> None:
        if name not in self._sentinels and len(self._sentinels) > MAX_KEYS:
            return
        seen = self._sentinels.setdefault(name, _Tries())
        is_news = error is not None and (name is None or not seen.in_a_row)
        seen.tries, seen.spells = _KEPT * seen.tries + (is_news or not error), _KEPT * seen.spells + is_news
        seen.since_s = seen.since_s if seen.in_a_row else now_s
        seen.in_a_row, seen.error = (seen.in_a_row + 1, error) if error else (0, seen.error)
        self._sentinel_failures += is_news
        limit = self._policy.minimum_effect.errors
        chance = (
            float(at_least(np.array(seen.spells), np.array(seen.tries), limit)) if seen.spells > 1 else 1.0
        )
        if seen.in_a_row >= _LEAST_TRIES and now_s - seen.since_s >= self._policy.stall_s:
            failed, share = f"every sentinel has failed for {format_duration(now_s - seen.since_s)}", 1.0
        elif error and chance < alpha.at_scan(self._policy, alpha.FAILURES, self._sentinel_failures):
            failed = f"{(share := seen.spells / seen.tries):.0%} of the latest sentinels failed"
        else:
            if not error and chance > _USUAL_CHANCE:
                self._resolve(now_s, Evidence.SENTINELS, name=name)
            return
        if name is None or not self._finding_log.get((self.signal, None, None, None)):
            message = f"{name or 'All types'}: {failed}. The last: {error}"
            self._report(
                now_s, message, Evidence.SENTINELS, onset_s=seen.since_s, prompt_type=name, current=share
            )

    def _take_interval(self, interval: Interval) -> None:
        rises, engine, span = interval.rises, interval.engine, interval.span
        counted = self._engines.setdefault(engine.name, _Counted(engine.first_s))
        # A request that fails may be in either counter, or in both.
        failed = max(rises.get("failed_requests", 0), rises.get("http_server_errors", 0))
        if failed and counted.failures is None:
            counted.failures = Failures(self.signal, self._policy, self._finding_log, engine.name)
            if counted.requests:
                earlier = Span(counted.since_s, engine.seen_at_s, 1.0)
                counted.failures.add(earlier, [ALL_TRAFFIC], np.array([counted.requests]), np.zeros(1))
                counted.requests = 0.0
        counted.failed += failed
        counted.requests += max(rises.get("finished_requests", 0), rises.get("http_responses", 0), failed)
        if span and counted.failures and counted.requests:
            trials, events = np.array([[counted.requests], [counted.failed]])
            counted.failures.add(span, [ALL_TRAFFIC], trials, events, len(self._run.fleet.engines))
            counted.requests = counted.failed = 0.0

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        run, traffic = self._run, self._traffic
        if traffic.events and not self._finding_log.about(self.signal):
            self._finding_log.note(f"{traffic.events:,} of {traffic.trials:,} requests failed.{traffic.last}")
        if run.tally[Sum.SENT]:
            yield self._traffic_coverage(int(run.tally[Sum.SENT]))
        if run.watches_metrics:
            yield from map(self._engine_coverage, run.fleet.engines.values())
        for refused in sorted(self._refused_types.difference(run.sentinels.compared_names)):
            detail = "The replica refuses its sentinels. Its log says why; mend that prompt, or leave it out."
            yield unchecked(self.signal, detail, prompt_type=refused)
        hot = run.tally.hot_types()
        for name, seen in self._sentinels.items():
            if name is not None and seen.in_a_row > 1 and (name in hot or not run.is_soak):
                detail = f"Its last sentinels failed ({seen.error}). Read the server's log."
                yield unchecked(self.signal, detail, prompt_type=name)
            elif name is not None and not run.is_soak:
                yield checked(self.signal, "By its sentinels.", prompt_type=name)

    def _traffic_coverage(self, sent: int) -> Coverage:
        if self._refused:
            refused = f"The server refused {self._refused:,} of the trace's {sent:,} prompts"
            if self._refused > _MOST_REFUSED * sent:
                return unchecked(
                    self.signal, f"{refused}. Its log says why; mend those rows, or the server's options."
                )
            self._finding_log.note(f"{refused}, which is not counted against it.")
        if self._mistaken:
            mistaken = (
                f"{self._mistaken:,} of {sent:,} requests were refused as the client's own mistake (4xx)"
            )
            if self._mistaken > _MOST_MISTAKEN * sent or self._mistaken_in_a_row >= _LATELY_REQUESTS:
                detail = f"{mistaken}, lately or in all more than half. Check the model's name and the keys."
                return unchecked(self.signal, detail)
            self._finding_log.note(f"{mistaken}, which is not counted against the server.")
        if not (self._run.is_soak or self._run.watches_metrics) and sent == self._run.tally[Sum.OK]:
            return not_applicable(self.signal, "No row records a failure, and the log may leave them out.")
        return checked(self.signal, "By the traffic.", smallest_change=self._policy.minimum_effect.errors)

    def _engine_coverage(self, engine: Engine) -> Coverage:
        if not engine.has_worked or engine.totals.keys().isdisjoint(
            ("failed_requests", "http_server_errors")
        ):
            detail = "Its metrics do not count failures." if engine.has_worked else "The engine did no work."
            return not_applicable(self.signal, detail, source=engine.name)
        limit = self._policy.minimum_effect.errors
        return checked(self.signal, "From the engine's metrics.", source=engine.name, smallest_change=limit)
