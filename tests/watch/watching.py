"""Runs a watch inside the test's own event loop."""

import asyncio
import io
import sqlite3
import time
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from rich.console import Console

from alh.model.verdict import Verdict
from alh.report.live import LiveDisplay
from alh.watch.options import WatchOptions
from alh.watch.run import Watch


def stored(folder, query):
    """The first column of each row."""
    try:
        with closing(sqlite3.connect(f"file:{folder}/run.sqlite?mode=ro", uri=True)) as db:
            return [row[0] for row in db.execute(query)]
    except sqlite3.OperationalError:
        return []


def supply(folder):
    """What the watch has said of its source, in the order of a replay."""
    query = "SELECT kind FROM events WHERE kind LIKE 'source%' ORDER BY observed_at, rowid"
    return [kind.removeprefix("source_") for kind in stored(folder, query)]


@dataclass
class SetClock:
    at: float = field(default_factory=time.time)

    def now(self):
        return self.at


@dataclass
class Watching:
    task: asyncio.Task
    terminal: io.StringIO
    verdict: Verdict | None = None

    @property
    def said(self):
        return self.terminal.getvalue()

    async def until(self, condition, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert not self.task.done(), self.task.result()
            assert time.monotonic() < deadline, self.said
            await asyncio.sleep(0.02)

    async def says(self, text, times=1, timeout_s=60):
        await self.until(lambda: self.said.count(text) >= times, timeout_s)


@asynccontextmanager
async def watching(out, interval_s=0.05, **options):
    """Leaving stops it, as Ctrl-C would, and fills in its verdict."""
    terminal = io.StringIO()
    watch = Watch(
        WatchOptions(out=out, interval_s=interval_s, **options), LiveDisplay(Console(file=terminal))
    )
    running = Watching(asyncio.create_task(watch.run()), terminal)
    try:
        await running.says("alh: watching")
        yield running
    finally:
        running.task.cancel()
        running.verdict = await running.task


async def verdict_of(out, interval_s=15, **options):
    """Of all that a log or a Prometheus holds now."""
    settings = WatchOptions(out=out, interval_s=interval_s, duration_s=0.001, **options)
    return await Watch(settings, LiveDisplay.silent()).run()
