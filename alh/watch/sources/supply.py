"""Tells the detector whether a log or a Prometheus still gives anything: once for each change, across restarts."""

from alh.model.records import EventKind
from alh.run.recorder import Recorder

_KEY = "supply"


class Supply:
    """`at` dates an event where the newest record's time will not do."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.state = recorder.state.recall(_KEY, EventKind) or EventKind.SOURCE_BACK

    def quiet(self, message: str, at: float | None = None) -> None:
        if self.state is EventKind.SOURCE_BACK:
            self._change(EventKind.SOURCE_QUIET, message, at)

    def dry(self, message: str, at: float | None = None) -> None:
        if self.state is not EventKind.SOURCE_DRY:
            self._change(EventKind.SOURCE_DRY, message, at)

    def back(self, message: str, at: float | None = None) -> None:
        if self.state is not EventKind.SOURCE_BACK:
            self._change(EventKind.SOURCE_BACK, message, at)

    def _change(self, state: EventKind, message: str, at: float | None) -> None:
        self.state = state
        self._recorder.state.remember(_KEY, state)
        self._recorder.note(message, at, state)
