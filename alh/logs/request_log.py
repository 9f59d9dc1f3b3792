"""Reads a request log: CSV, JSON Lines or Parquet, gzipped or not, told apart by content and not by name.

Rows may come in any order, so the whole log is held in memory: eight bytes a cell.
"""

import difflib
import logging
import re
from collections.abc import Collection, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, PARQUET_MAGIC, TextFile, opened
from alh.logs.cells import MAX_SPAN_DAYS, CellReader
from alh.logs.clocks import MOST_CLOCKS, SLACK_S, Placing
from alh.logs.columns import COLUMNS, OWN_PREFIX, CellBlock, squash
from alh.logs.csv_file import read_csv
from alh.logs.jsonl_log import read_jsonl
from alh.logs.parquet_log import read_parquet
from alh.logs.times import refuse_spreadsheet_days
from alh.model.batch import Requests

Columns = dict[str, NDArray[Any]]

MAX_REQUESTS = 50_000_000
_TOO_FAR = f"is over the limit of {MAX_SPAN_DAYS} days from the first row's"
_COMMENTS = re.compile(r"(?:\s|(?:#|//|```)[^\r\n]*)*")


def read_log(path: Path) -> Requests:
    """Every request, in order of `observed_at`."""
    return in_time_order(read_columns(path))


def read_columns(path: Path) -> Columns:
    """In the file's order."""
    cells = CellReader()
    pieces: list[Columns] = []
    other_headings: set[str] = set()
    count = 0
    try:
        with opened(path) as stream:
            for chunk in _chunks(path, stream):
                if (count := count + len(chunk.places)) > MAX_REQUESTS:
                    raise UsageError(f"{path} has more than the limit of {MAX_REQUESTS:,} requests; split it")
                if chunk.places:
                    pieces.append({name.removeprefix(OWN_PREFIX): c for name, c in cells.read(chunk).items()})
                    days = np.abs(pieces[-1]["timestamp"] - pieces[0]["timestamp"][0]) / 86_400
                    chunk.refuse_first(days > MAX_SPAN_DAYS, "timestamp", _TOO_FAR)
                    other_headings.update(chunk.other_headings[: len(COLUMNS) * 5 - len(other_headings)])
    except pa.ArrowException as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not pieces:
        return {"timestamp": np.empty(0)}
    columns = _joined(pieces)
    refuse_spreadsheet_days(path, columns["timestamp"])
    for warning in near_misses(path, other_headings, columns):
        logging.getLogger(__name__).warning("%s", warning)
    return columns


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


def _chunks(path: Path, stream: BufferedReader) -> Iterator[CellBlock]:
    if stream.peek().startswith(PARQUET_MAGIC):
        yield from read_parquet(path, stream)
        return
    if stream.peek().startswith(ARCHIVE_MAGICS):
        raise UsageError(f"{path} is a workbook or an archive; unpack it, or save it as CSV")
    named_json = not {".jsonl", ".ndjson", ".json"}.isdisjoint(path.suffixes)
    file = TextFile(path, stream)
    start = _COMMENTS.sub("", file.start(), count=1)
    is_json = re.match(r"\[?\s*\{", start) or (named_json and start[:1] in ("", "["))
    yield from read_jsonl(file) if is_json else read_csv(file)


def _joined(pieces: list[Columns]) -> Columns:
    """Empties `pieces`, a column at a time."""
    blanks = [Requests.from_columns({"timestamp": piece["timestamp"]}) for piece in pieces]
    return {
        name: np.concatenate(
            [p.pop(name, getattr(blank, name)) for p, blank in zip(pieces, blanks, strict=True)]
        )
        for name in sorted(set().union(*pieces))
    }


def near_misses(path: Path, headings: Collection[str], found: Collection[str]) -> Iterator[str]:
    """Warnings, since a misnamed column would leave its signal unjudged without a word."""
    absent = {squash(name): name for name in COLUMNS if name not in found and not name.startswith(OWN_PREFIX)}
    for heading in sorted(headings):
        for guess in difflib.get_close_matches(squash(heading), absent, n=1, cutoff=0.8):
            yield f"{path}: column {heading!r} is not read; is it `{absent[guess]}`? Mind the unit."
