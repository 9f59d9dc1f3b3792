"""Puts a log's rows on one line of time, whatever the clocks of its writers do.

Rows are written as requests end, so their order is believed over their times. Each clock that has been seen is an
offset to that line, and a row goes by the clock that puts it nearest the newest. A row that no clock puts near comes
after an idle spell, unless that would end in the future or later rows go back; otherwise it shows a new clock.
"""

import math
from collections.abc import Sequence

import numpy as np

from alh.logs.cells import MAX_SPAN_DAYS
from alh.model.batch import Floats

SLACK_S = 600.0  # between good clocks, and between rows that were written out of order
LONGEST_GAP_S = MAX_SPAN_DAYS * 86_400
MOST_CLOCKS = 8
_USUAL_LATENESS_S = 60.0
_LOOK_AHEAD_ROWS = 10_000


class Placing:
    """Of rows that follow one at `newest_at`, if any. No idle spell ends after `present`."""

    def __init__(
        self,
        times: Floats,
        newest_at: float | None = None,
        present: float = math.inf,
        offsets_s: Sequence[float] = (),
    ) -> None:
        self.offsets_s = list(offsets_s)  # of the wrong clocks, the latest last
        self.shifts_s: list[float] = []  # for each row
        self.jumps: list[int] = []  # the rows that showed a new clock
        self._times = times
        self._present = present
        self._newest_at = _first_credible(times, present) if newest_at is None else newest_at

    def place(self, most_jumps: float = math.inf) -> bool:
        """Returns whether a few clocks explain the times. If not, the rows were sorted by something else."""
        for row, at in enumerate(map(float, self._times)):
            shift_s = self._known_shift(row, at)
            if shift_s is None:
                shift_s = self._newest_at - at
                self.offsets_s = [*self.offsets_s, shift_s][-MOST_CLOCKS:]
                self.jumps.append(row)
                if len(self.jumps) > most_jumps:
                    return False
            self.shifts_s.append(shift_s)
            self._newest_at = max(self._newest_at, at + shift_s)
        return not self.jumps or (len(self.jumps) <= MOST_CLOCKS and self._is_each_clock_in_order())

    def _known_shift(self, row: int, at: float) -> float | None:
        offsets_s = [0.0, *self.offsets_s]
        nearest_s = min(offsets_s, key=lambda offset_s: abs(at + offset_s - self._newest_at))
        if abs(at + nearest_s - self._newest_at) <= SLACK_S:
            return nearest_s
        latest_at = min(self._present + SLACK_S, self._newest_at + LONGEST_GAP_S)
        later = self._times[row + 1 : row + _LOOK_AHEAD_ROWS]
        for offset_s in sorted(offsets_s, key=abs):
            goes_back = (later + offset_s > self._newest_at - SLACK_S) & (later < at - SLACK_S)
            if self._newest_at < at + offset_s <= latest_at and not goes_back.any():
                return offset_s
        return None

    def _is_each_clock_in_order(self) -> bool:
        by_clock = (self._times[np.equal(self.shifts_s, shift_s)] for shift_s in set(self.shifts_s))
        late_s = np.concatenate([np.maximum.accumulate(times) - times for times in by_clock])
        return bool(np.median(late_s) <= _USUAL_LATENESS_S)


def _first_credible(times: Floats, present: float) -> float:
    middle = np.sort(times)[len(times) // 2]
    is_credible = (np.abs(times - middle) <= LONGEST_GAP_S) & (times <= max(present, middle) + SLACK_S)
    return float(times[is_credible.argmax()])
