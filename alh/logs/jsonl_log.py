"""Splits a JSON Lines log into cells. Keys may differ from line to line.

Arrow splits a block whose lines all look like its first. Any other block is decoded in Python.
"""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.columns import COLUMNS, CellBlock, Kind, column_named, locate_columns
from alh.logs.typed_cells import as_text, plain_cells

_Row = dict[str, Any]


def read_jsonl(file: TextFile) -> Iterator[CellBlock]:
    for lines, block in file.blocks():
        yield _split_like_rows(file.path, lines, block) or _split_any_rows(file.path, lines, block)


def _split_like_rows(path: Path, lines: range, block: str) -> CellBlock | None:
    try:
        first = msgspec.json.decode(block.partition("\n")[0], type=_Row)
        # A key such as `error` may be missing from most lines.
        first |= dict.fromkeys(COLUMNS.keys() - map(column_named, first))
        names = locate_columns(first, str(path))
        schema = pa.schema([(key, _arrow_type(column_named(key), value)) for key, value in first.items()])
        table = pyarrow.json.read_json(
            pa.py_buffer(block.encode()),
            pyarrow.json.ReadOptions(use_threads=False, block_size=4 * len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (msgspec.DecodeError, RecursionError, UsageError, pa.ArrowException):
        return None
    cells = {name: plain_cells(name, table.column(i).combine_chunks()) for name, i in names.items()}
    others = [key for key in first if not column_named(key)]
    return CellBlock(path, cells, lines, other_headings=others) if len(table) == len(lines) else None


def _arrow_type(name: str | None, example: object) -> pa.DataType:
    kind = COLUMNS[name] if name else Kind.TEXT
    if isinstance(example, list) or (example is None and name == "acceptance_histogram"):
        return pa.list_(pa.int64())
    if isinstance(example, bool) or (example is None and kind is Kind.FLAG):
        return pa.bool_()
    if isinstance(example, int) and kind is Kind.TEXT:
        return pa.int64()
    is_text = isinstance(example, str) or (kind is Kind.TEXT and (name or example is None))
    return pa.string() if is_text else pa.float64()


def _split_any_rows(path: Path, lines: range, block: str) -> CellBlock:
    try:
        rows = msgspec.json.Decoder(_Row).decode_lines(block)
    except (msgspec.DecodeError, RecursionError):
        rows = []
    places, rows = (lines, rows) if len(rows) == len(lines) else _decode_each(path, lines, block)
    keys = {key: column_named(key) for key in dict.fromkeys(chain.from_iterable(rows))}
    values: dict[str, list[Any]] = {}
    for key, name in keys.items():
        if name:
            column = list(map(dict.get, rows, repeat(key)))
            if values.setdefault(name, column) is not column:
                _fill_in(values[name], column, name, path, places)
    cells = {name: _array(name, column) for name, column in values.items()}
    return CellBlock(path, cells, places, other_headings=[key for key, name in keys.items() if not name])


def _decode_each(path: Path, lines: range, block: str) -> tuple[list[int], list[_Row]]:
    """The standard library is slower, but accepts the NaN that it also writes."""
    places, rows = [], []
    for line, text in zip(lines, io.StringIO(block, newline=""), strict=True):
        if not text.strip(" \t\r\n\x1a") or text.startswith(("#", "//")):
            continue
        if text.lstrip().startswith("["):
            advice = "not an array; `jq -c '.[]'` converts one"
            raise UsageError(f"{path}, line {line}, column 1: each line must hold one JSON object, {advice}")
        try:
            row = json.loads(text, parse_constant=lambda word: None if word == "NaN" else word)
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}); each line must hold one whole object"
            raise UsageError(f"{path}, line {line}, column {error.pos + 1}: {problem}") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}, line {line}: a value is too deeply nested or too long") from None
        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {line}, column 1: each line must hold one JSON object")
        places.append(line)
        rows.append(row)
    return places, rows


def _fill_in(values: list[Any], respelled: list[Any], name: str, path: Path, places: Sequence[int]) -> None:
    for row, value in enumerate(respelled):
        if value is not None:
            if values[row] is not None:
                raise UsageError(f"{path}, line {places[row]}: two keys are both `{name}`; remove one")
            values[row] = value


def _array(name: str, values: list[Any]) -> pa.Array:
    # Arrow would read `true` among numbers as 1.
    if COLUMNS[name] is not Kind.TEXT and set(map(type, values)) <= {int, float, type(None)}:
        try:
            return pa.array(values, pa.float64())
        except (pa.ArrowException, OverflowError):
            pass
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeError):
        return pa.array(map(as_text, values), pa.string())
