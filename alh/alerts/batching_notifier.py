"""Announces each change once. Changes that come close together make one message, and messages keep their order."""

import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NoReturn

from alh.alerts.alert import Alert
from alh.alerts.notifier import Notifier, is_set_within
from alh.alerts.receiver import Receiver
from alh.alerts.restarts import Restart

QUIET_S = 5.0
_LONGEST_GATHERING_S = 30.0
_PATIENCE_S = 3600.0
_MAX_WAITING = 5000


class BatchingNotifier(Notifier):
    """`alert_body` gets alerts that are all open, or all resolved."""

    def __init__(
        self,
        receiver: Receiver,
        alert_body: Callable[[Sequence[Alert]], object],
        restart_body: Callable[[Restart], object] | None = None,
    ) -> None:
        super().__init__(receiver)
        self._alert_body = alert_body
        self._restart_body = restart_body
        self._alerts: list[Alert] = []
        self._restarts: list[Restart] = []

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

    def mark(self, restarts: Sequence[Restart]) -> None:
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
            for body in bodies:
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
