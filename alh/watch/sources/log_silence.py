"""Tells a log that has dried up from one that is idle, by how its rows came before they stopped.

Silence is timed by alh's own clock, and only while alh runs, since the log's clock stands still with it.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import msgspec

from alh.durations import format_duration
from alh.run.recorder import Recorder
from alh.server.clock import Clock
from alh.store.run import StoredRun
from alh.watch.sources.source import Supply

_KEY = "log silence"
_MISSED_ROWS = 20  # that the recent rate would have brought, for a silence to be no matter of chance
_ABRUPT_ROWS = 100  # in as long before the silence as it must then last
_ABRUPT_STALLS = 5
_DAY_S = 86_400.0
_REMEMBERED_DAYS = 15  # two weekends, and not an old outage for ever


class _Habits(msgspec.Struct):
    last_rows_at: list[float] = []
    gaps_s: dict[int, float] = {}  # the longest of each day
    silent_s: float = 0.0
    unreadable_s: float = 0.0

    def add(self, times: Sequence[float]) -> None:
        times = sorted([*self.last_rows_at, *times])
        for before, after in pairwise(times):
            day = int(after // _DAY_S)
            self.gaps_s[day] = max(self.gaps_s.get(day, 0.0), after - before)
        self.gaps_s = dict(sorted(self.gaps_s.items())[-_REMEMBERED_DAYS:])
        self.last_rows_at = times[-_ABRUPT_ROWS:]

    @property
    def longest_gap_s(self) -> float:
        return max(self.gaps_s.values(), default=0.0)

    def is_quiet(self, stall_s: float) -> bool:
        is_unusual = self.silent_s >= max(stall_s, 2 * self.longest_gap_s)
        return is_unusual and self.silent_s * (len(self.last_rows_at) - 1) > _MISSED_ROWS * self._span_s

    def is_dry(self, stall_s: float) -> bool:
        wait_s = _ABRUPT_STALLS * stall_s
        was_abrupt = len(self.last_rows_at) == _ABRUPT_ROWS and self._span_s <= wait_s
        return self.silent_s >= max(wait_s, 0 if was_abrupt else _DAY_S, 2 * self.longest_gap_s)

    @property
    def _span_s(self) -> float:
        return self.last_rows_at[-1] - self.last_rows_at[0] if self.last_rows_at else 0.0


class LogSilence:
    def __init__(self, path: Path, recorder: Recorder, clock: Clock, stall_s: float) -> None:
        self._path = path
        self._recorder = recorder
        self._clock = clock
        self._stall_s = stall_s
        self._supply = Supply(recorder)
        self._habits = recorder.state.recall(_KEY, _Habits) or _stored_habits(
            recorder.state.folder, clock.now()
        )
        self._looked_at = clock.now()
        self._was_unreadable = False

    def rows_came(self, times: Sequence[float]) -> None:
        self._elapsed_s()
        self._habits.add(times)
        self._habits.silent_s = self._habits.unreadable_s = 0.0
        self._was_unreadable = False
        self._supply.back(f"{self._path} has new rows again.")
        self._recorder.state.remember(_KEY, self._habits)

    def nothing_came(self, problem: str | None, is_due: bool | None = None) -> None:
        """`problem` says why the file could not be read. `is_due`: whether its writer owes a line, if known."""
        habits, elapsed_s = self._habits, self._elapsed_s()
        habits.silent_s += elapsed_s
        if problem:
            habits.unreadable_s += elapsed_s if self._was_unreadable else 0.0
        else:
            if habits.unreadable_s >= self._stall_s and not habits.is_dry(self._stall_s):
                self._supply.back(f"{self._path} can be read again.")
            habits.unreadable_s = 0.0
        self._was_unreadable = problem is not None
        self._recorder.state.remember(_KEY, habits)

        at = self._recorder.newest_at or self._clock.now()
        silence = f"{self._path} has had no new row for {format_duration(habits.silent_s)}"
        if habits.unreadable_s >= self._stall_s:
            lasted = format_duration(habits.unreadable_s)
            self._supply.dry(f"No log for {lasted}: {problem}. Check its writer, its path and its owner.", at)
        elif is_due is False:
            return
        elif habits.is_dry(self._stall_s) or (is_due and habits.silent_s >= _ABRUPT_STALLS * self._stall_s):
            self._supply.dry(f"{silence}. Check that the server answers, and that it still writes there.", at)
        elif habits.is_quiet(self._stall_s):
            self._supply.quiet(f"{silence}. Unless the server is idle, check it and what writes the log.", at)

    def _elapsed_s(self) -> float:
        before, self._looked_at = self._looked_at, self._clock.now()
        return self._looked_at - before


def _stored_habits(folder: Path, now: float) -> _Habits:
    """For a folder whose watch did not keep them."""
    habits = _Habits()
    for batch in StoredRun(folder).batches():
        times = batch.requests.observed_at
        habits.add(times[times <= now].tolist())
        if (times > now).any():  # the leap to them was no silence
            habits.last_rows_at = times[times > now][-_ABRUPT_ROWS:].tolist()
    return habits
