"""`--log`: follows a request log. Its rows carry their own times, and the verdict goes by those."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from alh.durations import format_duration
from alh.errors import UsageError
from alh.records import RequestRecord
from alh.store.cells import MAX_SPAN_DAYS
from alh.store.follow import Position, has_unended_line, next_block
from alh.store.log_lines import read_rows
from alh.watch.bad_lines import BadLines
from alh.watch.recorder import Recorder

_POSITION = "log position"
_SLACK_S = 600.0  # between clocks, and between rows that were written out of order
_NEIGHBOURLY_S = 3600.0


def check_log(path: Path) -> None:
    """The file itself may be missing: its writer may not have started, or may be rotating it."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot follow {path}: the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot follow {path}: it is not a regular file")


class LogSource:
    def __init__(self, path: Path, recorder: Recorder) -> None:
        self._path = path
        self._recorder = recorder
        self._position = recorder.store.recall(_POSITION, Position) or Position(modified_ns=time.time_ns())
        self._previous_at: float | None = None  # of the last row, even if that was left out
        self._bad_lines = BadLines(recorder)
        self._has_looked = self._is_failing = self._is_late = False
        recorder.store.remember(_POSITION, self._position)
        if not path.exists():
            recorder.display.notice(f"{path} does not exist yet; waiting for it.")

    async def read(self) -> bool:
        """Takes the next block, and returns whether more may be waiting."""
        try:
            block = next_block(self._path, self._position)
        except UsageError as error:
            if not self._has_looked:
                raise
            if not self._is_failing:  # a rotation can leave it with the wrong owner for a moment
                self._recorder.note(f"{error}; alh keeps trying.")
            self._is_failing = True
            return False
        self._has_looked, self._is_failing = True, False
        if block:
            is_first = self._recorder.newest_at is None
            # Each bad line takes milliseconds, and the exporter must answer during a block full of them.
            rows = await asyncio.to_thread(read_rows, self._path, block, is_first)
            self._take(records := list(self._timely(rows.records, rows.problems)))
            self._position = block.after
            self._recorder.store.remember(_POSITION, block.after)
            self._bad_lines.add(len(records), rows.problems)
            for warning in sorted(rows.warnings) if is_first else ():
                self._recorder.note(warning)
        if block and block.has_more:
            return True
        self._recorder.go_live()
        return False

    def finish(self) -> None:
        if has_unended_line(self._path, self._position):
            self._recorder.note("The last line of the log has no line end yet, so it was not counted.")

    def _take(self, records: Sequence[RequestRecord]) -> None:
        for record in records:
            self._recorder.add(record)
        if records and (newest_at := self._recorder.newest_at):
            behind_s = newest_at - max(record.observed_at for record in records)
            if behind_s > _SLACK_S and not self._is_late:
                self._is_late = True
                self._recorder.note(
                    f"The log's times went back by {format_duration(behind_s)}, so its rows are judged late. "
                    "Check the clocks of its writers; `alh analyze` takes a log in any order."
                )

    def _timely(self, records: Sequence[RequestRecord], problems: list[str]) -> Iterator[RequestRecord]:
        """One row from next week would stop the detector's clock until then. Two in a row are believed."""
        now = time.time()
        newest_at = self._recorder.newest_at
        for index, record in enumerate(records):
            at = record.observed_at
            neighbours = [self._previous_at, *(r.observed_at for r in records[index + 1 : index + 2])]
            self._previous_at = at
            is_early = at < (newest_at or now) - MAX_SPAN_DAYS * 86_400
            if (is_early or at > max(now, newest_at or now) + _SLACK_S) and not any(
                other is not None and abs(at - other) < _NEIGHBOURLY_S for other in neighbours
            ):
                where = "long before the others" if is_early else "in the future"
                problems.append(f"{self._path}: the timestamp {record.timestamp:.0f} is {where}")
            else:
                newest_at = max(newest_at or at, at)
                yield record
