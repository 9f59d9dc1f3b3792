"""Turns what the relay saw into records, and keeps the verdict honest about what it did not see."""

import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from alh.model.records import EventKind, Role
from alh.run.recorder import Recorder
from alh.server.clock import Clock
from alh.watch.proxy.asked import Asked
from alh.watch.proxy.due_hits import DueHits
from alh.watch.proxy.prompt_types import Prefix, PromptTypes
from alh.watch.proxy.tap import Sighting, Tap, Unread

_KEY = "proxy counts"
_MOST_UNREAD, _MOST_HUNG_UP = 0.05, 0.5  # of all requests
_MOST_IN_A_ROW = 100


class Counts(msgspec.Struct):
    requests: int = 0
    unread: dict[str, int] = {}  # by the name of the reason
    hung_up: int = 0
    in_a_row: int = 0  # that were one or the other
    doubt: str | None = None  # as it was last said

    @property
    def reasons(self) -> str:
        ranked = sorted(self.unread.items(), key=lambda item: -item[1])
        unread = [f"{count:,} {Unread[name]}" for name, count in ranked]
        return "; ".join(unread + [f"{self.hung_up:,} were given up by their clients"] * bool(self.hung_up))

    @property
    def present_doubt(self) -> str | None:
        if self.in_a_row >= _MOST_IN_A_ROW:
            return f"None of the last {_MOST_IN_A_ROW} requests through the proxy could be judged"
        if sum(self.unread.values()) > _MOST_UNREAD * max(self.requests, _MOST_IN_A_ROW):
            return f"Over {_MOST_UNREAD:.0%} of the requests through the proxy could not be judged"
        if self.hung_up > _MOST_HUNG_UP * max(self.requests, _MOST_IN_A_ROW):
            return "Clients hung up on most of the requests through the proxy"
        return None


class Ledger:
    """It outlasts a recorder that fails, so as to tell the next one how many requests were lost with it."""

    def __init__(self, tap: Tap, clock: Clock) -> None:
        self.on_prefix: Callable[[str, Prefix, Asked | None], None] | None = None
        self._tap = tap
        self._clock = clock
        self._counts = Counts()
        self._dropped = 0
        self._hits = DueHits()
        self._reports_hits = False

    def attach(self, sink: Recorder) -> None:
        counted = self._counts.requests
        self._sink, self._types = sink, PromptTypes(sink.state, self._tap.key)
        self._counts = sink.state.recall(_KEY, Counts) or Counts()
        self._dropped -= max(counted - self._counts.requests, 0)
        sink.gather = self.collect

    def collect(self) -> None:
        tap, counts = self._tap, self._counts
        requests, unread = counts.requests, sum(counts.unread.values())
        offset_s = self._clock.now() - time.monotonic()
        for _ in range(len(tap.waiting)):
            self._take(tap.waiting.popleft(), offset_s)
        if lost := tap.dropped - self._dropped:
            self._dropped += lost
            self._count(lost, Unread.LOST)
        if counts.requests > requests:
            self._own_up(unread)
            self._sink.state.remember(_KEY, counts)

    def _take(self, seen: Sighting, offset_s: float) -> None:
        record = seen.record
        if record or seen.unread:
            self._count(1, seen.unread, hung_up=bool(record and record.role is Role.CANCELLED))
        if record is None:
            return
        now, is_answered = record.observed_at + offset_s, record.role is Role.TRAFFIC and not record.error
        prefix = self._types.prefix(seen.fingerprint, now, is_answered) if seen.fingerprint else None
        name = self._types.name(seen.name, prefix, now)
        cached = cacheable = None
        if record.prompt_tokens:
            # Older releases send null for a miss, which means zero only on a server that is known to report hits.
            self._reports_hits |= record.cached_tokens is not None
            if self._reports_hits:
                cached, prompt = record.cached_tokens or 0, seen.fingerprint
                cacheable = self._hits.tokens(
                    prefix, prompt.total_bytes if prompt else None, record.prompt_tokens, cached
                )
        self._sink.add(
            replace(
                record,
                timestamp=record.timestamp + offset_s,
                prompt_type=name,
                cached_tokens=cached,
                cacheable_tokens=cacheable,
            )
        )
        if prefix and is_answered and self.on_prefix:
            self.on_prefix(name, prefix, seen.asked)

    def _count(self, requests: int, unread: Unread | None, hung_up: bool = False) -> None:
        counts = self._counts
        counts.requests += requests
        counts.hung_up += hung_up
        counts.in_a_row = counts.in_a_row + requests if unread or hung_up else 0
        if unread:
            counts.unread[unread.name] = counts.unread.get(unread.name, 0) + requests

    def _own_up(self, unread_before: int) -> None:
        counts, sink = self._counts, self._sink
        so_far = f"Of the first {counts.requests:,}: {counts.reasons}."
        if (doubt := counts.present_doubt) != counts.doubt:
            counts.doubt = doubt
            if doubt:
                sink.note(f"{doubt}. {so_far}", kind=EventKind.LOG_UNREADABLE)
            else:
                sink.note("Enough of the proxy's requests can be judged again.", kind=EventKind.LOG_READABLE)
        # At the first, the fourth, the sixteenth and so on.
        elif (sum(counts.unread.values()).bit_length() + 1) // 2 > (unread_before.bit_length() + 1) // 2:
            sink.note(f"The proxy passed on some requests that it could not judge. {so_far}")
