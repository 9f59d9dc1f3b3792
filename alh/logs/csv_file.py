"""Splits a CSV file into cells.

Arrow splits a block whose lines are all plain rows. Any other block goes through `csv`, which is slower but
knows each row's line, and there blank rows, comments and repeated headers are dropped.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from alh.errors import UsageError
from alh.files.text import MAX_LINE_CHARS, TextFile
from alh.logs.columns import CellBlock, Naming, column_named, locate_columns

MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t|"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0_]+[!?]|#N/A|###+")  # like #VALUE!, which is no comment
_NAMES = re.compile(rf'[\w."{_SEPARATORS}]+', re.ASCII)  # unlike a sentence, which may be a prompt
_PADDED_QUOTE = re.compile(rf'" +(?=[{_SEPARATORS}\r\n]|$)')


@dataclass(frozen=True)
class _Header:
    separator: str
    headings: list[str]
    positions: dict[str, int]

    def time_in(self, row: list[str]) -> str:
        position = self.positions["timestamp"]
        return row[position] if position < len(row) else ""

    def missing_from(self, row: list[str]) -> list[str]:
        """Some programs leave out the empty cells at the end of a row, and `error` is usually empty."""
        return [self.headings[i] for name, i in self.positions.items() if i >= len(row) and name != "error"]


def read_csv(file: TextFile, named: Naming = column_named) -> Iterator[CellBlock]:
    csv.field_size_limit(max(MAX_LINE_CHARS, csv.field_size_limit()))
    header = _find_header(file, named)
    others = [heading for heading in header.headings if heading.strip() and not named(heading)]
    headings = {name: header.headings[position].strip() for name, position in header.positions.items()}
    for lines, block in file.blocks():
        cells = _split_plain_rows(header, block, len(lines))
        places, cells = (lines, cells) if cells else _split_any_rows(header, block, lines, file, named)
        yield CellBlock(
            file.path, cells, places, other_headings=others, separator=header.separator, headings=headings
        )


def _find_header(file: TextFile, named: Naming) -> _Header:
    first_line, lone_heading = "", None
    for line in islice(file.lines(), MAX_TITLE_LINES + 1):
        first_line = first_line or line.strip()
        for separator in _SEPARATORS:
            headings = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if "timestamp" in map(named, headings):
                positions = locate_columns(headings, f"{file.path}, line {file.lines_read}", named)
                if len(headings) > 1:
                    return _Header(separator, headings, positions)
                lone_heading = _Header(";", headings, positions)  # so that a comma can be a decimal mark
        if lone_heading:
            return lone_heading
    if not first_line:
        raise UsageError(f"{file.path} is empty")
    raise UsageError(
        f"{file.path} has no header row with a `timestamp` column in its first {MAX_TITLE_LINES} lines"
        + (f"; it begins {first_line[:100]!r}" if _NAMES.fullmatch(first_line[:100]) else "")
    )


def _split_plain_rows(header: _Header, block: str, line_count: int) -> dict[str, pa.Array] | None:
    if block.count('"') % 2 or ' "' in block or block.startswith("#") or "\n#" in block:
        return None
    names = [str(position) for position in range(len(header.headings))]
    wanted = [names[position] for position in header.positions.values()]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * len(block) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    cells = {
        name: column.combine_chunks() for name, column in zip(header.positions, table.columns, strict=True)
    }
    timed = pyarrow.compute.match_substring_regex(cells["timestamp"], r"\d").true_count
    return cells if timed == len(table) == line_count else None


def _split_any_rows(
    header: _Header, block: str, lines: range, file: TextFile, named: Naming
) -> tuple[list[int], dict[str, pa.Array]]:
    # A quoted cell may run on past the block, so the reader may take further lines from the file.
    source = chain(io.StringIO(block, newline=""), file.lines(), ["\n"])
    row_lines: list[str] = []
    reader = csv.reader(_noted(source, row_lines), delimiter=header.separator, skipinitialspace=True)
    places, rows = [], []
    while (line := lines.start + reader.line_num) < lines.stop:
        try:
            row_lines.clear()
            row = next(reader)
            if len(row_lines) > 1:
                _check_quotes(row_lines, header.separator)
        except csv.Error:
            raise UsageError(f"{file.path}, line {line}: a quote opens here and is never closed") from None
        if _holds_a_request(header, row):
            if len(row) != len(header.headings):
                row = _fit(header, row, f"{file.path}, line {line}")
            places.append(line)
            rows.append(row)
        elif len(row) > 1 and _is_header(header, row):
            _refuse_other_columns(header, row, f"{file.path}, line {line}", named)
    return places, {
        name: pa.array([row[position] or None for row in rows], pa.string())
        for name, position in header.positions.items()
    }


def _noted(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _check_quotes(row_lines: list[str], separator: str) -> None:
    """Unless it is strict, `csv` lets any later quote end a cell that was left open, with the rows between in it."""
    unpadded = (_PADDED_QUOTE.sub('"', line) for line in row_lines)
    next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))


def _holds_a_request(header: _Header, row: list[str]) -> bool:
    time = header.time_in(row)
    if re.match(r"[^#]*\d", time) and (len(row) == len(header.headings) or not header.missing_from(row)):
        return True
    if row and _SPREADSHEET_ERROR.fullmatch(row[0]) and "".join(row[1:]).strip():
        return True
    is_blank = not "".join(row).strip(" \t\xa0\x1a")
    return not (is_blank or row[0].startswith("#") or _is_header(header, row))


def _is_header(header: _Header, row: list[str]) -> bool:
    return column_named(header.time_in(row)) == "timestamp"


def _refuse_other_columns(header: _Header, headings: list[str], where: str, named: Naming) -> None:
    if locate_columns(headings, where, named) != header.positions:
        raise UsageError(
            f"{where}: this header has other columns than the first, or another order; split the file here"
        )


def _fit(header: _Header, row: list[str], where: str) -> list[str]:
    """Some programs end each row with a separator."""
    width = len(header.headings)
    # An unquoted decimal comma pushes its digits into an empty `error`, and looks like a closing separator.
    spilled = len(row) > width and header.positions.get("error") == width - 1 and row[width - 1].isdigit()
    if spilled or "".join(row[width:]).strip():
        raise UsageError(
            f"{where}, column {width + 1}: the row has {len(row)} cells and the header {width}; "
            f"put quotes around cells that contain {header.separator!r}"
        )
    if missing := header.missing_from(row):
        raise UsageError(
            f"{where}, column `{missing[0].strip()}`: the row ends after {len(row)} of {width} cells; "
            "complete it or remove it"
        )
    return row + [""] * (width - len(row))
