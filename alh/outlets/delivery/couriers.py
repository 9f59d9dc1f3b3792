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
from alh.outlets.delivery.post import Receiver
from alh.outlets.options import OutletOptions


@asynccontextmanager
async def open_couriers(
    options: OutletOptions, run: str, notice: Callable[[str], None]
) -> AsyncIterator[list[Courier]]:
    # A cluster often reaches Slack only through HTTPS_PROXY.
    async with aiohttp.ClientSession(trust_env=True, cookie_jar=aiohttp.DummyCookieJar()) as session:
        couriers = list(_couriers(options, run, session, notice))
        tasks = [asyncio.create_task(courier.keep_delivering()) for courier in couriers]
        try:
            yield couriers
        finally:
            for courier, task in zip(couriers, tasks, strict=True):
                task.cancel()
                if courier.is_behind:
                    courier.receiver.give_up("the last alerts before the run ended")
            await asyncio.wait(tasks)


def _couriers(
    options: OutletOptions, run: str, session: aiohttp.ClientSession, notice: Callable[[str], None]
) -> Iterator[Courier]:
    labels = dict(options.alert_labels)
    for url in dict.fromkeys(map(alerts_url, options.alertmanager_urls)):
        yield AlertmanagerCourier(Receiver(session, "Alertmanager", url, notice), run, labels)
    if options.webhook_url:
        receiver = Receiver(session, "webhook", options.webhook_url, notice)
        yield Announcer(receiver, partial(bodies.webhook_body, run, labels))
    if options.slack_url:
        receiver = Receiver(session, "Slack webhook", options.slack_url, notice)
        yield Announcer(receiver, partial(bodies.slack_body, run))
    if grafana := options.grafana:
        headers = {"Authorization": f"Bearer {grafana.token}"} if grafana.token else None
        receiver = Receiver(session, "Grafana", f"{grafana.url}/api/annotations", notice, headers)
        yield Announcer(
            receiver, partial(bodies.alert_annotation, run), partial(bodies.restart_annotation, run)
        )
