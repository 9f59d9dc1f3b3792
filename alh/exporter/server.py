"""The HTTP side of the exporter: `/metrics`, and `/healthz` for an orchestrator."""

import asyncio
import os
import time
from collections import deque
from typing import Self

from aiohttp import web
from prometheus_client import generate_latest

from alh.alerts.notifier import is_set_within
from alh.alerts.options import Address
from alh.errors import UsageError
from alh.exporter.collector import Collector

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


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
        body = await asyncio.to_thread(generate_latest, snapshot)
        return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")
