"""What every source of a watch is, the pace at which it is read, and whether it still gives anything."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from alh.model.records import EventKind
from alh.report.live import LiveDisplay
from alh.run.recorder import Recorder, Source
from alh.server.clock import Clock

_KEY = "supply"


class WatchSource(Source, Protocol):
    """Making one checks all that can be checked without a server. It calls `sink.go_live` once it has caught up."""

    subject: str  # what is watched, with no secret in it


@runtime_checkable
class Carrier(Protocol):
    """A source that carries users' requests, and so has to go on when nothing can be recorded."""

    def serving(self, folder: Path, display: LiveDisplay) -> AbstractAsyncContextManager[None]: ...

    async def outlast(self, failure: Exception) -> bool:
        """Waits a while after the recording has failed, and says whether to try it again."""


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


class Supply:
    """Tells the detector whether a log or a Prometheus still gives anything: once for each change, across restarts.

    `at` dates an event where the newest record's time will not do.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.state = recorder.state.recall(_KEY, EventKind) or EventKind.SOURCE_BACK

    def quiet(self, message: str, at: float | None = None) -> None:
        if self.state is EventKind.SOURCE_BACK:
            self._change(EventKind.SOURCE_QUIET, message, at)

    def dry(self, message: str, at: float | None = None) -> None:
        if self.state is not EventKind.SOURCE_DRY:
            self._change(EventKind.SOURCE_DRY, message, at)

    def back(self, message: str, at: float | None = None) -> None:
        if self.state is not EventKind.SOURCE_BACK:
            self._change(EventKind.SOURCE_BACK, message, at)

    def _change(self, state: EventKind, message: str, at: float | None) -> None:
        self.state = state
        self._recorder.state.remember(_KEY, state)
        self._recorder.note(message, at, state)
