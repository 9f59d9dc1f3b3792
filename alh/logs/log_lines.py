"""Reads some lines of a live request log. A bad line is left out and explained, since a monitor has to go on."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.cells import CellReader
from alh.logs.columns import OWN_PREFIX
from alh.logs.csv_file import read_csv
from alh.logs.follow import Block
from alh.logs.json_rows import unpacked
from alh.logs.jsonl_log import read_jsonl
from alh.logs.names import Names
from alh.logs.unread import Unread
from alh.model.records import RequestRecord

_HOPELESS_LINES = 50


@dataclass
class Rows:
    records: list[RequestRecord] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # one for each line that was left out


def read_rows(
    path: Path, block: Block, is_first: bool, names: Names | None = None, unread: Unread | None = None
) -> Rows:
    """Raises `UsageError` if the first lines ever read show that this is no request log."""
    rows, names = Rows(), names or Names()
    unread = unread or Unread(path, names)

    def take(lines: Sequence[bytes], lines_before: int) -> None:
        try:
            rows.records += list(
                _records(_file(path, block.header, lines, lines_before), block, names, unread)
            )
        except UsageError as problem:
            if half := len(lines) // 2:
                take(lines[:half], lines_before)
                take(lines[half:], lines_before + half)
                return
            rows.problems.append(str(problem))
            if is_first and not rows.records and len(rows.problems) == _HOPELESS_LINES:
                raise UsageError(f"this is not a request log: {rows.problems[0]}") from None

    if block.lines:
        take(block.lines, block.lines_before)
    return rows


def _file(path: Path, header: bytes | None, lines: Sequence[bytes], lines_before: int) -> TextFile:
    # The encoding is not guessed from these lines: one that a crash left zeros in would pass for UTF-16.
    file = TextFile(path, io.BufferedReader(io.BytesIO(b"".join([header or b"", *lines]))), "utf-8-sig")
    file.lines_read = lines_before - bool(header)
    return file


def _records(file: TextFile, block: Block, names: Names, unread: Unread) -> Iterator[RequestRecord]:
    cells = CellReader()
    for chunk in read_csv(file, names) if block.header else read_jsonl(file, names):
        if chunk.places:
            whole = unpacked(replace(chunk, shows_words=False), names)
            unread.add(whole, read := cells.read(whole), cells.unclear_status)
            columns = {name.removeprefix(OWN_PREFIX): column.tolist() for name, column in read.items()}
            for values in zip(*columns.values(), strict=True):
                known = {
                    name: int(value) if isinstance(value, float) and value.is_integer() else value
                    for name, value in zip(columns, values, strict=True)
                    if not (isinstance(value, float) and math.isnan(value))
                }
                yield msgspec.convert(known, RequestRecord, strict=False)
