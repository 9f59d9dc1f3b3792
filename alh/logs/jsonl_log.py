"""Splits a JSON Lines log into cells. Keys may differ from line to line.

Arrow splits a block whose lines all look like its first. Any other block is decoded in Python, which is slower.
"""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.cells import as_text, plain_cells
from alh.logs.columns import COLUMNS, CellBlock, Kind, column_named, locate_columns


def read_jsonl(file: TextFile) -> Iterator[CellBlock]:
    for lines, block in file.blocks():
        yield _split_like_rows(file.path, lines, block) or _split_any_rows(file.path, lines, block)


def _split_like_rows(path: Path, lines: range, block: str) -> CellBlock | None:
    try:
        first = msgspec.json.decode(block.partition("\n")[0], type=dict)
        first |= dict.fromkeys(COLUMNS.keys() - map(column_named, first))  # most lines may lack `error`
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
    if example is None:
        example = [] if name == "acceptance_histogram" else {Kind.TEXT: "", Kind.FLAG: True}.get(kind)
    whole = pa.int64() if kind is Kind.TEXT else pa.float64()
    types = {list: pa.list_(pa.int64()), bool: pa.bool_(), str: pa.string(), int: whole}
    return types.get(type(example), pa.string() if name and kind is Kind.TEXT else pa.float64())


def _split_any_rows(path: Path, lines: range, block: str) -> CellBlock:
    try:
        rows = msgspec.json.Decoder(dict).decode_lines(block)
    except (msgspec.DecodeError, RecursionError):
        rows = []
    places, rows = (lines, rows) if len(rows) == len(lines) else _decode_each(path, lines, block)
    keys = {key: column_named(key) for key in sorted(set().union(*rows))}
    columns: dict[str, list[Any]] = {}
    for key, name in keys.items():
        if name in columns:  # in another spelling
            for row, value in enumerate(map(dict.get, rows, repeat(key))):
                if columns[name][row] is None:
                    columns[name][row] = value
                elif value is not None:
                    raise UsageError(f"{path}, line {places[row]}: two keys are both `{name}`; remove one")
        elif name:
            columns[name] = list(map(dict.get, rows, repeat(key)))
    cells = {name: _array(name, column) for name, column in columns.items()}
    return CellBlock(path, cells, places, other_headings=[key for key in keys if not keys[key]])


def _decode_each(path: Path, lines: range, block: str) -> tuple[list[int], list[dict[str, Any]]]:
    """The standard library is slower, but accepts the NaN that it also writes."""
    places, rows = [], []
    for line, text in zip(lines, io.StringIO(block, newline=""), strict=True):
        if not text.strip(" \t\r\n\x1a") or text.startswith(("#", "//", "```")):
            continue
        if not text.lstrip().startswith("{"):
            advice = ", not an array; `jq -c '.[]'` converts one" if text.lstrip().startswith("[") else ""
            raise UsageError(f"{path}, line {line}, column 1: each line must hold one JSON object{advice}")
        try:
            rows.append(json.loads(text, parse_constant=lambda word: None if word == "NaN" else word))
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}); each line must hold one whole object"
            raise UsageError(f"{path}, line {line}, column {error.pos + 1}: {problem}") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}, line {line}: a value is too deeply nested or too long") from None
        places.append(line)
    return places, rows


def _array(name: str, values: list[Any]) -> pa.Array:
    if COLUMNS[name] is not Kind.TEXT:
        with suppress(msgspec.ValidationError):  # Arrow alone would read `true` among numbers as 1
            return pa.array(msgspec.convert(values, list[float | None]), pa.float64())
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeError):
        return pa.array(map(as_text, values), pa.string())
