"""Finds a CSV file's header, and splits its rows into cells.

Arrow splits a block whose lines are all plain rows. Any other block goes through `csv`, which is slower but
knows each row's line, and there blank rows, comments and repeated headers are dropped.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, tee

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from alh.errors import UsageError
from alh.files.text import MAX_LINE_CHARS, TextFile
from alh.logs.columns import CellBlock, Naming, column_named
from alh.logs.names import locate_columns, rank_of

MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t|"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0_]+[!?]|#N/A|###+")  # like #VALUE!, which is no comment
_NAMES = re.compile(rf'[\w."{_SEPARATORS}]+', re.ASCII)  # unlike a sentence, which may be a prompt
_PADDED_QUOTE = re.compile(rf'" +(?=[{_SEPARATORS}\r\n]|$)')
_TIME_HEADING = re.compile(r"[\W_]*".join("timestamp"), re.IGNORECASE)
_NUMBER_CELL = re.compile(rf'(?:^|[{_SEPARATORS}])[ "]*\d')
# The first characters of OWASP's "CSV Injection" page, or padding.
_NEEDS_GUARD = re.compile(r"^'*[-=+@\uff1d\uff0b\uff0d\uff20\s]|\s\Z")


@dataclass(frozen=True)
class Header:
    separator: str
    headings: list[str]
    time_position: int

    @classmethod
    def parse(cls, line: str, named: Naming = column_named) -> "Header | None":
        """A header is a line of which a cell names the time."""
        is_plain = bool(_TIME_HEADING.search(line))
        if not is_plain and _NUMBER_CELL.search(line):
            return None
        csv.field_size_limit(max(MAX_LINE_CHARS, csv.field_size_limit()))
        lone = None
        for separator in _SEPARATORS:
            headings = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = list(map(named, headings))
            # A title may have the word "time" too, but then no other column.
            if "timestamp" in names and (is_plain or len({*names} - {None}) > 1):
                if len(headings) > 1:
                    times = [i for i, name in enumerate(names) if name == "timestamp"]
                    return cls(separator, headings, min(times, key=lambda i: rank_of(headings[i], named)))
                lone = cls(";", headings, 0)  # so that a comma can be a decimal mark
        return lone

    def replaced_by(self, line: str, named: Naming = column_named) -> "Header | None":
        """The header in a later line: not a comment, or a row, that has the word "timestamp" in another column."""
        if not (later := Header.parse(line, named)):
            return None
        in_place = (later.separator, later.time_position) == (self.separator, self.time_position)
        is_row_or_comment = _NUMBER_CELL.search(line) or line.startswith("#")
        return later if (in_place and len(later.headings) > 1) or not is_row_or_comment else None


def read_csv(file: TextFile, named: Naming = column_named) -> Iterator[CellBlock]:
    rows = _Rows(file, named)
    separator, headings = rows.header.separator, [heading.strip() for heading in rows.header.headings]
    others = [
        heading
        for position, heading in enumerate(headings)
        if heading and position not in rows.positions.values()
    ]
    known = {name: headings[position] for name, position in rows.positions.items()}
    for lines, block in file.blocks():
        cells = rows.split_plain(block, len(lines))
        places, cells = (lines, cells) if cells else rows.split_any(block, lines)
        yield CellBlock(file.path, cells, places, other_headings=others, separator=separator, headings=known)


def guard(text: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula, in a way that `unguard` undoes."""
    return f"'{text}" if _NEEDS_GUARD.search(text) else text


def unguard(cell: str) -> str:
    """The exact text that `guard` protected, and any other without its padding."""
    return cell[1:] if cell.startswith("'") and _NEEDS_GUARD.search(cell[1:]) else cell.strip()


def _find_header(file: TextFile, named: Naming) -> Header:
    first_line = ""
    for line in islice(file.lines(), MAX_TITLE_LINES + 1):
        first_line = first_line or line.strip()
        if header := Header.parse(line, named):
            return header
    if not first_line:
        raise UsageError(f"{file.path} is empty")
    raise UsageError(
        f"{file.path} has no header row with a `timestamp` column in its first {MAX_TITLE_LINES} lines"
        + (f"; it begins {first_line[:100]!r}" if _NAMES.fullmatch(first_line[:100]) else "")
        + ". If the time has another name, give --column timestamp=NAME"
    )


class _Rows:
    """Those below a file's header."""

    def __init__(self, file: TextFile, named: Naming) -> None:
        self.header = _find_header(file, named)
        self.positions = locate_columns(self.header.headings, f"{file.path}, line {file.lines_read}", named)
        self._width = len(self.header.headings)
        self._file = file
        self._named = named

    def split_plain(self, block: str, line_count: int) -> dict[str, pa.Array] | None:
        if block.count('"') % 2 or ' "' in block or block.startswith("#") or "\n#" in block:
            return None
        names = [str(position) for position in range(self._width)]
        wanted = [names[position] for position in self.positions.values()]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block.encode()),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * len(block) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.header.separator),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        cells = {name: table[str(position)].combine_chunks() for name, position in self.positions.items()}
        timed = pyarrow.compute.match_substring_regex(cells["timestamp"], r"\d").true_count
        return cells if timed == len(table) == line_count else None

    def split_any(self, block: str, lines: range) -> tuple[list[int], dict[str, pa.Array]]:
        # A quoted cell may run on past the block, so the reader may take further lines from the file.
        source, again = tee(chain(io.StringIO(block, newline=""), self._file.lines(), ["\n"]))
        split = partial(csv.reader, delimiter=self.header.separator, skipinitialspace=True)
        reader = split(source)
        places, rows = [], []
        while (line := lines.start + reader.line_num) < lines.stop:
            try:
                row = next(reader)
                texts = list(islice(again, lines.start + reader.line_num - line))
                if len(texts) > 1:  # only a strict reader notices that some later row's quote closed the cell
                    next(split((_PADDED_QUOTE.sub('"', text) for text in texts), strict=True))
            except csv.Error:
                raise UsageError(f"{self._where(line)}: a quote opens here and is never closed") from None
            if self._holds_a_request(row, texts[0], line):
                places.append(line)
                rows.append(row if len(row) == self._width else self._fitted(row, line))
        return places, {
            name: pa.array([row[position] or None for row in rows], pa.string())
            for name, position in self.positions.items()
        }

    def _holds_a_request(self, row: list[str], text: str, line: int) -> bool:
        time = "".join(row[self.header.time_position :][:1])
        if re.match(r"[^#]*\d", time) and (len(row) == self._width or not self._missing_from(row)):
            return True
        if later := self.header.replaced_by(text, self._named):
            where = self._where(line)
            if locate_columns(later.headings, where, self._named) != self.positions:
                problem = "this header has other columns than the first, or another order"
                raise UsageError(f"{where}: {problem}; split the file here")
            return False
        if row and _SPREADSHEET_ERROR.fullmatch(row[0]) and "".join(row[1:]).strip():
            return True
        return bool("".join(row).strip(" \t\xa0\x1a")) and not row[0].startswith(("#", "```"))

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """Some programs end each row with a separator."""
        width = self._width
        # An unquoted decimal comma pushes its digits into an empty `error`, and looks like a closing separator.
        spilled = len(row) > width and self.positions.get("error") == width - 1 and row[width - 1].isdigit()
        if spilled or "".join(row[width:]).strip():
            raise UsageError(
                f"{self._where(line)}, column {width + 1}: the row has {len(row)} cells and the header {width}; "
                f"put quotes around cells that contain {self.header.separator!r}"
            )
        if missing := self._missing_from(row):
            raise UsageError(
                f"{self._where(line)}, column `{self.header.headings[missing[0]].strip()}`: "
                f"the row ends after {len(row)} of {width} cells; complete it or remove it"
            )
        return row + [""] * (width - len(row))

    def _missing_from(self, row: list[str]) -> list[int]:
        """Some programs leave out the empty cells at the end of a row, and `error` is usually empty."""
        return [i for name, i in self.positions.items() if i >= len(row) and name != "error"]

    def _where(self, line: int) -> str:
        return f"{self._file.path}, line {line}"
