"""Where a live run's records go: to the store first, then to the detector, so that a replay sees the same."""

from alh.analysis.detector import Detector
from alh.analysis.verdict import Verdict
from alh.batch import Batch
from alh.outlets.session import Outlets
from alh.records import Record
from alh.report.live import LiveDisplay
from alh.store.run import RunWriter


class Recorder:
    def __init__(self, writer: RunWriter, detector: Detector, display: LiveDisplay, outlets: Outlets) -> None:
        self._writer = writer
        self._detector = detector
        self._display = display
        self._outlets = outlets
        self._pending: list[Record] = []

    def add(self, record: Record) -> None:
        self._pending.append(record)

    def flush(self) -> None:
        if not self._pending:
            return
        self._writer.append(self._pending)
        batch, self._pending = Batch.of(self._pending), []
        self._outlets.observe(batch)
        for finding in self._detector.feed(batch):
            self._display.alert(finding)
        self._outlets.follow(self._detector.open_alerts())

    def report(self) -> None:
        self.flush()
        self._display.update(self._detector.verdict)
        self._outlets.update(self._detector.verdict)

    def wants_twins(self) -> list[str]:
        self.flush()
        return self._detector.wants_twins()

    def finish(self) -> Verdict:
        self.flush()
        verdict = self._detector.verdict()
        self._outlets.finish(verdict)
        return verdict
