"""Turns decoded JSON objects into cells. Keys may be nested, and may differ from row to row."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from alh.errors import UsageError
from alh.logs.cells import as_text
from alh.logs.columns import KINDS, NULL_WORDS, CellBlock, Kind
from alh.logs.names import NESTED, Names

Row = dict[str, Any]

_DEEPEST = 6
_USERS_OWN = ("messages", "tools", "response_format")  # whose keys say nothing of the server


def block_of(path: Path, places: Sequence[int], rows: Sequence[Row], names: Names) -> CellBlock:
    names.recognise(set().union(*rows))
    rows = [_flatten(row, "", names, {}) for row in rows]
    columns: dict[str, list[Any]] = {}
    headings: dict[str, str] = {}
    others = []
    for key in sorted(set().union(*rows), key=lambda key: (names.rank(key), key)):
        if not (name := names(key)) or name.startswith(NESTED):
            others.append(key)
        elif name not in columns:
            columns[name], headings[name] = list(map(dict.get, rows, repeat(key))), key
        else:
            is_respelt = names.rank(key) == names.rank(headings[name]) and "." not in key
            for row, value in enumerate(map(dict.get, rows, repeat(key))):
                if columns[name][row] is None:
                    columns[name][row] = value
                elif value is not None and is_respelt:
                    raise UsageError(f"{path}, line {places[row]}: two keys are both `{name}`; remove one")
    cells = {name: _array(name, column) for name, column in columns.items()}
    return CellBlock(path, cells, places, other_headings=others, headings=headings)


def unpacked(chunk: CellBlock, names: Names) -> CellBlock:
    """With the columns that hold whole objects, as a database's export has them, taken apart."""
    nested = {
        chunk.headings[n]: cells.to_pylist() for n, cells in chunk.cells.items() if n.startswith(NESTED)
    }
    if not nested:
        return chunk
    rows = [dict(zip(nested, values, strict=True)) for values in zip(*nested.values(), strict=True)]
    inner = block_of(chunk.path, chunk.places, rows, names)
    outer = {
        name: cells
        for name, cells in chunk.cells.items()
        if not name.startswith(NESTED)
        and (name not in inner.cells or names.rank(chunk.headings[name]) < names.rank(inner.headings[name]))
    }
    return replace(
        chunk,
        cells={**inner.cells, **outer},
        headings={**inner.headings, **{name: chunk.headings[name] for name in outer}},
        other_headings=[*chunk.other_headings, *inner.other_headings],
    )


def _flatten(row: Row, prefix: str, names: Names, flat: Row) -> Row:
    """Leaves out nulls. Of a list of objects, such as `choices`, it takes the first."""
    for key, value in row.items():
        name = names(path := prefix + key)
        if name and not name.startswith(NESTED):
            if value is not None or name == "error":
                flat[path] = value
            continue
        if name and isinstance(value, str):
            value = _decoded(value)
        if type(value) is list and value and type(value[0]) is dict:
            value = {"0": value[0]}
        if type(value) is not dict:
            if value is not None:
                flat[path] = value
        elif path.count(".") < _DEEPEST and key not in _USERS_OWN:
            _flatten(value, path + ".", names, flat)
    return flat


def _decoded(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None if text.strip().lower() in NULL_WORDS else text


def _array(name: str, values: list[Any]) -> pa.Array:
    if KINDS[name] is not Kind.TEXT:
        with suppress(msgspec.ValidationError):  # Arrow alone would read `true` among numbers as 1
            return pa.array(msgspec.convert(values, list[float | None]), pa.float64())
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeError):
        return pa.array(map(as_text, values), pa.string())
