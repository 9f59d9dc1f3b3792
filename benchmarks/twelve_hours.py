"""A whole soak on a simulated clock: real HTTP to a mock, the store, the detector, the exporter and the reports.

    python -m benchmarks.twelve_hours [--hours 12] [--rate 1]

The mock is healthy until the last sixth of the run, when one type's cached prefix goes bad.
"""

import argparse
import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import aiohttp
import psutil
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from alh.alerts.options import Address, OutletOptions
from alh.launch.command import free_port
from alh.launch.target import Target
from alh.model.verdict import Verdict
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from benchmarks import simulated_clock
from benchmarks.load.meter import own_mb
from benchmarks.load.mock import Mock
from benchmarks.watch_replicas import serving

DAMAGED_TYPE = "type-00"
_HEALTHY_SHARE = 5 / 6
_LATENCY_S = 0.3
_SCRAPE_S = 15


class AgeingMock(Mock):
    def __init__(self, damaged_at: float) -> None:
        super().__init__()
        self._damaged_at = damaged_at

    def longest_step(self, body: bytes) -> int:
        damaged = time.time() > self._damaged_at and b"District 1:" in body and b"cache_salt" not in body
        return super().longest_step(body) - damaged

    async def complete(self, request: web.Request) -> web.Response:
        await asyncio.sleep(_LATENCY_S)
        return await super().complete(request)


@dataclass
class Seen:
    """From outside the soak."""

    last_page: str = ""
    memory_mb: list[float] = field(default_factory=list)  # at each scrape

    def exported(self, name: str) -> float:
        families = text_string_to_metric_families(self.last_page)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


async def _keep_scraping(port: int, seen: Seen) -> None:
    process = psutil.Process()
    async with aiohttp.ClientSession(headers={"X-Prometheus-Scrape-Timeout-Seconds": "10"}) as session:
        pause_s = 1
        while True:
            await asyncio.sleep(pause_s)
            async with session.get(f"http://127.0.0.1:{port}/metrics") as response:
                seen.last_page = await response.text()
            seen.memory_mb.append(own_mb(process))
            pause_s = _SCRAPE_S


def simulate(folder: Path, hours: float, rate: float) -> tuple[Verdict, Seen]:
    server_port, exporter_port, seen = free_port(), free_port(), Seen()

    async def beside_the_mock(main: Coroutine[Any, Any, Any]) -> Any:
        mock = AgeingMock(time.time() + hours * 3600 * _HEALTHY_SHARE)
        async with serving(mock.routes(), server_port):
            scraping = asyncio.create_task(_keep_scraping(exporter_port, seen))
            result = await main
            scraping.cancel()
            return result

    options = SoakOptions(
        target=Target(urls=(f"http://127.0.0.1:{server_port}",)),
        duration_s=hours * 3600,
        rate=rate,
        out=folder,
        outlets=OutletOptions(listen=Address("127.0.0.1", exporter_port)),
    )
    with patch("uvloop.run", lambda main: simulated_clock.run(beside_the_mock(main))):
        return soak(options).verdict, seen


def main(folder: Path, hours: float, rate: float) -> None:
    verdict, seen = simulate(folder, hours, rate)
    print(
        f"{verdict.requests.sent:,} requests; the exporter counted {seen.exported('alh_requests_total'):,.0f}"
    )
    print(
        f"damaged from {hours * _HEALTHY_SHARE:.2f} h; the exporter has {seen.exported('alh_finding'):.0f} open"
    )
    for finding in verdict.findings:
        print(f"alert at {finding.alerted_at_s / 3600:.2f} h: {finding.message}")
    print(*verdict.notes, sep="\n")
    hourly = seen.memory_mb[3600 // _SCRAPE_S :: 3600 // _SCRAPE_S]
    print("MB at each hour, the mock included:", *(f"{mb:.0f}" for mb in hourly))
    print(
        *(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB" for path in sorted(folder.iterdir())), sep=", "
    )
    print("a replay gives the same verdict:", analyze([folder], None, None, ReportFiles()) == verdict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=12)
    parser.add_argument("--rate", type=float, default=1)
    parser.add_argument("--out", type=Path, help="keep the run in this folder")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        main(arguments.out or Path(scratch, "run"), arguments.hours, arguments.rate)
