"""Reads a server's `/metrics` while it is under load."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

from alh.load.client import Client, Sink
from alh.model.records import Event, EventKind, Scrape
from alh.run.recorder import Recorder
from alh.server.endpoint import Endpoint
from alh.server.metrics import read_metrics

_SCRAPE_S = 5.0


@dataclass(frozen=True)
class Scrapes:
    client: Client

    async def run(self, sink: Recorder) -> NoReturn:
        while True:
            await asyncio.sleep(_SCRAPE_S)
            await scrape(self.client, sink.add)


async def scrape(client: Client, sink: Sink) -> None:
    """One reading of every worker."""
    readings = await asyncio.gather(*(_scrape_worker(client, worker, sink) for worker in client.workers))
    scrapes = [record for reading in readings for record in reading]
    if client.estimator and (problem := client.estimator.check(scrapes, client.in_flight)):
        sink(Event(observed_at=client.clock.now(), kind=EventKind.COUNTS_UNUSABLE, message=problem))


async def _scrape_worker(client: Client, worker: Endpoint, sink: Sink) -> list[Scrape]:
    source = worker.metrics_name if len(client.workers) > 1 else ""
    scrapes = (await read_metrics(client.transport.session, worker, client.clock, source)).scrapes
    for record in scrapes:
        client.prefills.add(record)
        sink(record)
    if started_at := scrapes[0].engine_started_at:
        # The newest of all, so that it changes when any worker restarts, and only then.
        client.engine_started_at = max(started_at, client.engine_started_at or 0.0)
    # Behind a load balancer, this may be the only sign that a worker is gone.
    if source and scrapes[0].error and source not in client.unread_workers:
        client.unread_workers.add(source)
        message = f"{worker.metrics_url} could not be read ({scrapes[0].error})."
        sink(Event(observed_at=client.clock.now(), kind=EventKind.NOTICE, message=message))
    return scrapes
