"""Dates the rows of a followed log so that they never go back, and remembers its writers' clocks across restarts."""

import time
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from alh.durations import format_duration
from alh.logs.clocks import LONGEST_GAP_S, MOST_CLOCKS, SLACK_S, Placing
from alh.model.batch import Floats
from alh.model.records import RequestRecord
from alh.run.recorder import Recorder

_KEY = "log clocks"
_ROUNDING_S = 1e-6


class _Known(msgspec.Struct):
    offsets_s: list[float] = []  # of the wrong clocks, the latest last
    read_at: float | None = None  # the host's time when rows last came


class LogClocks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known = recorder.state.recall(_KEY, _Known) or _Known()
        self._jumps = 0

    def retimed(self, records: Sequence[RequestRecord]) -> tuple[list[RequestRecord], list[str]]:
        """The rows of a block, none before any record that has been judged, and why the others were left out."""
        if not records:
            return [], []
        times, now = np.array([record.observed_at for record in records]), time.time()
        placing = self._placing(times, now)
        if not placing.place(most_jumps=MOST_CLOCKS):
            records, times = sorted(records, key=lambda record: record.observed_at), np.sort(times)
            placing = self._placing(times, now)
            placing.place()
        self._known = _Known(placing.offsets_s, now)
        self._recorder.state.remember(_KEY, self._known)

        strays = {}
        for row in placing.jumps:
            shift_s = placing.shifts_s[row]
            is_alone = placing.shifts_s.count(shift_s) == 1
            if is_alone and (shift_s > LONGEST_GAP_S or (shift_s < 0 and times[row] > now)):
                where = "in the future" if shift_s < 0 else "long before the others"
                strays[row] = f"the timestamp {records[row].timestamp:.0f} is {where}"
            else:
                self._note_jump(shift_s, times[row] + shift_s)
        judged_until = self._recorder.newest_at or 0.0
        kept = (
            pair for row, pair in enumerate(zip(records, placing.shifts_s, strict=True)) if row not in strays
        )
        return [_shifted(record, shift_s, judged_until) for record, shift_s in kept], list(strays.values())

    def _placing(self, times: Floats, now: float) -> Placing:
        newest_at = self._recorder.newest_at
        # Where the rows are ahead of the host's clock, they may still move on by the time that has passed.
        present = max(now, (newest_at or 0.0) + max(0.0, now - (self._known.read_at or now)))
        return Placing(times, newest_at, present, self._known.offsets_s)

    def _note_jump(self, shift_s: float, at: float) -> None:
        self._jumps += 1
        if self._jumps.bit_count() == 1:  # at the first, the second, the fourth and so on
            self._recorder.note(
                f"The log's times went {'back' if shift_s > 0 else 'ahead'} by {format_duration(abs(shift_s))}, "
                "so such rows are dated by their place in the file. Check the clocks of its writers.",
                float(at),
            )


def _shifted(record: RequestRecord, shift_s: float, judged_until: float) -> RequestRecord:
    # A replay sorts by time, so a row that is a little late must not be stored before what it was judged after.
    if (at := record.observed_at + shift_s) < judged_until:
        shift_s += judged_until - at + _ROUNDING_S
    if not shift_s:
        return record
    timestamp, started_at = record.timestamp + shift_s, record.engine_started_at
    return replace(
        record,
        timestamp=timestamp,
        due_at=None if record.due_at is None else record.due_at + shift_s,
        # A start that lies ahead would hide every restart until then.
        engine_started_at=None if started_at and started_at > timestamp + SLACK_S else started_at,
    )
