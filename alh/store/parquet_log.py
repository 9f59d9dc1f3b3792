"""Splits a Parquet log into cells."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from alh.errors import UsageError
from alh.store.columns import COLUMNS, Chunk, Kind, column_named, locate_columns
from alh.store.jsonl_log import as_text

_CHUNK_ROWS = 65_536


def read_parquet(path: Path, stream: IO[bytes]) -> Iterator[Chunk]:
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
    headings = file.schema_arrow.names
    positions = locate_columns(headings, str(path))
    if "timestamp" not in positions:
        raise UsageError(f"{path} has no `timestamp` column, only {', '.join(headings)!r:.200}")
    others = [heading for heading in headings if not column_named(heading)]
    rows_read = 0
    for batch in file.iter_batches(
        _CHUNK_ROWS, columns=[headings[i] for i in positions.values()], use_threads=False
    ):
        cells = {name: _plain(name, batch.column(headings[i])) for name, i in positions.items()}
        yield Chunk(path, cells, range(rows_read + 1, rows_read + len(batch) + 1), "row", others)
        rows_read += len(batch)


def _plain(name: str, cells: pa.Array) -> pa.Array:
    """Arrow has many types for text, and one for lengths of time."""
    if cells.null_count == len(cells):
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_duration(cells.type) and COLUMNS[name] is Kind.SECONDS:
        return pyarrow.compute.divide(cells.cast(pa.duration("ns")).cast(pa.int64()), 1e9)
    if pa.types.is_nested(cells.type):
        return pa.array(map(as_text, cells.to_pylist()), pa.string())
    if COLUMNS[name] in (Kind.TEXT, Kind.FLAG) or "string" in str(cells.type) or "binary" in str(cells.type):
        return cells.cast(pa.string())
    return cells
