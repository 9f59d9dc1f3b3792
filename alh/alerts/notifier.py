"""What every way of delivering has in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn

from alh.alerts.alert import Alert
from alh.alerts.receiver import Receiver
from alh.alerts.restarts import Restart

_LAST_PAUSES_S = 4.0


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

    def mark(self, restarts: Sequence[Restart]) -> None:  # noqa: B027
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
