"""Brings the many types of JSON and Parquet down to the numbers, times and text that `cells` reads."""

import msgspec
import pyarrow as pa
import pyarrow.compute

from alh.logs.columns import COLUMNS, Kind


def plain_cells(name: str, cells: pa.Array) -> pa.Array:
    if cells.null_count == len(cells):
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_duration(cells.type) and COLUMNS[name] is Kind.SECONDS:
        return pyarrow.compute.divide(cells.cast(pa.duration("ns")).cast(pa.int64()), 1e9)
    if (
        pa.types.is_list(cells.type)
        and pa.types.is_integer(cells.type.value_type)
        and COLUMNS[name] is Kind.TEXT
    ):
        return pyarrow.compute.binary_join(cells.cast(pa.list_(pa.string())), " ")
    if pa.types.is_nested(cells.type):
        return pa.array(map(as_text, cells.to_pylist()), pa.string())
    if COLUMNS[name] in (Kind.TEXT, Kind.FLAG) or "string" in str(cells.type) or "binary" in str(cells.type):
        return cells.cast(pa.string())
    return cells


def as_text(value: object) -> str | None:
    if value is None or value in ([], {}):
        return None
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeError, RecursionError):
        return "(unreadable)"
