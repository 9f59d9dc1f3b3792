"""Drives the engine from asyncio.

The scheduler is touched only on the event loop, so it needs no lock. Only the runner works in a thread,
which keeps the server answering during a long step.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from alh.engine.request import Chunk, ChunkResult, Progress, Request
from alh.engine.scheduler import Scheduler

Execute = Callable[[Sequence[Chunk]], list[ChunkResult]]


class EngineDeadError(Exception):
    """The engine loop has ended, so no request can finish."""


class Subscription:
    """The progress of some requests, a step at a time."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Progress | None] = asyncio.Queue()

    async def next(self) -> Progress:
        progress = await self.queue.get()
        if progress is None:
            raise EngineDeadError
        return progress


class EngineLoop:
    def __init__(self, scheduler: Scheduler, execute: Execute) -> None:
        self.scheduler = scheduler
        self.dead = False
        self._execute = execute
        self._subscriptions: dict[Request, Subscription] = {}
        self._work_arrived = asyncio.Event()

    @contextmanager
    def submit(self, requests: Sequence[Request]) -> Iterator[Subscription]:
        """Run the requests. Those still unfinished on leaving the block are aborted."""
        if self.dead:
            raise EngineDeadError
        subscription = Subscription()
        for request in requests:
            self._subscriptions[request] = subscription
            self.scheduler.add(request)
        self._work_arrived.set()
        try:
            yield subscription
        finally:
            for request in requests:
                del self._subscriptions[request]
                self.scheduler.finish(request, "abort")

    async def run(self) -> None:
        """Step until cancelled or broken. Either way, every open request then fails."""
        with ThreadPoolExecutor(1, "runner") as thread:
            try:
                while True:
                    await self._work_arrived.wait()
                    while self.scheduler.has_work:
                        await self._step(thread)
                    self._work_arrived.clear()
            finally:
                self.dead = True
                for subscription in self._subscriptions.values():
                    subscription.queue.put_nowait(None)

    async def _step(self, thread: ThreadPoolExecutor) -> None:
        chunks = self.scheduler.schedule()
        results = await asyncio.get_running_loop().run_in_executor(thread, self._execute, chunks)
        for progress in self.scheduler.update(chunks, results):
            self._subscriptions[progress.request].queue.put_nowait(progress)
