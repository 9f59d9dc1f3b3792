"""Where a live run's records go: to the store first, then to the detector, so that a replay sees the same."""

from collections.abc import Callable

from alh.analysis.detector import Detector
from alh.analysis.verdict import Finding, Verdict
from alh.batch import Batch
from alh.records import Record
from alh.store.run import RunWriter


class Recorder:
    def __init__(self, writer: RunWriter, detector: Detector, on_alert: Callable[[Finding], None]) -> None:
        self._writer = writer
        self._detector = detector
        self._on_alert = on_alert
        self._pending: list[Record] = []

    def add(self, record: Record) -> None:
        self._pending.append(record)

    def flush(self) -> None:
        if not self._pending:
            return
        self._writer.append(self._pending)
        batch, self._pending = Batch.of(self._pending), []
        for finding in self._detector.feed(batch):
            self._on_alert(finding)

    def wants_twins(self) -> list[str]:
        self.flush()
        return self._detector.wants_twins()

    def verdict(self) -> Verdict:
        self.flush()
        return self._detector.verdict()
