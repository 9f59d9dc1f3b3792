"""`--url`: reads each replica's `/metrics` on a schedule of its own, so that a hung one delays no other."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import aiohttp
import msgspec

from alh.errors import UsageError
from alh.run.recorder import Recorder
from alh.server.access import Access
from alh.server.clock import Clock
from alh.server.dialects import DIALECTS
from alh.server.dialects.vllm_bugs import known_bug_notes
from alh.server.discovery import server_version
from alh.server.endpoint import Endpoint, checked_url
from alh.server.metrics import MetricsPage, read_metrics
from alh.server.transport import Transport

# /metrics comes last, since an engine that has another route may use that one for something else.
_ROUTES = (*sorted({dialect.metrics_route for dialect in DIALECTS} - {"/metrics"}), "/metrics")
_NO_METRICS = ("HTTP 404", "HTTP 501", "it has no metrics")  # the second is llama.cpp's


@dataclass(frozen=True)
class Replica:
    name: str
    endpoints: tuple[Endpoint, ...]  # one for each place where its metrics may be


def parse_replicas(urls: Sequence[str], access: Access) -> list[Replica]:
    """A URL is a server's, with or without /v1, or that of its metrics."""
    replicas: dict[str, Replica] = {}
    for url in map(checked_url, urls):
        route = next((route for route in _ROUTES if url.endswith(route)), "")
        endpoint = access.applied_to(Endpoint.parse(url.removesuffix(route)))
        name = endpoint.name
        if name in replicas:
            raise UsageError(f"the replica {name} is given twice")
        routes = [route] if route else _ROUTES
        replicas[name] = Replica(name, tuple(replace(endpoint, metrics_url=endpoint.url + r) for r in routes))
    return list(replicas.values())


@dataclass
class Scraper:
    session: aiohttp.ClientSession
    clock: Clock
    recorder: Recorder
    interval_s: float
    needs_metrics: bool  # with sentinels, a replica can be watched even if it has none
    unread: set[str] = field(default_factory=set)  # the replicas whose last scrape failed
    _known_bugs: set[str] = field(default_factory=set)

    async def run(self, replicas: Sequence[Replica]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for index, replica in enumerate(replicas):
                delay_s = self.interval_s * index / len(replicas)  # spreads the work evenly
                tasks.create_task(self._keep_scraping(replica, self.clock.now() + delay_s))

    async def _keep_scraping(self, replica: Replica, due_at: float) -> NoReturn:
        endpoints, is_new, was_failing, needs_metrics = replica.endpoints, True, False, self.needs_metrics
        while True:
            await self.clock.sleep_until(due_at)
            endpoint, reading = await self._first_to_answer(endpoints)
            problem = reading.scrapes[0].error
            is_down = problem is not None and (needs_metrics or not problem.startswith(_NO_METRICS))
            (self.unread.add if is_down else self.unread.discard)(replica.name)
            for scrape in reading.scrapes:
                error = problem if is_down else None
                self.recorder.add(msgspec.structs.replace(scrape, source=replica.name, error=error))
            if problem is None:
                endpoints, needs_metrics = (endpoint,), True
                if is_new:
                    await self._note_known_bugs(replica.name, endpoint, reading)
            is_new = problem is not None  # it may come back as another release
            if problem and not was_failing:
                message = f"{endpoint.metrics_url} could not be read ({problem})."
                self.recorder.note(message, self.clock.now())
            elif was_failing and not problem:
                self.recorder.display.phase(f"{replica.name} answers again")
            was_failing = problem is not None
            # Turns that a slow answer took up are skipped, not made up for.
            due_at += self.interval_s * max(1, math.ceil((self.clock.now() - due_at) / self.interval_s))

    async def _note_known_bugs(self, name: str, endpoint: Endpoint, reading: MetricsPage) -> None:
        if reading.cache_config and reading.scrapes[0].spec_steps is not None:
            version = await server_version(Transport(self.session, endpoint, self.clock))
            for note in known_bug_notes(version, reading.cache_config, speculating=True, active_patches=()):
                if note not in self._known_bugs:  # a fleet's replicas are mostly alike
                    self._known_bugs.add(note)
                    self.recorder.note(f"{name}: {note}", self.clock.now())

    async def _first_to_answer(self, endpoints: Sequence[Endpoint]) -> tuple[Endpoint, MetricsPage]:
        for endpoint in endpoints:
            reading = await read_metrics(self.session, endpoint, self.clock)
            if reading.scrapes[0].error is None:
                break
        return endpoint, reading
