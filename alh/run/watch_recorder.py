"""Where a watch's records go: to the detector and the store, and from there as alerts to the outlets."""

import asyncio
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from alh.alerts.alert import Subject
from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.error_kind import error_kind
from alh.model.records import Event, EventKind, Record
from alh.model.verdict import Finding, Verdict
from alh.report.live import LiveDisplay
from alh.run.outlets import Outlets
from alh.store.run import StoredRun
from alh.store.watch_store import WatchStore

_OPEN = "open alerts"
_DELIVERED = "delivered alerts"
_THINNED = "Old requests were thinned out of the folder; counts made from it cover those that remain."
_EARLY_NOTES = 20
_REPLAY_RECORDS = 1000  # under a second's work


def _by_subject(findings: Iterable[Finding]) -> dict[Subject, Finding]:
    return {Subject.of(finding): finding for finding in findings}


def _recall(store: WatchStore, key: str) -> list[Finding]:
    """Alerts that 0.1.0 stored may end in a server's own words, which must not be sent again."""
    findings = []
    for finding in store.recall(key, list[Finding]) or []:
        start, last, error = finding.message.partition(" The last: ")
        findings.append(replace(finding, message=start + last + error_kind(error)) if last else finding)
    return findings


class Recorder:
    """Until `go_live`, records are history: an alert that ends within it is announced to no one."""

    def __init__(self, store: WatchStore, detector: Detector, outlets: Outlets, display: LiveDisplay) -> None:
        self.store = store
        self.display = display
        self.newest_at: float | None = None  # the time of the newest record that has been judged
        self.open_alerts = _recall(store, _OPEN)
        self._detector = detector
        self._outlets = outlets
        self._is_live = False
        self._pending: list[Record] = []
        self._early_notes: deque[str] = deque(maxlen=_EARLY_NOTES)  # with no record to date them by
        self._announced = self._delivered = _by_subject(_recall(store, _DELIVERED))
        self._said_thinned = False

    async def resume(self) -> None:
        """Rebuilds the baselines from the stored records, which outlast any change to the detector."""
        self._outlets.restore(self._delivered.values())
        for batch in StoredRun(self.store.folder).batches(_REPLAY_RECORDS):
            self._feed(batch)
            await asyncio.sleep(0)  # lets the exporter answer, and a signal through
        # Rolled-up records may not show quite what the full ones did.
        self._detector.adopt(self.open_alerts)
        for finding in self.open_alerts:
            self.display.phase(f"still open: {finding.message}")

    def go_live(self) -> None:
        self.flush()
        self._is_live = True

    def begin_history(self) -> None:
        self._is_live = False

    def add(self, record: Record) -> None:
        self._pending.append(record)

    def note(self, message: str, at: float | None = None, kind: EventKind = EventKind.NOTICE) -> None:
        """For the terminal now, and for the verdict. A source with a clock of its own leaves out `at`."""
        self.display.notice(message)
        at = at or max((record.observed_at for record in self._pending), default=self.newest_at)
        if at is None:
            self._early_notes.append(message)
        else:
            self.add(Event(observed_at=at, kind=kind, message=message))

    def flush(self) -> None:
        records, self._pending = self._pending, []
        self._feed(Batch.of(records))
        if (open_alerts := self._detector.open_alerts()) != self.open_alerts:
            self.open_alerts = open_alerts
            self.store.remember(_OPEN, open_alerts)
        self.store.commit(records)
        if self.store.dropped_traffic and not self._said_thinned:
            self._said_thinned = True
            self.note(_THINNED)
        if self._is_live:
            self._announce()
            self._outlets.update(self._detector.verdict)
            self.save_deliveries()

    def save_deliveries(self) -> None:
        """Only once the messages have left: after a crash, a second page is better than none."""
        if self._announced != self._delivered and not self._outlets.has_unsent_messages:
            self._delivered = self._announced
            self.store.remember(_DELIVERED, list(self._delivered.values()))
            self.store.commit()

    def wants_twins(self) -> list[str]:
        self.flush()
        return self._detector.wants_twins()

    def verdict(self) -> Verdict:
        self.flush()
        verdict = self._detector.verdict()
        return replace(verdict, notes=[*self._early_notes, *verdict.notes])

    def _feed(self, batch: Batch) -> None:
        if not batch.is_empty:
            self._detector.feed(batch)
            (self._outlets.observe if self._is_live else self._outlets.recall)(batch)
            self.newest_at = max(self.newest_at or 0.0, batch.last_moment)

    def _announce(self) -> None:
        before, self._announced = self._announced, _by_subject(self.open_alerts)
        for subject, finding in before.items():
            if subject not in self._announced:
                self.display.phase(f"RESOLVED ({finding.signal}) {finding.message}")
        for subject, finding in self._announced.items():
            if subject not in before:
                self.display.alert(finding)
        self._outlets.follow(self.open_alerts)
