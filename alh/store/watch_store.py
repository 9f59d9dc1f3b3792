"""A run that is taken up again and again, and whose old records are rolled up so that it stays small."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from alh.model.records import Record, RunInfo
from alh.store.rollup import Limits, roll_up
from alh.store.run import FILE_NAME, RunWriter, StoredRun, is_run

_ROLL_UP_SHARE = 0.25  # of the limit on scrapes: how many records come between two roll-ups
_JOURNAL_BYTES = 8 * 2**20


def earlier_run(folder: Path) -> RunInfo | None:
    """None too where a crash or a full disk came before the first commit, and left a file with no tables."""
    if not is_run(folder):
        return None
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(folder / FILE_NAME)) as db:
        if not db.execute("SELECT * FROM sqlite_master").fetchone():
            return None
    return StoredRun(folder).info


class WatchStore(RunWriter):
    def __init__(self, folder: Path, info: RunInfo, limits: Limits | None = None) -> None:
        super().__init__(folder, info)
        self._limits = limits or Limits()
        self._records_until_roll_up = 0.0
        with self._explaining_failure(), self._db:
            # A slow reader makes the write-ahead log grow; this lets it shrink again.
            self._db.execute(f"PRAGMA journal_size_limit={_JOURNAL_BYTES}")

    def write(self, records: Sequence[Record]) -> None:
        super().write(records)
        self._records_until_roll_up -= len(records)

    def commit(self, state: Mapping[str, bytes]) -> None:
        super().commit(state)
        if self._records_until_roll_up < 0:
            with self._explaining_failure(), self._db:
                self.dropped_traffic |= roll_up(self._db, self._limits) > 0
            self._records_until_roll_up = _ROLL_UP_SHARE * self._limits.scrapes
