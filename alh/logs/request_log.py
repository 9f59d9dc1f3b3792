"""Reads a request log: CSV, JSON, Parquet or another tool's results, gzipped or not, told apart by content.

Rows may come in any order, so the whole log is held in memory: eight bytes a cell.
"""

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
        return read_requests(path, stream, Names())[0]


def read_requests(path: Path, stream: BufferedReader, names: Names) -> tuple[Columns, list[Remark]]:
    cells, unread = CellReader(), Unread(path, names)
    pieces: list[Columns] = []
    remarks: list[Remark] = []
    count = 0
    try:
        for chunk in _chunks(path, stream, names):
            if isinstance(chunk, Remark):
                remarks.append(chunk)
            elif (count := count + len(chunk.places)) > MAX_REQUESTS:
                raise UsageError(f"{path} has more than the limit of {MAX_REQUESTS:,} requests; split it")
            elif chunk.places:
                whole = unpacked(chunk, names)
                unread.add(whole, read := cells.read(whole), cells.unclear_status)
                pieces.append({name.removeprefix(OWN_PREFIX): column for name, column in read.items()})
                days = np.abs(pieces[-1]["timestamp"] - pieces[0]["timestamp"][0]) / 86_400
                whole.refuse_first(days > MAX_SPAN_DAYS, "timestamp", _TOO_FAR)
    except pa.ArrowException as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not pieces:
        return {"timestamp": np.empty(0)}, []
    columns = _joined(pieces)
    refuse_spreadsheet_days(path, columns["timestamp"])
    if problem := next(unread.missing_paths(), None):
        raise UsageError(problem)
    unread.refuse_averages()
    for warning in unread.warnings():
        logging.getLogger(__name__).warning("%s", warning)
    return columns, [*remarks, *unread.doubts()]


def with_clocks_aligned(columns: Columns) -> Requests | None:
    """The log dated by its order; None unless its times go back, and a few wrong clocks would explain that."""
    times = Requests.from_columns(columns).observed_at
    if not (np.diff(times) < -SLACK_S).any() or not (placing := Placing(times)).place(most_jumps=MOST_CLOCKS):
        return None
    shifted = {name: columns[name] + placing.shifts_s for name in ("timestamp", "due_at") if name in columns}
    return in_time_order(columns | shifted)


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
