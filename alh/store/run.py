"""A run on disk: a folder whose `run.sqlite` has a table for each record type and a column for each field.

The file is in WAL mode while it is written, so a killed run keeps what it had committed and a live one can
be read. A finished run is one plain file. A field that is added needs a default and no new format: a file
without its column reads as the default, and gains the column when it is next written.
"""

import fcntl
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType, NoneType
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from alh.errors import UsageError
from alh.model.batch import OBJECT_COLUMNS, Batch, Requests
from alh.model.records import Event, EventKind, Pulse, Record, RequestRecord, Role, RunInfo, Scrape

FORMAT_VERSION = 1
FILE_NAME = "run.sqlite"

_TABLES: Mapping[type[Record], str] = MappingProxyType(
    {RequestRecord: "requests", Scrape: "scrapes", Pulse: "pulses", Event: "events"}
)
_BATCH_RECORDS = 20_000
_MOST_VARIABLES = 999  # in a statement, before SQLite 3.32
_TEXTS = (str, tuple)
_Small = TypeVar("_Small", Scrape, Pulse, Event)


def is_run(path: Path) -> bool:
    return (path / FILE_NAME).is_file() or (path.name == FILE_NAME and path.is_file())


def has_begun(folder: Path) -> bool:
    """False too where a kill or a full disk came before the first commit, and left a file with no tables."""
    if not is_run(folder):
        return False
    with suppress(sqlite3.DatabaseError), closing(_open_to_read(folder / FILE_NAME)) as db:
        return bool(db.execute("SELECT * FROM sqlite_master").fetchone())
    return True  # what cannot be read may still hold records


def _open_to_read(path: Path) -> sqlite3.Connection:
    """A kill while the file enters or leaves WAL mode leaves a journal, which only a writer can roll back."""
    path = path.resolve()
    mode = "rw" if path.with_name(f"{path.name}-journal").exists() else "ro"
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True)


@contextmanager
def claim_folder(folder: Path, resume: bool = False) -> Iterator[None]:
    """Hold `folder` for one run, so that no run is overwritten and no two share a folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot use {folder} as the run folder: {reason}; choose another") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "wait for it to end" if resume else "choose another --out"
            raise UsageError(f"another run is using {folder}; {advice}") from None
        if not resume and has_begun(folder):
            raise UsageError(f"{folder} already holds a run; choose another --out")
        try:
            yield
        finally:
            with suppress(OSError):
                folder.rmdir()  # succeeds only if the run never began
    finally:
        os.close(descriptor)


def _columns(kind: type[Record]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*kind.__struct_fields__, "observed_at")))


def _stored_columns(db: sqlite3.Connection, kind: type[Record]) -> tuple[str, ...]:
    stored = {name for _, name, *_ in db.execute(f"PRAGMA table_info({_TABLES[kind]})")}
    return tuple(name for name in _columns(kind) if name in stored or name == "observed_at")


def _insert(db: sqlite3.Connection, kind: type[Record], records: Sequence[Record]) -> None:
    """Many rows to a statement, since each statement hands the GIL over and waits to get it back."""
    columns = {}
    for name in _columns(kind):
        cells = list(map(attrgetter(name), records))
        # Binding None is slow, and a column that is left out is null too.
        if kinds := set(map(type, cells)) - {NoneType}:
            is_text = any(issubclass(each, _TEXTS) for each in kinds)
            columns[name] = list(map(cache(_text), cells)) if is_text else cells
    if not columns:
        return
    values = list(chain.from_iterable(zip(*columns.values(), strict=True)))
    slots, most_values = (
        f"({', '.join('?' * len(columns))})",
        _MOST_VARIABLES - _MOST_VARIABLES % len(columns),
    )
    for start in range(0, len(values), most_values):
        some = values[start : start + most_values]
        rows = ", ".join([slots] * (len(some) // len(columns)))
        db.execute(f"INSERT INTO {_TABLES[kind]} ({', '.join(columns)}) VALUES {rows}", some)


def _text(value: str | tuple[int, ...] | None) -> str | None:
    if value is None:
        return None
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return value.encode(errors="backslashreplace").decode()  # a server's JSON can hold half a surrogate pair


class RunWriter:
    """Creates a run, or opens the one that is there, and appends to it. Each `append` is one transaction."""

    dropped_traffic = False

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self.folder = folder
        self.info = info
        self._path = folder / FILE_NAME
        folder.mkdir(parents=True, exist_ok=True)
        with self._explaining_failure():
            self._db = sqlite3.connect(self._path, check_same_thread=False)
            self._db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; BEGIN")
            with self._db:
                self._db.execute(f"PRAGMA user_version={FORMAT_VERSION}")
                self._db.execute("CREATE TABLE IF NOT EXISTS run (info)")
                self._db.execute("CREATE TABLE IF NOT EXISTS state (key PRIMARY KEY, value)")
                self._db.execute("DELETE FROM run")
                self._db.execute("INSERT INTO run VALUES (?)", [msgspec.json.encode(info).decode()])
                for kind, table in _TABLES.items():
                    self._db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(_columns(kind))})")
                    self._db.execute(f"CREATE INDEX IF NOT EXISTS {table}_by_time ON {table} (observed_at)")
                    for name in sorted(set(_columns(kind)) - set(_stored_columns(self._db, kind))):
                        self._db.execute(f"ALTER TABLE {table} ADD COLUMN {name}")

    def state(self) -> dict[str, bytes]:
        """The JSON values that commits have saved beside the records."""
        with self._explaining_failure():
            return {key: value.encode() for key, value in self._db.execute("SELECT key, value FROM state")}

    def append(self, records: Iterable[Record]) -> None:
        self.write(list(records))
        self.commit({})

    def write(self, records: Sequence[Record]) -> None:
        """Kept only by the next `commit`."""
        with self._explaining_failure():
            for kind in _TABLES:
                _insert(self._db, kind, [record for record in records if isinstance(record, kind)])

    def commit(self, state: Mapping[str, bytes]) -> None:
        with self._explaining_failure(), self._db:
            for key, value in state.items():
                self._db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, value.decode()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # With a reader attached, or the disk full, the log stays beside the file and loses nothing.
        with suppress(sqlite3.DatabaseError):
            self._db.rollback()
            self._db.execute("PRAGMA journal_mode=DELETE")
        self._db.close()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise UsageError(f"cannot write {self._path}: {error}. Earlier records are kept") from None


class StoredRun:
    """Reads a run, finished or not."""

    def __init__(self, folder: Path) -> None:
        if not is_run(folder):
            raise UsageError(f"{folder} is not a run folder: it has no {FILE_NAME}")
        self.path = folder if folder.is_file() else folder / FILE_NAME
        self.folder = self.path.parent
        with self._snapshot() as db:
            [version] = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UsageError(f"{folder} has run format {version}, from a newer alh; upgrade to read it")
            [info] = db.execute("SELECT info FROM run").fetchone() or [""]
            self.info = msgspec.json.decode(info, type=RunInfo)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """The whole run in order, about `size` records of each type at a time."""
        with self._snapshot() as db:
            after = -math.inf
            while after < math.inf:
                until = min(
                    _batch_end(db, table, after, size or _BATCH_RECORDS) for table in _TABLES.values()
                )
                yield Batch(
                    _requests(_rows(db, RequestRecord, after, until)),
                    _records(db, Scrape, after, until),
                    _records(db, Pulse, after, until),
                    _records(db, Event, after, until),
                )
                after = until

    def events(self) -> list[Event]:
        with self._snapshot() as db:
            return _records(db, Event, -math.inf, math.inf)

    def is_finished(self) -> bool:
        """False for a soak that was killed or interrupted, or that is still running."""
        return self.info.shard is None or any(event.kind is EventKind.FINISHED for event in self.events())

    def copy_to(self, folder: Path) -> None:
        """As it stands now, even while it is being written."""
        if folder.resolve() == self.folder.resolve():
            return
        folder.mkdir(exist_ok=True)
        with self._snapshot() as db, closing(sqlite3.connect(folder / FILE_NAME)) as copy:
            db.backup(copy)
            copy.execute("PRAGMA journal_mode=DELETE")

    @contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(_open_to_read(self.path)) as db:
                db.execute("BEGIN")
                yield db
        except (sqlite3.DatabaseError, msgspec.DecodeError, ValueError) as error:
            raise UsageError(f"cannot read the run in {self.path}: {error}") from None


def _batch_end(db: sqlite3.Connection, table: str, after: float, size: int) -> float:
    query = f"SELECT observed_at FROM {table} WHERE observed_at > ? ORDER BY observed_at LIMIT 1 OFFSET ?"
    row = db.execute(query, (after, size - 1)).fetchone()
    return float(row[0]) if row else math.inf


def _rows(db: sqlite3.Connection, kind: type[Record], after: float, until: float) -> sqlite3.Cursor:
    return db.execute(
        f"SELECT {', '.join(_stored_columns(db, kind))} FROM {_TABLES[kind]} "
        "WHERE observed_at > ? AND observed_at <= ? ORDER BY observed_at, rowid",
        (after, until),
    )


def _records(db: sqlite3.Connection, kind: type[_Small], after: float, until: float) -> list[_Small]:
    rows = _rows(db, kind, after, until)
    names = [name for name, *_ in rows.description]
    given = ({n: cell for n, cell in zip(names, row, strict=True) if cell is not None} for row in rows)
    return [msgspec.convert(cells, kind) for cells in given]


def _requests(rows: sqlite3.Cursor) -> Requests:
    names = [name for name, *_ in rows.description]
    table = np.fromiter(rows, [(name, object if name in OBJECT_COLUMNS else np.float64) for name in names])
    return Requests.from_columns({name: _column(name, table[name]) for name in names})


def _column(name: str, cells: NDArray[Any]) -> NDArray[Any]:
    if name in ("role", "acceptance_histogram"):
        parse = Role if name == "role" else _histogram
        parsed = {cell: parse(cell) for cell in set(cells)}
        return np.fromiter(map(parsed.__getitem__, cells), dtype=object, count=len(cells))
    return cells.copy()


def _histogram(cell: str | None) -> tuple[int, ...] | None:
    return tuple(map(int, cell.split(","))) if cell else None
