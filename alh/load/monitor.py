"""Watches a server while it is under load: its `/metrics`, and whether tokens are still coming."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from alh.load.client import Client, Sink
from alh.load.metrics import read_metrics
from alh.records import Event, EventKind, Pulse

PULSE_S = 1.0
_SCRAPE_S = 5.0


async def scrape(client: Client, sink: Sink) -> None:
    transport = client.transport
    reading = await read_metrics(transport.session, transport.endpoint, client.clock)
    for record in reading.scrapes:
        sink(record)
    client.engine_started_at = reading.scrapes[0].engine_started_at or client.engine_started_at
    if client.estimator and (problem := client.estimator.check(reading.scrapes, transport.in_flight)):
        sink(Event(observed_at=client.clock.now(), kind=EventKind.COUNTS_UNUSABLE, message=problem))


async def keep_scraping(client: Client, sink: Sink) -> NoReturn:
    while True:
        await asyncio.sleep(_SCRAPE_S)
        await scrape(client, sink)


async def keep_pulsing(
    client: Client, sink: Sink, engine_memory: Callable[[], int | None] | None
) -> NoReturn:
    while True:
        await asyncio.sleep(PULSE_S)
        # Walking a process tree takes milliseconds, in which requests may fall due.
        memory_bytes = await asyncio.to_thread(engine_memory) if engine_memory else None
        pulse = Pulse(
            observed_at=client.clock.now(),
            in_flight=client.transport.in_flight,
            silent_s=client.transport.silent_s,
            unsent=client.unsent,
            engine_memory_bytes=memory_bytes,
        )
        sink(pulse)
