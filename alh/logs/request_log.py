"""Reads a request log: CSV, JSON, Parquet or another tool's results, gzipped or not, told apart by content."""

import logging
import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
import pyarrow as pa

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, PARQUET_MAGIC, TextFile, opened
from alh.logs.cells import MAX_SPAN_DAYS, CellReader
from alh.logs.clocks import MOST_CLOCKS, SLACK_S, Placing
from alh.logs.columns import OWN_PREFIX, CellBlock, Remark
from alh.logs.csv_file import read_csv
from alh.logs.indirect import Columns
from alh.logs.json_rows import unpacked
from alh.logs.jsonl_log import read_jsonl
from alh.logs.names import Names
from alh.logs.parquet_log import read_parquet
from alh.logs.results import read_results, reader_of
from alh.logs.times import refuse_spreadsheet_days
from alh.logs.unread import Unread
from alh.logs.vllm_log.files import holds_vllm_log
from alh.model.batch import Requests

MAX_REQUESTS = 50_000_000
PART_REQUESTS = 1_000_000
_TOO_FAR = f"is over the limit of {MAX_SPAN_DAYS} days from the first row's"
_COMMENTS = re.compile(r"(?:\s|(?:#|//|```)[^\r\n]*)*")


def read_log(path: Path) -> Requests:
    """Every request, in order of `observed_at`."""
    return in_time_order(read_columns(path))


def read_columns(path: Path) -> Columns:
    """In the file's order."""
    with opened(path) as stream:
        if holds_vllm_log(stream):
            raise UsageError(f"{path} is vLLM's own log, which lists no requests")
        parts = [part for part in read_requests(path, stream, Names()) if not isinstance(part, Remark)]
    return _joined(parts) if parts else {"timestamp": np.empty(0)}


def read_requests(path: Path, stream: BufferedReader, names: Names) -> Iterator[Columns | Remark]:
    """In the file's order, in parts of about `PART_REQUESTS`."""
    cells, unread = CellReader(), Unread(path, names)
    pieces: list[Columns] = []
    ends: list[float] = []  # the first row's time, then the earliest and the latest
    count = held = 0
    try:
        for chunk in _chunks(path, stream, names):
            if isinstance(chunk, Remark):
                yield chunk
            elif (count := count + len(chunk.places)) > MAX_REQUESTS:
                raise UsageError(f"{path} has more than the limit of {MAX_REQUESTS:,} requests; split it")
            elif chunk.places:
                whole = unpacked(chunk, names)
                unread.add(whole, read := cells.read(whole), cells.unclear_status)
                pieces.append({name.removeprefix(OWN_PREFIX): column for name, column in read.items()})
                times = np.concatenate((ends, pieces[-1]["timestamp"]))
                days = np.abs(pieces[-1]["timestamp"] - times[0]) / 86_400
                whole.refuse_first(days > MAX_SPAN_DAYS, "timestamp", _TOO_FAR)
                ends = [times[0], times.min(), times.max()]
                if (held := held + len(chunk.places)) >= PART_REQUESTS:
                    yield _joined(pieces)
                    pieces, held = [], 0
    except pa.ArrowException as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not count:
        return
    refuse_spreadsheet_days(path, np.array(ends))
    if problem := next(unread.missing_paths(), None):
        raise UsageError(problem)
    unread.refuse_averages()
    for warning in unread.warnings():
        logging.getLogger(__name__).warning("%s", warning)
    if pieces:
        yield _joined(pieces)
    yield from unread.doubts()


def goes_back(columns: Columns) -> bool:
    return bool((np.diff(Requests.from_columns(columns).observed_at) < -SLACK_S).any())


def with_clocks_aligned(columns: Columns) -> Columns | None:
    """Dated by their order; None unless a few wrong clocks would explain their times."""
    if not (placing := Placing(Requests.from_columns(columns).observed_at)).place(most_jumps=MOST_CLOCKS):
        return None
    return columns | {
        name: columns[name] + placing.shifts_s for name in ("timestamp", "due_at") if name in columns
    }


def in_time_order(columns: Columns) -> Requests:
    """Sorts `columns` in place."""
    order = np.lexsort((columns["timestamp"], Requests.from_columns(columns).observed_at))
    for name in columns:  # one at a time, so that the log is never in memory twice
        columns[name] = columns[name][order]
    return Requests.from_columns(columns)


def _chunks(path: Path, stream: BufferedReader, names: Names) -> Iterator[CellBlock | Remark]:
    if stream.peek().startswith(PARQUET_MAGIC):
        yield from read_parquet(path, stream, names)
        return
    if stream.peek().startswith(ARCHIVE_MAGICS):
        raise UsageError(f"{path} is a workbook or an archive; unpack it, or save it as CSV")
    named_json = not {".jsonl", ".ndjson", ".json"}.isdisjoint(path.suffixes)
    file = TextFile(path, stream)
    start = _COMMENTS.sub("", file.start(), count=1)
    if not (re.match(r"\[?\s*\{", start) or (named_json and start[:1] in ("", "["))):
        yield from read_csv(file, names)
    elif reader := reader_of(start):
        yield from read_results(file, reader, names)
    else:
        yield from read_jsonl(file, names)


def _joined(pieces: list[Columns]) -> Columns:
    """Empties `pieces`, a column at a time."""
    blanks = [Requests.from_columns({"timestamp": piece["timestamp"]}) for piece in pieces]
    return {
        name: np.concatenate(
            [p.pop(name, getattr(blank, name)) for p, blank in zip(pieces, blanks, strict=True)]
        )
        for name in sorted(set().union(*pieces))
    }
