"""The HTTP side of the exporter: `/metrics`, and `/healthz` for an orchestrator."""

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

from alh.analysis.verdict import Verdict
from alh.batch import Batch
from alh.errors import UsageError
from alh.outlets.delivery.courier import Courier, is_set_within
from alh.outlets.exporter.families import single
from alh.outlets.exporter.levels import LevelMetrics
from alh.outlets.exporter.replicas import ReplicaMetrics
from alh.outlets.exporter.status import StatusMetrics
from alh.outlets.exporter.traffic import TrafficMetrics
from alh.outlets.exporter.type_labels import TypeLabels
from alh.outlets.options import Address
from alh.records import Role

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BEAT_S = 0.25
_BEATS_KEPT = 240


@dataclass(frozen=True)
class _Snapshot:
    run: str
    families: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        for metric in self.families:
            for sample in metric.samples:
                sample.labels["run"] = self.run
            if metric.samples:
                yield metric


class Exporter:
    def __init__(self, address: Address, command: str, run: str, couriers: Sequence[Courier]) -> None:
        self._address = address
        self._run = run
        labels = TypeLabels()
        self.status = StatusMetrics(command, couriers)
        self._traffic = TrafficMetrics(labels)
        self._levels = LevelMetrics(labels)
        self._replicas = ReplicaMetrics()
        self._loop_lags_s: deque[float] = deque(maxlen=_BEATS_KEPT)
        self._scraped = asyncio.Event()
        self._prometheus_came_at: deque[float] = deque(maxlen=2)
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
        self._beating = asyncio.create_task(self._keep_beating())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._beating.cancel()
        await self._runner.cleanup()

    def observe(self, batch: Batch, restarts: int) -> None:
        if len(requests := batch.requests):
            self._traffic.add(requests[requests.role == Role.TRAFFIC])
            self._levels.add(requests)
        self._replicas.add(batch.scrapes)
        self.status.add(batch, restarts)

    def show(self, verdict: Verdict) -> None:
        self.status.outcome = verdict.verdict
        self._levels.show(verdict.types)

    async def wait_for_last_scrape(self) -> None:
        """Gives a Prometheus that has been scraping the chance to see how the run ended."""
        if len(self._prometheus_came_at) == 2:
            earlier, later = self._prometheus_came_at
            self._scraped.clear()
            await is_set_within(self._scraped, 2 * (later - earlier) + 1)

    async def _metrics(self, request: web.Request) -> web.Response:
        lag_s = max(self._loop_lags_s, default=None)
        families = [single("alh_event_loop_lag_seconds", "alh's longest pause in the last minute.", lag_s)]
        for part in (self.status, self._traffic, self._levels, self._replicas):
            families += part.families()
        if "X-Prometheus-Scrape-Timeout-Seconds" in request.headers:
            self._prometheus_came_at.append(time.monotonic())
            self._scraped.set()
        # Encoding is most of the work, and the loop is also timing tokens.
        body = await asyncio.to_thread(generate_latest, _Snapshot(self._run, families))
        return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _keep_beating(self) -> None:
        while True:
            due_at = time.monotonic() + _BEAT_S
            await asyncio.sleep(_BEAT_S)
            self._loop_lags_s.append(max(0.0, time.monotonic() - due_at))
