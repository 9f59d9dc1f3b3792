"""`--url`: reads each replica's `/metrics` on a schedule of its own, so that a hung one delays no other."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import aiohttp
import msgspec

from alh.errors import UsageError
from alh.model.records import Scrape
from alh.run.recorder import Recorder
from alh.server.access import Access
from alh.server.clock import Clock
from alh.server.dialects import DIALECTS, Dialect
from alh.server.dialects.vllm_bugs import known_bug_notes
from alh.server.discovery import find_dialect, server_version
from alh.server.endpoint import Endpoint, checked_url
from alh.server.fronts import find_front
from alh.server.metrics import MetricsPage, read_metrics
from alh.server.transport import Transport
from alh.watch.sources.fronts import Fronts

# /metrics comes last, since an engine that has another route may use that one for something else.
_ROUTES = (*sorted({dialect.metrics_route for dialect in DIALECTS} - {"/metrics"}), "/metrics")
_NO_METRICS = ("HTTP 404", "HTTP 501", "it has no metrics")  # the second is llama.cpp's
_ANSWERED = ("HTTP 4", *_NO_METRICS)
_LOOK_S = 60.0  # between looks at what a front lists
_GROUP_S = 0.25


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
        replicas[name] = _replica(endpoint, [route] if route else _ROUTES)
    return list(replicas.values())


def _replica(endpoint: Endpoint, routes: Sequence[str]) -> Replica:
    return Replica(endpoint.name, tuple(replace(endpoint, metrics_url=endpoint.url + r) for r in routes))


@dataclass
class Scraper:
    session: aiohttp.ClientSession
    clock: Clock
    recorder: Recorder
    interval_s: float
    needs_metrics: bool  # with sentinels, a replica can be watched even if it has none
    access: Access = field(default_factory=Access)
    unread: set[str] = field(default_factory=set)  # the replicas whose last scrape failed
    _known_bugs: set[str] = field(default_factory=set)
    _workers: dict[str, asyncio.Task[NoReturn]] = field(default_factory=dict)  # that fronts have listed

    async def run(self, replicas: Sequence[Replica]) -> None:
        self._fronts = Fronts({replica.name for replica in replicas}, self.access, self.recorder)
        async with asyncio.TaskGroup() as self._tasks:
            self._start(replicas, are_named=True)

    def _start(self, replicas: Sequence[Replica], are_named: bool) -> dict[str, asyncio.Task[NoReturn]]:
        now, gap_s = self.clock.now(), self.interval_s / max(len(replicas), 1)
        return {
            # Spread evenly, in groups: waking the loop costs more than a scrape's own work.
            replica.name: self._tasks.create_task(
                self._keep_scraping(replica, now + index * gap_s // _GROUP_S * _GROUP_S, are_named)
            )
            for index, replica in enumerate(replicas)
        }

    async def _keep_scraping(self, replica: Replica, due_at: float, is_named: bool) -> NoReturn:
        endpoints, is_new, was_failing, needs_metrics = replica.endpoints, True, False, self.needs_metrics
        look_at = 0.0 if is_named else math.inf  # what a worker lists in its turn is not followed
        while True:
            await self.clock.sleep_until(due_at)
            endpoint, reading, dialect = await self._first_to_answer(endpoints)
            problem = reading.scrapes[0].error
            is_up = problem is None or problem.startswith(_ANSWERED)
            if is_up and due_at >= look_at:
                await self._look_for_front(replica.name, endpoint, reading)
                may_change = problem or self.access.allowed_workers or self._fronts.get(replica.name)
                look_at = due_at + _LOOK_S if may_change else math.inf
            if is_up and self._fronts.stands_aside(replica.name):
                reading, problem = MetricsPage([Scrape(observed_at=self.clock.now())]), None
            elif problem is None:
                endpoints, needs_metrics = (endpoint,), True
            is_down = problem is not None and (needs_metrics or not problem.startswith(_NO_METRICS))
            self._record(replica.name, reading, problem if is_down else None)
            if problem is None and is_new:
                await self._note_known_bugs(replica.name, endpoint, reading)
            is_new = problem is not None  # it may come back as another release
            if problem and not was_failing:
                advice = f"; {dialect.metrics_advice}" if dialect and is_up else ""
                message = f"{endpoint.metrics_url} could not be read ({problem}){advice}."
                self.recorder.note(message, self.clock.now())
            elif was_failing and not problem:
                self.recorder.display.phase(f"{replica.name} answers again")
            was_failing = problem is not None
            # Turns that a slow answer took up are skipped, not made up for.
            due_at += self.interval_s * max(1, math.ceil((self.clock.now() - due_at) / self.interval_s))

    def _record(self, name: str, reading: MetricsPage, error: str | None) -> None:
        (self.unread.add if error else self.unread.discard)(name)
        now = self.clock.now()  # records stay in order, though a look for a front came between
        for scrape in reading.scrapes:
            self.recorder.add(msgspec.structs.replace(scrape, observed_at=now, source=name, error=error))

    async def _look_for_front(self, name: str, endpoint: Endpoint, reading: MetricsPage) -> None:
        front = await find_front(Transport(self.session, endpoint, self.clock), reading)
        if front or not reading.scrapes[0].error:  # one that fails to answer for once is still a front
            self._fronts.set(name, front)
        listed = self._fronts.workers
        for departed in self._workers.keys() - listed.keys():
            self._workers.pop(departed).cancel()
        arrived = [listed[worker] for worker in sorted(listed.keys() - self._workers.keys())]
        self._workers |= self._start([_replica(worker, _ROUTES) for worker in arrived], are_named=False)

    async def _note_known_bugs(self, name: str, endpoint: Endpoint, reading: MetricsPage) -> None:
        if reading.cache_config and reading.scrapes[0].spec_steps is not None:
            version = await server_version(Transport(self.session, endpoint, self.clock))
            for note in known_bug_notes(version, reading.cache_config, speculating=True, active_patches=()):
                if note not in self._known_bugs:  # a fleet's replicas are mostly alike
                    self._known_bugs.add(note)
                    self.recorder.note(f"{name}: {note}", self.clock.now())

    async def _first_to_answer(
        self, endpoints: Sequence[Endpoint]
    ) -> tuple[Endpoint, MetricsPage, Dialect | None]:
        """With the engine's dialect, where it had to be asked for. Another engine's route may do it harm."""
        dialect = None
        for endpoint in endpoints:
            reading = await read_metrics(self.session, endpoint, self.clock)
            if (problem := reading.scrapes[0].error) is None:
                break
            if dialect is None and problem.startswith(_NO_METRICS):
                dialect = await find_dialect(Transport(self.session, endpoint, self.clock))
            if dialect and endpoint.metrics_url == endpoint.url + dialect.metrics_route:
                break
        return endpoint, reading, dialect
