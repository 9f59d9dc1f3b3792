"""What every way of delivering has in common, and the way of all receivers but Alertmanager."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NoReturn

from alh.alerts.alert import Alert, RestartMark
from alh.alerts.receiver import Receiver

_LAST_PAUSES_S = 4.0
QUIET_S = 5.0
_LONGEST_GATHERING_S = 30.0
_PATIENCE_S = 3600.0
_MAX_WAITING = 5000


class Notifier(ABC):
    repeats_itself = False  # whether it sends restored alerts again, so that a restart loses none

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._has_news = asyncio.Event()
        self._run_is_ending = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._caught_up.set()

    @abstractmethod
    def take(self, alert: Alert, is_news: bool) -> None:
        """`is_news` is false for an alert that has been announced before."""

    def mark(self, restarts: Sequence[RestartMark]) -> None:  # noqa: B027
        """Only dashboards care."""

    @abstractmethod
    async def keep_delivering(self) -> NoReturn: ...

    @property
    def is_behind(self) -> bool:
        return not self._caught_up.is_set()

    async def drain(self) -> None:
        self._run_is_ending.set()
        await self._caught_up.wait()

    def _wake(self) -> None:
        self._caught_up.clear()
        self._has_news.set()

    def _rest(self) -> None:
        if not self._has_news.is_set():
            self._caught_up.set()

    async def _pause(self, seconds: float) -> None:
        """The end of the run cuts one pause short, since there may be no later chance."""
        if self._run_is_ending.is_set():
            await asyncio.sleep(min(seconds, _LAST_PAUSES_S))
        else:
            await is_set_within(self._run_is_ending, seconds)


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False


class BatchingNotifier(Notifier):
    """Announces each change once. Changes that come close together make one message, and messages keep their order.

    `alert_body` gets alerts that are all open, or all resolved.
    """

    def __init__(
        self,
        receiver: Receiver,
        alert_body: Callable[[Sequence[Alert]], object],
        restart_body: Callable[[RestartMark], object] | None = None,
        gap_s: float = 0.0,
    ) -> None:
        """`gap_s` is the least time between messages."""
        super().__init__(receiver)
        self._gap_s = gap_s
        self._alert_body = alert_body
        self._restart_body = restart_body
        self._alerts: list[Alert] = []
        self._restarts: list[RestartMark] = []

    def take(self, alert: Alert, is_news: bool) -> None:
        if not is_news:
            # A message that has not left yet can still say what a fresh twin showed.
            same = (alert.fired_at, alert.subject)
            self._alerts = [alert if (old.fired_at, old.subject) == same else old for old in self._alerts]
        elif len(self._alerts) < _MAX_WAITING:
            self._alerts.append(alert)
            self._wake()
        else:
            self.receiver.results["dropped"] += 1

    def mark(self, restarts: Sequence[RestartMark]) -> None:
        if restarts and self._restart_body:
            self._restarts = [*self._restarts, *restarts][-_MAX_WAITING:]
            self._wake()

    async def keep_delivering(self) -> NoReturn:
        while True:
            await self._has_news.wait()
            await self._gather()
            alerts, restarts, self._alerts, self._restarts = self._alerts, self._restarts, [], []
            bodies = [self._alert_body(list(alike)) for _, alike in groupby(alerts, lambda a: a.is_open)]
            bodies += map(self._restart_body, restarts) if self._restart_body else ()
            give_up_at = time.monotonic() + _PATIENCE_S
            for number, body in enumerate(bodies):
                await asyncio.sleep(self._gap_s if number else 0)
                await self._deliver(body, give_up_at)
            self._rest()

    async def _gather(self) -> None:
        ends_at = time.monotonic() + _LONGEST_GATHERING_S
        while self._has_news.is_set() and time.monotonic() < ends_at:
            self._has_news.clear()
            await is_set_within(self._run_is_ending, QUIET_S)
        self._has_news.clear()

    async def _deliver(self, body: object, give_up_at: float) -> None:
        while failure := await self.receiver.post(body):
            if failure.is_final or time.monotonic() > give_up_at:
                self.receiver.give_up(f"a message ({failure.reason})")
                return
            await self._pause(self.receiver.pause_s(failure))
