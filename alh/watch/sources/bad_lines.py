"""Counts the lines of a followed log that were left out. They may be just the failures, so many forbid a pass."""

from collections.abc import Sequence

import msgspec

from alh.model.records import EventKind
from alh.run.recorder import Recorder

_KEY = "log lines"
_MOST_LEFT_OUT = 0.05  # of all the lines
_MOST_IN_A_ROW = 100  # a change of format must show even after a month of good lines


class _Counts(msgspec.Struct):
    taken: int = 0
    left_out: int = 0
    in_a_row: int = 0

    @property
    def doubt(self) -> str | None:
        if self.in_a_row >= _MOST_IN_A_ROW:
            return f"The last {_MOST_IN_A_ROW} lines of the log were all left out"
        if self.left_out > _MOST_LEFT_OUT * (self.taken + self.left_out):
            return f"Over {_MOST_LEFT_OUT:.0%} of the log's lines were left out"
        return None


class BadLines:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counts = recorder.state.recall(_KEY, _Counts) or _Counts()

    @property
    def taken(self) -> int:
        return self._counts.taken

    def add(self, taken: int, problems: Sequence[str]) -> None:
        """Of one block, whose records the recorder has already."""
        recorder, before = self._recorder, self._counts
        in_a_row = 0 if taken else before.in_a_row + len(problems)
        now = self._counts = _Counts(before.taken + taken, before.left_out + len(problems), in_a_row)
        recorder.state.remember(_KEY, now)
        # At the first, the second, the fourth and so on.
        if now.left_out.bit_length() > before.left_out.bit_length():
            recorder.note(f"Lines of the log left out so far: {now.left_out:,}. {problems[-1]}.")
        # Until a line is taken there is no time to date an event by, and no pass to prevent.
        if now.taken and now.doubt != (before.doubt if before.taken else None):
            if now.doubt:
                recorder.note(f"{now.doubt}; mend what writes them.", kind=EventKind.LOG_UNREADABLE)
            else:
                recorder.note("Enough of the log's lines can be read again.", kind=EventKind.LOG_READABLE)
