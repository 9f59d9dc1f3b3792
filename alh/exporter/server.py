"""The exporter itself: it gathers the groups of metrics, and serves `/metrics`, and `/healthz` for an orchestrator."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import Metric

from alh.alerts.notifier import is_set_within
from alh.alerts.options import Address
from alh.alerts.receiver import Receiver
from alh.errors import UsageError
from alh.exporter import replicas
from alh.exporter.findings import FindingMetrics
from alh.exporter.status import StatusMetrics
from alh.exporter.traffic import LevelMetrics, TrafficMetrics
from alh.exporter.type_labels import TypeLabels
from alh.model.batch import Batch, Objects, Requests
from alh.model.records import Role

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Snapshot:
    """Shares nothing with the run, so another thread can encode it."""

    run: str
    families: Sequence[Metric]
    readings: replicas.Readings

    def encode(self) -> bytes:
        return generate_latest(self) + replicas.encode(self.run, self.readings)

    def collect(self) -> Iterable[Metric]:
        for metric in self.families:
            for sample in metric.samples:
                sample.labels["run"] = self.run
            if metric.samples:
                yield metric


class Collector:
    """Hands a run's records to each group of metrics, and gathers the groups for a scrape."""

    def __init__(self, command: str, run: str, receivers: Sequence[Receiver]) -> None:
        self.status = StatusMetrics(command, receivers)
        self.findings = FindingMetrics()
        self._run = run
        self._labels = TypeLabels()
        self._traffic = TrafficMetrics()
        self._levels = LevelMetrics()
        self._replicas = replicas.ReplicaMetrics()

    def observe(self, batch: Batch, restarts: int) -> None:
        if len(requests := _sent(batch.requests)):
            labels, is_traffic = self._follow_levels(requests), requests.role == Role.TRAFFIC
            self._traffic.add(labels[is_traffic], requests[is_traffic])
        self._replicas.add(batch.scrapes)
        self.status.add(batch, restarts)

    def recall(self, batch: Batch) -> None:
        """History sets the levels. It stays out of the counters, where it would look like a burst of traffic."""
        if len(requests := _sent(batch.requests)):
            self._follow_levels(requests)

    def snapshot(self) -> Snapshot:
        groups = self.status, self.findings, self._traffic, self._replicas
        levels = self._levels.families(self._labels.by_label(self.findings.sentinels))
        families = [*(metric for group in groups for metric in group.families()), *levels]
        return Snapshot(self._run, families, self._replicas.current())

    def _follow_levels(self, requests: Requests) -> Objects:
        """Returns each request's label."""
        now = float(requests.timestamp.max())
        retired = self._labels.retire_idle(now)
        self._traffic.forget(retired)
        self._levels.forget(retired)
        labels = self._labels.assign(requests.prompt_type, now)
        self._levels.add(labels, requests)
        return labels


def _sent(requests: Requests) -> Requests:
    return requests[~(requests.has_role(Role.UNSENT) | requests.has_role(Role.KNOWN_ANSWER))]


class Exporter:
    def __init__(self, address: Address, collector: Collector) -> None:
        self._address = address
        self._collector = collector
        self._scraped = asyncio.Event()
        self._prometheus_came_at: deque[float] = deque(maxlen=3)
        app = web.Application()
        app.add_routes([web.get("/metrics", self._metrics), web.get("/healthz", self._health)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    @property
    def url(self) -> str:
        return f"http://{Address(self._address.host, self._runner.addresses[0][1])}/metrics"

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._address.host, self._address.port).start()
        except (OSError, UnicodeError) as error:
            await self._runner.cleanup()
            number = getattr(error, "errno", None) or 0
            reason = os.strerror(number).lower() if number > 0 else "no such host"
            raise UsageError(f"cannot listen on {self._address}: {reason}; choose another --listen") from None
        self._timing = asyncio.create_task(self._collector.status.keep_timing_the_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._timing.cancel()
        await self._runner.cleanup()

    async def wait_for_last_scrape(self) -> None:
        """Gives a Prometheus that has been scraping the chance to see how the run ended."""
        if len(came_at := self._prometheus_came_at) > 1:
            self._scraped.clear()
            await is_set_within(self._scraped, came_at[-1] - came_at[0] + 1)

    async def _metrics(self, request: web.Request) -> web.Response:
        snapshot = self._collector.snapshot()
        if "X-Prometheus-Scrape-Timeout-Seconds" in request.headers:
            self._prometheus_came_at.append(time.monotonic())
            self._scraped.set()
        # Encoding is most of the work, and the loop is also timing tokens.
        body = await asyncio.to_thread(snapshot.encode)
        return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
