"""Reads whole files of vLLM's log. Their entries are sorted on disk, since `kubectl` gives one pod after another."""

import io
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from io import BufferedReader
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, PARQUET_MAGIC, TextFile
from alh.logs.columns import KINDS, Kind, Remark
from alh.logs.csv_file import MAX_TITLE_LINES, Header
from alh.logs.names import Names
from alh.logs.vllm_log.engines import Engines
from alh.logs.vllm_log.figures import Figures
from alh.logs.vllm_log.lines import Entry, LineReader, is_vllm_log
from alh.model.batch import Batch
from alh.model.records import Record
from alh.model.verdict import Signal

NO_YEAR = (
    "vLLM's lines have no year or zone, so they are taken for UTC, within a year before the file was written."
)
_START_BYTES = 1 << 18
_BATCH_RECORDS = 10_000
_MOST_UNREADABLE = 0.05
_ROTATION_S = 60.0  # the files of one server overlap by no more


def holds_vllm_log(stream: BufferedReader) -> bool:
    """The stream is left at its start."""
    if stream.peek().startswith((PARQUET_MAGIC, *ARCHIVE_MAGICS)):
        return False
    first = stream.read(_START_BYTES)
    start = first.decode(json.detect_encoding(first), errors="replace")
    stream.seek(0)
    return is_vllm_log(start) and not _has_columns_of_requests(start)


def _has_columns_of_requests(start: str) -> bool:
    """A request log's errors or prompts may quote vLLM's log."""
    names, lines = Names(), start.splitlines()[: MAX_TITLE_LINES + 1]
    headers = filter(None, (Header.parse(line, names) for line in lines))
    headings = [heading for header in headers for heading in header.headings]
    with suppress(msgspec.DecodeError, RecursionError):
        headings += msgspec.json.decode(lines[0], type=dict)
    columns = {names(heading) or "" for heading in headings}
    return "error" in columns or any(KINDS.get(n) in (Kind.COUNT, Kind.SECONDS, Kind.NUMBER) for n in columns)


class VllmLogs:
    """Files that follow each other are one server's. Those that overlap in time are replicas'."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None
        self._paths: list[Path] = []
        self._remarks: list[Remark] = []

    def add(self, path: Path, stream: BufferedReader) -> None:
        written_at = path.stat().st_mtime if path.is_file() else time.time()
        reader, unreadable = LineReader(), 0
        first_unreadable = last_unreadable = last_line = 0
        for numbers, block in TextFile(path, stream).blocks():
            places: list[int] = []
            lines = io.StringIO(block, newline="").readlines()
            self._keep(reader.read(lines, written_at, places))
            if places:
                unreadable, last_unreadable = unreadable + len(places), numbers[places[-1]]
                first_unreadable = first_unreadable or numbers[places[0]]
            last_line = numbers[len(io.StringIO(block.rstrip(), newline="").readlines()) - 1]
        self._keep(reader.last_answers())
        self._paths.append(path)
        if unreadable and (last_unreadable == last_line or not reader.lines_taken):
            problem = "the line is cut short, has no time, or is in a form that alh does not know; remove it"
            raise UsageError(f"{path}, line {last_unreadable}: {problem}")
        if unreadable:
            message = f"{path}: {unreadable:,} of vLLM's lines could not be read, the first at line {first_unreadable}."
            is_many = unreadable > _MOST_UNREADABLE * (unreadable + reader.lines_taken)
            self._remarks.append(
                Remark(f"{message} Save the log with its lines whole.", Signal.ACCEPTANCE_LENGTH)
                if is_many
                else Remark(message)
            )
        if reader.has_guessed_year:
            self._remarks.append(Remark(NO_YEAR))

    def batches(self) -> Iterator[Batch]:
        engines, figures = Engines(), Figures()
        records: list[Record] = []
        floor = 0.0
        for entry in self._entries():
            figures.add(entry.message)
            records += engines.add(entry)
            if len(records) >= _BATCH_RECORDS:
                batch = Batch.of(not_before(floor, records))
                floor, records = batch.last_moment, []
                yield batch
        records = not_before(floor, [*records, *engines.flush()])
        if not (floor or records):
            raise UsageError(
                f"{self._paths[0]} is vLLM's log, but has none of its lines with `Avg prompt throughput`. "
                "It writes them only while it has traffic, and not with --disable-log-stats"
            )
        ended_at = max((record.observed_at for record in records), default=floor)
        remarks = [Remark(str(figures)), *self._remarks, engines.doubt()]
        yield Batch.of([*records, *(remark.as_event(ended_at) for remark in remarks if remark.message)])

    def _keep(self, entries: Iterable[Entry]) -> None:
        rows = ((entry.at, len(self._paths), msgspec.msgpack.encode(entry)) for entry in entries)
        try:
            if self._db is None:
                self._db = sqlite3.connect("")  # a temporary file
                self._db.execute("CREATE TABLE entries (at REAL, file INTEGER, entry BLOB)")
            self._db.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise UsageError(f"cannot sort the log in the temporary folder: {error}; set TMPDIR") from None

    def _entries(self) -> Iterator[Entry]:
        assert self._db
        decoder = msgspec.msgpack.Decoder(Entry)
        with closing(self._db) as db:
            spans = db.execute("SELECT min(at), max(at) FROM entries GROUP BY file ORDER BY 1").fetchall()
            overlap = any(
                later[0] < earlier[1] - min(_ROTATION_S, (later[1] - later[0]) / 2)
                for earlier, later in pairwise(spans)
            )
            for file, packed in db.execute("SELECT file, entry FROM entries ORDER BY at, rowid"):
                entry = decoder.decode(packed)
                yield replace(entry, source=str(self._paths[file])) if overlap and not entry.source else entry


def not_before(floor: float, records: Iterable[Record]) -> list[Record]:
    """An engine's first scrape is dated an interval before its first line, which others' records may have passed."""
    return [r if r.observed_at >= floor else replace(r, observed_at=floor) for r in records]
