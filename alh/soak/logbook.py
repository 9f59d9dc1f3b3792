"""Where a soak writes down what happens. It outlasts each start of the engine."""

from alh.model.records import Event, EventKind, Record
from alh.report.live import LiveDisplay
from alh.run.soak_recorder import Recorder
from alh.server.clock import Clock
from alh.soak.progress import SoakProgress


class Logbook:
    def __init__(
        self, recorder: Recorder, progress: SoakProgress, display: LiveDisplay, clock: Clock
    ) -> None:
        self.recorder = recorder
        self.progress = progress
        self.display = display
        self.clock = clock

    def add(self, record: Record) -> None:
        self.progress.take(record)
        self.recorder.add(record)

    def event(self, kind: EventKind, message: str = "") -> None:
        self.add(Event(observed_at=self.clock.now(), kind=kind, message=message))

    def notice(self, message: str, kind: EventKind = EventKind.NOTICE) -> None:
        """An event that is also shown at once."""
        self.event(kind, message)
        self.display.notice(message)
