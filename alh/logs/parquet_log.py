"""Splits a Parquet log into cells."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow.parquet

from alh.errors import UsageError
from alh.logs.cells import plain_cells
from alh.logs.columns import CellBlock, column_named, locate_columns

_CHUNK_ROWS = 65_536


def read_parquet(path: Path, stream: IO[bytes]) -> Iterator[CellBlock]:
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
        cells = {name: plain_cells(name, batch.column(headings[i])) for name, i in positions.items()}
        yield CellBlock(path, cells, range(rows_read + 1, rows_read + len(batch) + 1), "row", others)
        rows_read += len(batch)
