"""What alh concludes: the verdict, its coverage, and a series for each finding."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from prometheus_client.core import Metric

from alh.alerts.alert import Alert, Subject
from alh.analysis.coverage import fold
from alh.exporter.coverage import coverage_families
from alh.exporter.families import family, single
from alh.model.verdict import Coverage, Outcome, SentinelLevels, Verdict

MAX_FINDINGS = 500
_RESOLVED_KEPT_S = 3600.0


class FindingMetrics:
    def __init__(self) -> None:
        self._open: dict[Subject, Alert] = {}
        self._resolved: dict[Subject, Alert] = {}  # oldest first
        self._coverage: Sequence[Coverage] = ()
        self.sentinels: Mapping[str, SentinelLevels] = {}

    def take(self, alert: Alert) -> None:
        self._resolved.pop(alert.subject, None)
        if alert.is_open:
            self._open[alert.subject] = alert
            return
        self._open.pop(alert.subject, None)
        self._resolved[alert.subject] = alert
        if len(self._resolved) > MAX_FINDINGS:
            del self._resolved[next(iter(self._resolved))]

    def show(self, verdict: Verdict) -> None:
        """Its findings are left out: they include those that have resolved, or may never fire."""
        self._coverage = verdict.coverage
        self.sentinels = verdict.sentinels

    def families(self) -> Iterator[Metric]:
        outcome = fold([alert.finding for alert in self._open.values()], self._coverage)
        yield family(
            "alh_verdict",
            "1 for the present verdict.",
            ["verdict"],
            (([each.value], float(each is outcome)) for each in Outcome),
        )
        yield from coverage_families(self._coverage)
        yield single("alh_open_findings", "Findings that have not resolved.", len(self._open))
        since = time.time() - _RESOLVED_KEPT_S
        shown = [
            *islice(self._open.values(), MAX_FINDINGS),
            *(alert for alert in self._resolved.values() if (alert.resolved_at or 0) > since),
        ]

        def by_finding(name: str, text: str, value: Callable[[Alert], float | None]) -> Metric:
            return family(name, text, Subject._fields, ((alert.subject, value(alert)) for alert in shown))

        yield by_finding("alh_finding", "1 while it is open, then 0 for an hour.", lambda a: a.is_open)
        yield by_finding("alh_finding_baseline", "The signal's level before.", lambda a: a.finding.baseline)
        yield by_finding("alh_finding_current", "Its level at the alert.", lambda a: a.finding.current)
        yield by_finding(
            "alh_finding_cache_damaged",
            "1 if fresh twins are well while the aged cache is not, and 0 if they fell too.",
            lambda a: a.finding.cache_damaged,
        )
