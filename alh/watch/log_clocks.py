"""Puts the rows of a followed log on one line of time that never goes back, whatever its writers' clocks do.

Rows are written as requests end, so their order is believed over their times. Each clock that has been seen is an
offset to that line, and a row goes by the clock that puts it nearest the newest. A row that no clock puts near comes
after an idle spell, unless that would end in the future or later rows go back; otherwise it shows a new clock.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace

from alh.batch import Floats
from alh.durations import format_duration
from alh.records import RequestRecord
from alh.store.cells import MAX_SPAN_DAYS
from alh.watch.recorder import Recorder

_KEY = "log clocks"
_SLACK_S = 600.0  # between good clocks, and between rows that were written out of order
_LONGEST_GAP_S = MAX_SPAN_DAYS * 86_400
_USUAL_LATENESS_S = 60.0
_MOST_CLOCKS = 8
_ROUNDING_S = 1e-6


class _Known(msgspec.Struct):
    offsets_s: list[float] = []  # of the wrong clocks, the latest last
    read_at: float | None = None  # the host's time when rows last came


@dataclass
class _Placing:
    """Of one block."""

    newest_at: float
    latest_credible_at: float
    offsets_s: list[float]
    shifts_s: list[float] = field(default_factory=list)  # for each row
    jumps: list[int] = field(default_factory=list)  # the rows that showed a new clock

    def place(self, times: Floats) -> "_Placing":
        for row, at in enumerate(times.tolist()):
            shift_s = self._known_shift(at, times[row + 1 :])
            if shift_s is None:
                shift_s = self.newest_at - at
                self.offsets_s = [*self.offsets_s, shift_s][-_MOST_CLOCKS:]
                self.jumps.append(row)
            self.shifts_s.append(shift_s)
            self.newest_at = max(self.newest_at, at + shift_s)
        return self

    def explains(self, times: Floats) -> bool:
        """Whether a few clocks do, each with its own rows about in order."""
        if not 0 < len(self.jumps) <= _MOST_CLOCKS:
            return not self.jumps
        by_clock = (times[np.equal(self.shifts_s, shift_s)] for shift_s in set(self.shifts_s))
        late_s = np.concatenate([np.maximum.accumulate(own) - own for own in by_clock])
        return bool(np.median(late_s) <= _USUAL_LATENESS_S)

    def _known_shift(self, at: float, later: Floats) -> float | None:
        offsets_s = [0.0, *self.offsets_s]
        nearest_s = min(offsets_s, key=lambda offset_s: abs(at + offset_s - self.newest_at))
        if abs(at + nearest_s - self.newest_at) <= _SLACK_S:
            return nearest_s
        latest_at = min(self.latest_credible_at, self.newest_at + _LONGEST_GAP_S)
        for offset_s in sorted(offsets_s, key=abs):
            goes_back = (later + offset_s > self.newest_at - _SLACK_S) & (later < at - _SLACK_S)
            if self.newest_at < at + offset_s <= latest_at and not goes_back.any():
                return offset_s
        return None


class LogClocks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known = recorder.store.recall(_KEY, _Known) or _Known()
        self._jumps = 0

    def retimed(self, records: Sequence[RequestRecord]) -> tuple[list[RequestRecord], list[str]]:
        """The rows of a block, none before any record that has been judged, and why the others were left out."""
        if not records:
            return [], []
        times, now = np.array([record.observed_at for record in records]), time.time()
        placing = self._place(times, now)
        if not placing.explains(times):  # so the file was sorted by something else
            records, times = sorted(records, key=lambda record: record.observed_at), np.sort(times)
            placing = self._place(times, now)
        self._known = _Known(placing.offsets_s, now)
        self._recorder.store.remember(_KEY, self._known)

        strays = {}
        for row in placing.jumps:
            shift_s = placing.shifts_s[row]
            is_alone = placing.shifts_s.count(shift_s) == 1
            if is_alone and (shift_s > _LONGEST_GAP_S or (shift_s < 0 and times[row] > now)):
                where = "in the future" if shift_s < 0 else "long before the others"
                strays[row] = f"the timestamp {records[row].timestamp:.0f} is {where}"
            else:
                self._note_jump(shift_s, times[row] + shift_s)
        judged_until = self._recorder.newest_at or 0.0
        kept = (
            pair for row, pair in enumerate(zip(records, placing.shifts_s, strict=True)) if row not in strays
        )
        return [_shifted(record, shift_s, judged_until) for record, shift_s in kept], list(strays.values())

    def _place(self, times: Floats, now: float) -> _Placing:
        newest_at = self._recorder.newest_at
        if newest_at is None:
            newest_at = _first_credible(times, now)
        # Where the line is ahead of the host's clock, it may still move on by the time that has passed.
        latest_at = max(now, newest_at + max(0.0, now - (self._known.read_at or now)))
        return _Placing(newest_at, latest_at + _SLACK_S, self._known.offsets_s).place(times)

    def _note_jump(self, shift_s: float, at: float) -> None:
        self._jumps += 1
        if self._jumps.bit_count() == 1:  # at the first, the second, the fourth and so on
            self._recorder.note(
                f"The log's times went {'back' if shift_s > 0 else 'ahead'} by {format_duration(abs(shift_s))}, "
                "so such rows are dated by their place in the file. Check the clocks of its writers.",
                float(at),
            )


def _first_credible(times: Floats, now: float) -> float:
    middle = np.sort(times)[len(times) // 2]
    is_credible = (np.abs(times - middle) <= _LONGEST_GAP_S) & (times <= max(now, middle) + _SLACK_S)
    return float(times[is_credible.argmax()])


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
        engine_started_at=None if started_at and started_at > timestamp + _SLACK_S else started_at,
    )
