"""What alh concludes: the verdict, its coverage with the first gaps, and a series for each finding."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from prometheus_client.core import Metric

from alh.alerts.alert import Alert, Subject, label_value
from alh.analysis.coverage import fold, gaps
from alh.exporter.families import family, single
from alh.model.verdict import Coverage, CoverageState, Outcome, SentinelLevels, Signal, Verdict
from alh.report.coverage import worst_smallest_change

MAX_FINDINGS = 500
_RESOLVED_KEPT_S = 3600.0
MAX_GAPS_PER_SIGNAL = 20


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


def coverage_families(coverage: Sequence[Coverage]) -> list[Metric]:
    """An entry's `detail` is no label: its figures move, and each new text would be a new series."""
    counts = Counter((entry.signal, entry.state) for entry in coverage)
    signals = dict.fromkeys(signal for signal, _ in counts)
    checked = [entry for entry in coverage if entry.state is CoverageState.CHECKED]
    return [
        family(
            "alh_coverage",
            "How many hot types, replicas or whole runs have the signal in this state.",
            ["signal", "state"],
            (([s.value, state.value], counts[s, state]) for s in signals for state in CoverageState),
        ),
        family(
            "alh_coverage_gap",
            "1 for what is unchecked and forbids a pass.",
            ["signal", "prompt_type", "source"],
            ((labels, 1) for signal in signals for labels in _first_gaps(coverage, signal)),
        ),
        family(
            "alh_coverage_smallest_change_ratio",
            "The change that would have been caught wherever the signal was checked.",
            ["signal"],
            (([s.value], worst_smallest_change([e for e in checked if e.signal is s])) for s in signals),
        ),
    ]


def _first_gaps(coverage: Sequence[Coverage], signal: Signal) -> list[tuple[str, str, str]]:
    labels = dict.fromkeys(
        (signal.value, label_value(entry.prompt_type), label_value(entry.source))
        for entry in gaps(coverage)
        if entry.signal is signal
    )
    return list(islice(labels, MAX_GAPS_PER_SIGNAL))
