"""Where a soak writes down what happens. It outlasts each start of the engine."""

from alh.load.clock import Clock
from alh.load.progress import Progress
from alh.records import Event, EventKind, Record
from alh.report.live import LiveDisplay
from alh.soak.recorder import Recorder


class Logbook:
    def __init__(self, recorder: Recorder, progress: Progress, display: LiveDisplay, clock: Clock) -> None:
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
