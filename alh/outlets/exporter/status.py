"""What alh concludes, and how well alh itself keeps up."""

import time
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import Metric

from alh import __version__
from alh.analysis.verdict import Outcome
from alh.batch import Batch
from alh.outlets.alerts import Alert, Subject
from alh.outlets.delivery.courier import Courier
from alh.outlets.exporter.families import family, single
from alh.outlets.labels import label_value
from alh.records import Pulse

MAX_FINDINGS = 500
_RESOLVED_KEPT_S = 3600.0


class StatusMetrics:
    def __init__(self, command: str, couriers: Sequence[Courier]) -> None:
        self.outcome = Outcome.INCONCLUSIVE
        self._info = {"command": command, "version": __version__}
        self._couriers = couriers
        self._alerts: dict[Subject, Alert] = {}
        self._restarts = 0
        self._pulse: Pulse | None = None
        self._last_record_at: float | None = None

    def describe(self, model: str, workload: str) -> None:
        self._info |= {"model": label_value(model), "workload": label_value(workload)}

    def take(self, alert: Alert) -> None:
        self._alerts[alert.subject] = alert
        if not alert.is_open:
            self._forget_resolved()

    def add(self, batch: Batch, restarts: int) -> None:
        self._restarts += restarts
        self._pulse = batch.pulses[-1] if batch.pulses else self._pulse
        moments = [part[-1].observed_at for part in (batch.scrapes, batch.pulses, batch.events) if part]
        self._last_record_at = max([*moments, *batch.requests.observed_at[-1:]], default=self._last_record_at)

    def families(self) -> Iterator[Metric]:
        yield family("alh_run_info", "What this run is.", list(self._info), [(list(self._info.values()), 1)])
        yield from self._findings()
        yield single("alh_restarts_total", "Restarts, exits and cache resets of any engine.", self._restarts)
        yield single(
            "alh_last_record_timestamp_seconds", "When the newest record was made.", self._last_record_at
        )
        yield single("alh_cpu_seconds_total", "CPU time that alh has used.", time.process_time())
        if pulse := self._pulse:
            yield single("alh_in_flight_requests", "Requests that await an answer.", pulse.in_flight)
            yield single("alh_unsent_requests_total", "Requests that were due but dropped.", pulse.unsent)
            yield single(
                "alh_engine_memory_bytes", "Memory of the launched engine.", pulse.engine_memory_bytes
            )
        # Two Alertmanagers may differ only in their paths, which are not shown.
        receivers = {courier.receiver.name: courier.receiver for courier in self._couriers}
        yield family(
            "alh_deliveries_total",
            "Attempts to send alerts that were delivered or failed, and messages that were dropped.",
            ["receiver", "result"],
            (([name, result], n) for name, r in receivers.items() for result, n in r.results.items()),
        )

    def _findings(self) -> Iterator[Metric]:
        self._forget_resolved()
        open_alerts = [alert for alert in self._alerts.values() if alert.is_open]
        # A verdict in mid-run counts findings that are still waiting for evidence, and may never be raised.
        quiet = Outcome.PASS if self.outcome is Outcome.PASS else Outcome.INCONCLUSIVE
        outcome = Outcome.REGRESSION if open_alerts else quiet
        yield family(
            "alh_verdict",
            "1 for the present verdict.",
            ["verdict"],
            (([each.value], float(each is outcome)) for each in Outcome),
        )
        yield single("alh_open_findings", "Findings that have not resolved.", len(open_alerts))
        shown = sorted(self._alerts.values(), key=lambda alert: not alert.is_open)[:MAX_FINDINGS]

        def by_finding(name: str, text: str, value: Callable[[Alert], float | None]) -> Metric:
            return family(name, text, Subject._fields, ((alert.subject, value(alert)) for alert in shown))

        yield by_finding("alh_finding", "1 while it is open, then 0 for an hour.", lambda a: float(a.is_open))
        yield by_finding("alh_finding_baseline", "The signal's level before.", lambda a: a.finding.baseline)
        yield by_finding(
            "alh_finding_current", "The signal's level at the alert.", lambda a: a.finding.current
        )
        yield by_finding(
            "alh_finding_cache_damaged",
            "1 if fresh twins are well while the aged cache is not, and 0 if they fell too.",
            lambda a: a.finding.cache_damaged,
        )

    def _forget_resolved(self) -> None:
        before = time.time() - _RESOLVED_KEPT_S
        self._alerts = {key: a for key, a in self._alerts.items() if (a.resolved_at or before) >= before}
