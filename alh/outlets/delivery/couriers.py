"""Starts a courier for each receiver that the options name, and stops them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from alh.outlets.delivery import bodies
from alh.outlets.delivery.alertmanager import AlertmanagerCourier, alerts_url
from alh.outlets.delivery.announcer import Announcer
from alh.outlets.delivery.courier import Courier
from alh.outlets.delivery.post import open_session, post_json
from alh.outlets.delivery.receiver import Receiver
from alh.outlets.options import OutletOptions


@asynccontextmanager
async def open_couriers(
    options: OutletOptions, run: str, notice: Callable[[str], None]
) -> AsyncIterator[list[Courier]]:
    async with open_session() as session:
        couriers = list(_couriers(options, run, session, notice))
        tasks = [asyncio.create_task(courier.keep_delivering()) for courier in couriers]
        try:
            yield couriers
        finally:
            for courier, task in zip(couriers, tasks, strict=True):
                task.cancel()
                if courier.is_behind:
                    courier.receiver.give_up("the run's last messages")
            await asyncio.wait(tasks)


def _couriers(
    options: OutletOptions, run: str, session: aiohttp.ClientSession, notice: Callable[[str], None]
) -> Iterator[Courier]:
    def receiver(name: str, url: str) -> Receiver:
        return Receiver(name, partial(post_json, session, url), notice)

    labels = dict(options.alert_labels)
    for number, url in enumerate(dict.fromkeys(map(alerts_url, options.alertmanager_urls)), start=1):
        yield AlertmanagerCourier(receiver(f"alertmanager-{number}", url), run, labels)
    if options.webhook_url:
        yield Announcer(receiver("webhook", options.webhook_url), partial(bodies.webhook_body, run, labels))
    if options.slack_url:
        yield Announcer(receiver("slack", options.slack_url), partial(bodies.slack_body, run))
    if options.grafana:
        from alh.outlets.grafana import Grafana  # only this receiver needs its library

        yield Announcer(
            Receiver("grafana", Grafana(options.grafana).annotate, notice),
            partial(bodies.alert_annotation, run),
            partial(bodies.restart_annotation, run),
        )
