"""Splits a JSON Lines log into cells. Keys may differ from line to line.

Arrow splits a block whose lines all look like its first. Any other block is decoded in Python, which is slower.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.cells import plain_cells
from alh.logs.columns import COLUMNS, KINDS, CellBlock, Kind
from alh.logs.json_rows import block_of
from alh.logs.names import Names, locate_columns


def read_jsonl(file: TextFile, names: Names) -> Iterator[CellBlock]:
    for lines, block in file.blocks():
        yield _split_like_rows(file.path, lines, block, names) or _split_any_rows(
            file.path, lines, block, names
        )


def _split_like_rows(path: Path, lines: range, block: str, names: Names) -> CellBlock | None:
    try:
        first = msgspec.json.decode(block.partition("\n")[0], type=dict)
        positions = locate_columns(first, str(path), names)
        keys = list(first)
        others = [key for position, key in enumerate(keys) if position not in positions.values()]
        if any(map(names, others)) or not KINDS.keys() >= positions.keys():
            return None
        headings = {name: keys[position] for name, position in positions.items()}
        # Most lines may lack `error`.
        absent = {name: name for name in COLUMNS if name not in positions and names(name) == name}
        examples = first | dict.fromkeys(absent)
        schema = pa.schema([(key, _arrow_type(names(key), value)) for key, value in examples.items()])
        table = pyarrow.json.read_json(
            pa.py_buffer(block.encode()),
            pyarrow.json.ReadOptions(use_threads=False, block_size=4 * len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (msgspec.DecodeError, RecursionError, UsageError, pa.ArrowException):
        return None
    if len(table) != len(lines):
        return None
    headings |= {name: name for name in absent if table[name].null_count < len(table)}
    cells = {name: plain_cells(name, table[key].combine_chunks()) for name, key in headings.items()}
    others = [key for key in others if table[key].null_count < len(table)]
    return CellBlock(path, cells, lines, other_headings=others, headings=headings)


def _arrow_type(name: str | None, example: object) -> pa.DataType:
    kind = KINDS[name] if name else Kind.TEXT
    if example is None:
        example = [] if name == "acceptance_histogram" else {Kind.TEXT: "", Kind.FLAG: True}.get(kind)
    whole = pa.int64() if kind is Kind.TEXT else pa.float64()
    types = {list: pa.list_(pa.int64()), bool: pa.bool_(), str: pa.string(), int: whole}
    return types.get(type(example), pa.string() if name and kind is Kind.TEXT else pa.float64())


def _split_any_rows(path: Path, lines: range, block: str, names: Names) -> CellBlock:
    try:
        rows = msgspec.json.Decoder(dict).decode_lines(block)
    except (msgspec.DecodeError, RecursionError):
        rows = []
    places, rows = (lines, rows) if len(rows) == len(lines) else _decode_each(path, lines, block)
    return block_of(path, places, rows, names)


def _decode_each(path: Path, lines: range, block: str) -> tuple[list[int], list[dict[str, Any]]]:
    """The standard library is slower, but accepts the NaN that it also writes."""
    places, rows = [], []
    for line, text in zip(lines, io.StringIO(block, newline=""), strict=True):
        if not text.strip(" \t\r\n\x1a") or text.startswith(("#", "//", "```")):
            continue
        if not text.lstrip().startswith("{"):
            raise UsageError(f"{path}, line {line}, column 1: each line must hold one JSON object")
        try:
            rows.append(json.loads(text, parse_constant=lambda word: None if word == "NaN" else word))
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}); each line must hold one whole object"
            raise UsageError(f"{path}, line {line}, column {error.pos + 1}: {problem}") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}, line {line}: a value is too deeply nested or too long") from None
        places.append(line)
    return places, rows
