"""Splits a JSON Lines log into cells. Keys may differ from line to line."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from alh.errors import UsageError
from alh.store.columns import COLUMNS, Chunk, Kind, column_named
from alh.store.text_file import TextFile

_Row = dict[str, Any]


def read_jsonl(file: TextFile) -> Iterator[Chunk]:
    decoder = msgspec.json.Decoder(_Row)
    for lines, block in file.blocks():
        try:
            rows = decoder.decode_lines(block)
        except (msgspec.DecodeError, RecursionError):
            rows = []
        places, rows = (lines, rows) if len(rows) == len(lines) else _decode_each(file.path, lines, block)
        keys = {key: column_named(key) for key in dict.fromkeys(chain.from_iterable(rows))}
        values: dict[str, list[Any]] = {}
        for key, name in keys.items():
            if name in values:
                _fill_in(values[name], [row.get(key) for row in rows], name, file.path, places)
            elif name:
                values[name] = [row.get(key) for row in rows]
        cells = {name: _array(name, column) for name, column in values.items()}
        yield Chunk(file.path, cells, places, other_headings=[key for key, name in keys.items() if not name])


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


def as_text(value: object) -> str | None:
    if value is None or value in ([], {}):
        return None
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeError, RecursionError):
        return "(unreadable)"
