"""Where a watch's records go: to the store, then to the detector, whose alerts go to the outlets."""

import asyncio

from alh.analysis.detector import Detector
from alh.analysis.ticks import first_moment, last_moment
from alh.analysis.verdict import Finding, Verdict
from alh.batch import Batch
from alh.outlets.alerts import Subject
from alh.outlets.session import Outlets
from alh.records import Event, EventKind, Record
from alh.report.live import LiveDisplay
from alh.store.run import StoredRun
from alh.store.watch_store import WatchStore

_ALERTS = "open alerts"
_THINNED = "Old requests were thinned out of the folder; counts made from it cover those that remain."


class Recorder:
    """While `is_live` is false the records are history, and an alert that ends within it is announced to no one."""

    def __init__(self, store: WatchStore, detector: Detector, outlets: Outlets, display: LiveDisplay) -> None:
        self.store = store
        self.display = display
        self.is_live = False
        self.newest_at = 0.0  # the time of the newest record
        self._detector = detector
        self._outlets = outlets
        self._pending: list[Record] = []
        self._announced = {Subject.of(f): f for f in store.recall(_ALERTS, list[Finding]) or []}
        self._said_thinned = False

    async def resume(self) -> None:
        """Rebuilds the baselines from the stored records, which outlast any change to the detector."""
        self._outlets.restore(self.open_alerts)
        for batch in StoredRun(self.store.folder).batches():
            self._feed(batch)
            await asyncio.sleep(0)  # lets the exporter answer, and a signal through
        # Rolled-up records may no longer show what the full ones did.
        self._detector.adopt(self.open_alerts)
        for finding in self.open_alerts:
            self.display.phase(f"still open: {finding.message}")

    @property
    def open_alerts(self) -> list[Finding]:
        return list(self._announced.values())

    def add(self, record: Record) -> None:
        self._pending.append(record)

    def note(self, message: str, at: float | None = None) -> None:
        """For the terminal now, and for the verdict. A source with a clock of its own leaves out `at`."""
        self.display.notice(message)
        if at := at or max((record.observed_at for record in self._pending), default=self.newest_at):
            self.add(Event(observed_at=at, kind=EventKind.NOTICE, message=message))

    def flush(self) -> None:
        self.store.commit(self._pending)
        if self._pending:
            batch, self._pending = Batch.of(self._pending), []
            self._feed(batch)
            if self.is_live:
                self._outlets.observe(batch)
        if self.store.dropped_traffic and not self._said_thinned:
            self._said_thinned = True
            self.note(_THINNED)
        if self.is_live:
            self._announce()
            self._outlets.update(self._detector.verdict)

    def wants_twins(self) -> list[str]:
        self.flush()
        return self._detector.wants_twins()

    def verdict(self) -> Verdict:
        self.flush()
        return self._detector.verdict()

    def _feed(self, batch: Batch) -> None:
        if first_moment(batch) is not None:
            self._detector.feed(batch)
            self.newest_at = max(self.newest_at, last_moment(batch))

    def _announce(self) -> None:
        before, now = self._announced, {Subject.of(f): f for f in self._detector.open_alerts()}
        if now == before:
            return
        self._announced = now
        self.store.remember(_ALERTS, self.open_alerts)
        self.store.commit()  # before anyone is told, so that a restart does not tell them again
        for subject, finding in before.items():
            if subject not in now:
                self.display.phase(f"RESOLVED ({finding.signal}) {finding.message}")
                self._outlets.resolve(finding)
        for subject, finding in now.items():
            if subject not in before:
                self.display.alert(finding)
            self._outlets.fire(finding)
