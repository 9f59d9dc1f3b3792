"""Splits a Parquet log into cells."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from alh.errors import UsageError
from alh.logs.cells import plain_cells
from alh.logs.columns import KINDS, CellBlock
from alh.logs.names import Names, locate_columns

_CHUNK_ROWS = 65_536


def read_parquet(path: Path, stream: IO[bytes], names: Names) -> Iterator[CellBlock]:
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
    headings = _flattened(pa.Table.from_batches([], file.schema_arrow), names).column_names
    chosen = {name: headings[i] for name, i in locate_columns(headings, str(path), names).items()}
    if "timestamp" not in chosen:
        raise UsageError(
            f"{path} has no `timestamp` column, only {', '.join(headings)!r:.200}; give --column timestamp=NAME"
        )
    others = [heading for heading in headings if heading not in chosen.values()]
    rows_read = 0
    for batch in file.iter_batches(_CHUNK_ROWS, columns=list(chosen.values()), use_threads=False):
        table = _flattened(pa.Table.from_batches([batch]), names)
        cells = {name: plain_cells(name, table[heading].combine_chunks()) for name, heading in chosen.items()}
        places = range(rows_read + 1, rows_read + len(batch) + 1)
        yield CellBlock(path, cells, places, "row", others, headings=chosen)
        rows_read += len(batch)


def _flattened(table: pa.Table, names: Names) -> pa.Table:
    """A column for each field of a struct, unless the struct is one value, as an `error` may be."""
    for place, column in enumerate(table.schema):
        if pa.types.is_struct(column.type) and names(column.name) not in KINDS:
            fields, table = table.select([place]).flatten(), table.remove_column(place)
            for name in fields.column_names:
                table = table.append_column(name, fields[name])
            return _flattened(table, names)
    return table
