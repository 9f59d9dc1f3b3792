"""What every source of a watch is, and the pace at which it is read."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from alh.run.recorder import Recorder, Source
from alh.server.clock import Clock


class WatchSource(Source, Protocol):
    """Making one checks all that can be checked without a server. It calls `sink.go_live` once it has caught up."""

    subject: str  # what is watched, with no secret in it


@dataclass(frozen=True)
class Pace:
    interval_s: float
    duration_s: float | None  # None: until it is stopped
    stall_s: float
    clock: Clock = field(default_factory=Clock)

    async def poll(self, read: Callable[[], Awaitable[bool]], sink: Recorder) -> None:
        """`read` returns whether more is waiting. However short the duration, all that waits at its end is read."""
        ends_at = self.clock.now() + (self.duration_s or math.inf)
        while True:
            began_at = self.clock.now()
            while await read():
                await sink.flush()
            await sink.flush()
            if began_at >= ends_at:
                return
            await self.clock.sleep_until(min(began_at + self.interval_s, ends_at))
