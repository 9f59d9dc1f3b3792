"""Prompts in a CSV file, in Parquet, or one to a line of text. Each row comes with its line."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from itertools import count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from alh.errors import UsageError
from alh.files.text import MAX_LINE_CHARS, TextFile
from alh.workload.traces.formats import datasets
from alh.workload.traces.formats.openai import LABELS
from alh.workload.traces.formats.reading import Fields
from alh.workload.traces.formats.request_fields import NUMBER_FIELDS

_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_PROMPTS = frozenset(datasets.MESSAGES + datasets.TEXTS + datasets.VAGUE_TEXTS)
_KNOWN = _PROMPTS.union(datasets.SYSTEMS, datasets.LENGTHS, datasets.TIMES, LABELS, NUMBER_FIELDS)
_NUMBER = re.compile(r"[-+]?\d*(\.\d+|,\d\d?|\d)([eE][-+]?\d\d?)?")  # 1,200 could be either
_PARQUET_ROWS = 64


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]

    @property
    def known(self) -> int:
        return sum(datasets.TURN_SUFFIX.sub("", name) in _KNOWN for name in self.names)


def find_header(start: str) -> Header | None:
    """Of the first lines that name a prompt's column, the one that names most, since a title may say "Prompts"."""
    headers = [
        Header(line, separator if len(names) > 1 else _NO_SEPARATOR, names)
        for line, text in enumerate(re.split(r"\r\n?|\n", start)[:_TITLE_LINES], 1)
        for separator in _SEPARATORS
        if (
            names := list(
                map(_name, next(csv.reader([text], delimiter=separator, skipinitialspace=True), []))
            )
        )
        if any(datasets.TURN_SUFFIX.sub("", name) in _PROMPTS for name in names)
    ]
    return max(headers, key=lambda header: (header.known, len(header.names)), default=None)


def _name(heading: str) -> str:
    """`System Prompt`, `systemPrompt` and `system_prompt` are one heading."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading))).lower()


def read_csv_rows(file: TextFile) -> Iterator[tuple[int, Fields]]:
    header = find_header(file.start())
    assert header
    if repeated := next(
        (name for name in header.names if name in _KNOWN and header.names.count(name) > 1), None
    ):
        raise UsageError(
            f"{file.path}, line {header.line}: two columns are `{repeated}`; remove or rename one"
        )
    csv.field_size_limit(max(MAX_LINE_CHARS, csv.field_size_limit()))
    lines = (re.sub(r"\r\n?$", "\n", line) for line in islice(file.lines(), header.line, None))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if fields := _fields([cell.strip() for cell in cells], header):
                yield line, fields
            line = header.line + reader.line_num + 1
    except csv.Error:
        problem = "a quote opens here and is not closed at a cell's end; the file may have been cut short"
        raise UsageError(f"{file.path}, line {line}: {problem}") from None
    except ValueError as problem:
        raise UsageError(f"{file.path}, line {line}: {problem}") from None


def _fields(cells: list[str], header: Header) -> Fields | None:
    """None for a blank row, a comment or a repeated header."""
    names = header.names
    width = max(place for place, name in enumerate(names, 1) if name)
    if not "".join(cells).strip("\x1a") or (len(cells[0]) < 100 and list(map(_name, cells)) == names):
        return None
    if len(cells) < width:
        if cells[0].startswith(("#", "```")):
            return None
        raise ValueError(f"the row ends after {len(cells)} of {width} cells; complete it or remove it")
    if any(cells[width:]):
        raise ValueError(
            f"the row has {len(cells)} cells and the header {width}; "
            f"put quotes around cells that contain {header.separator!r}"
        )
    return {name: _value(name, cell) for name, cell in zip(names, cells, strict=False)}


def _value(name: str, cell: str) -> object:
    """The server takes these as they are sent, so they must not stay text."""
    if cell.lower() in ("true", "false") and name not in _KNOWN:
        return cell.lower() == "true"
    is_length = datasets.TURN_SUFFIX.sub("", name) in (
        *datasets.LENGTHS,
        "max_tokens",
        "max_completion_tokens",
    )
    if not cell or not (is_length or name in NUMBER_FIELDS):
        return cell
    if not _NUMBER.fullmatch(cell) or (is_length and re.search(r"\.\d{3}$", cell)):
        raise ValueError(f"`{name}` is not a plain number; write it like 1200 or 0.7")
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else number


def read_lines(file: TextFile) -> Iterator[tuple[int, Fields]]:
    for line, text in enumerate(file.lines(), 1):
        if "\0" in text:
            raise UsageError(f"{file.path} is not text; save the prompts as UTF-8")
        if prompt := text.strip().strip("\x1a"):
            yield line, {"text": prompt}


def read_parquet_rows(path: Path, stream: BufferedReader) -> Iterator[tuple[int, Fields]]:
    try:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(_PARQUET_ROWS, use_threads=False)
        yield from zip(count(1), (row for batch in batches for row in batch.to_pylist()))
    except pa.ArrowException as error:
        raise UsageError(f"cannot read {path}: {error}") from None
