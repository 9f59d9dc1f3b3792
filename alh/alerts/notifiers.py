"""Starts a notifier for each receiver that the options name, and stops them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from alh.alerts import bodies
from alh.alerts.alertmanager import AlertmanagerNotifier, alerts_url
from alh.alerts.notifier import BatchingNotifier, Notifier
from alh.alerts.options import OutletOptions
from alh.alerts.receiver import Receiver, open_session, post_json

_SLACK_GAP_S = 1.0  # it takes one message a second, and may drop those of a burst


@asynccontextmanager
async def open_notifiers(
    options: OutletOptions, run: str, notice: Callable[[str], None]
) -> AsyncIterator[list[Notifier]]:
    async with open_session() as session:
        notifiers = list(_notifiers(options, run, session, notice))
        tasks = [asyncio.create_task(notifier.keep_delivering()) for notifier in notifiers]
        try:
            yield notifiers
        finally:
            for notifier, task in zip(notifiers, tasks, strict=True):
                task.cancel()
                if notifier.is_behind:
                    notifier.receiver.give_up("the run's last messages")
            await asyncio.wait(tasks)


def _notifiers(
    options: OutletOptions, run: str, session: aiohttp.ClientSession, notice: Callable[[str], None]
) -> Iterator[Notifier]:
    def receiver(name: str, url: str) -> Receiver:
        return Receiver(name, partial(post_json, session, url), notice)

    labels = dict(options.alert_labels)
    for number, url in enumerate(dict.fromkeys(map(alerts_url, options.alertmanager_urls)), start=1):
        yield AlertmanagerNotifier(receiver(f"alertmanager-{number}", url), run, labels)
    if options.webhook_url:
        yield BatchingNotifier(
            receiver("webhook", options.webhook_url), partial(bodies.webhook_body, run, labels)
        )
    if options.slack_url:
        yield BatchingNotifier(
            receiver("slack", options.slack_url), partial(bodies.slack_body, run), gap_s=_SLACK_GAP_S
        )
    if options.grafana:
        from alh.alerts.grafana import Grafana  # only this receiver needs its library

        yield BatchingNotifier(
            Receiver("grafana", Grafana(options.grafana).annotate, notice),
            partial(bodies.alert_annotation, run),
            partial(bodies.restart_annotation, run),
        )
