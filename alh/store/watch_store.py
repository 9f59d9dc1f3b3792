"""A run that is taken up again and again: its records, rolled up, and a `state` table of JSON values.

State is saved in the same transaction as the records that it describes, so no crash can part them.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from alh.errors import UsageError
from alh.model.records import Record, RunInfo
from alh.store.rollup import Limits, roll_up
from alh.store.run import FILE_NAME, RunWriter, StoredRun, is_run

_ROLL_UP_SHARE = 0.25  # of the limit on scrapes: how many records come between two roll-ups
_JOURNAL_BYTES = 8 * 2**20
_Value = TypeVar("_Value")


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
        self.folder = folder
        self.dropped_traffic = False
        self._limits = limits or Limits()
        self._records_until_roll_up = 0.0
        self._unsaved: dict[str, object] = {}
        with self._explaining_failure(), self._db:
            # A slow reader makes the write-ahead log grow; this lets it shrink again.
            self._db.execute(f"PRAGMA journal_size_limit={_JOURNAL_BYTES}")
            self._db.execute("CREATE TABLE IF NOT EXISTS state (key PRIMARY KEY, value)")

    def recall(self, key: str, kind: type[_Value]) -> _Value | None:
        if key in self._unsaved:
            return cast(_Value, self._unsaved[key])
        row = self._db.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        try:
            return msgspec.json.decode(row[0], type=kind) if row else None
        except msgspec.DecodeError as error:
            raise UsageError(f"cannot read the state {key!r} in {self._path}: {error}") from None

    def remember(self, key: str, value: object) -> None:
        """Saved by the next `commit`."""
        self._unsaved[key] = value

    def commit(self, records: Sequence[Record] = ()) -> None:
        if not records and not self._unsaved:
            return
        with self._explaining_failure(), self._db:
            rows = [(key, msgspec.json.encode(value).decode()) for key, value in self._unsaved.items()]
            self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", rows)
            self.append(records)
        self._unsaved = {}
        self._records_until_roll_up -= len(records)
        if self._records_until_roll_up < 0:
            with self._explaining_failure(), self._db:
                self.dropped_traffic |= roll_up(self._db, self._limits) > 0
            self._records_until_roll_up = _ROLL_UP_SHARE * self._limits.scrapes
