"""Keeps an Alertmanager up to date through its API v2, which wants open alerts sent again and again.

Alertmanager itself drops the repeats and groups the alerts into one message.
"""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NoReturn

from alh.alerts.alert import Alert, Subject
from alh.alerts.bodies import headline
from alh.alerts.notifier import Notifier, is_set_within
from alh.alerts.receiver import Receiver
from alh.report.wording import next_step

ALERT_NAME = "AlhRegression"
_RESEND_S = 60.0
_LEASE_S = 15 * 60.0  # long enough for alh to restart without its alerts resolving


def alerts_url(url: str) -> str:
    root = url.partition("#")[0].partition("?")[0].rstrip("/").removesuffix("/api/v2/alerts")
    return f"{root}/api/v2/alerts"


class AlertmanagerNotifier(Notifier):
    repeats_itself = True

    def __init__(self, receiver: Receiver, run: str, labels: Mapping[str, str]) -> None:
        super().__init__(receiver)
        self._run = run
        self._labels = {"alertname": ALERT_NAME, "run": run, "severity": "critical", **labels}
        self._alerts: dict[Subject, Alert] = {}

    def take(self, alert: Alert, is_news: bool) -> None:
        self._alerts[alert.subject] = alert
        self._wake()

    async def keep_delivering(self) -> NoReturn:
        while True:
            await is_set_within(self._has_news, _RESEND_S)
            self._has_news.clear()
            sent, now = list(self._alerts.values()), time.time()
            failure = await self.receiver.post([self._body(alert, now) for alert in sent]) if sent else None
            for alert in sent:
                # Once the lease has run out, Alertmanager has resolved it without being told.
                is_told = alert.resolved_at and (not failure or now > alert.resolved_at + _LEASE_S)
                if is_told and self._alerts[alert.subject] is alert:
                    del self._alerts[alert.subject]
            if failure and not failure.is_final:
                self._wake()
                await self._pause(self.receiver.pause_s(failure))
            self._rest()

    def _body(self, alert: Alert, now: float) -> dict[str, object]:
        finding = alert.finding
        return {
            "labels": self._labels
            | {name: value for name, value in alert.subject._asdict().items() if value},
            "annotations": {
                "summary": headline(self._run, [alert]),
                "description": finding.message,
                "runbook": next_step(finding),
            },
            "startsAt": datetime.fromtimestamp(alert.fired_at, UTC),
            # It refuses an alert that ends before it starts, as one would after the clock was put back.
            "endsAt": datetime.fromtimestamp(max(alert.resolved_at or now + _LEASE_S, alert.fired_at), UTC),
        }
