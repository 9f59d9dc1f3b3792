"""Writes requests as a request log, in the format that the file's name asks for."""

import csv
import gzip
import io
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from alh.errors import UsageError
from alh.files.whole_file import whole_file
from alh.logs.columns import COLUMNS, OWN_PREFIX, SUCCESS_WORDS, Kind
from alh.logs.csv_file import guard
from alh.model.batch import Requests


def write_log(output: Path, pieces: Iterable[Requests]) -> None:
    name = output.name.lower()
    writers = {
        ".csv": _write_csv,
        ".jsonl": _write_jsonl,
        ".ndjson": _write_jsonl,
        ".parquet": _write_parquet,
    }
    if not (write := writers.get(Path(name.removesuffix(".gz")).suffix)):
        advice = "end it in .csv, .jsonl or .parquet, with .gz to zip it"
        raise UsageError(f"cannot tell a format from {output}; {advice}")
    with whole_file(output) as stream, ExitStack() as stack:
        if name.endswith(".gz"):
            stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        write(stream, map(_table, pieces))


def _table(requests: Requests) -> pa.Table:
    return pa.table(
        {name: _array(name, getattr(requests, name.removeprefix(OWN_PREFIX))) for name in COLUMNS}
    )


def _array(name: str, values: NDArray[Any]) -> pa.Array:
    if name == "acceptance_histogram":
        return pa.array(values, pa.list_(pa.int64()))
    if name == "error":
        return pa.array(map(_unmistakable, values), pa.string())
    if COLUMNS[name] is Kind.TEXT:
        return pa.array(values, pa.string())
    kind = {Kind.COUNT: pa.int64(), Kind.FLAG: pa.bool_()}.get(COLUMNS[name], pa.float64())
    return pa.array(values, mask=np.isnan(values)).cast(kind)


def _unmistakable(error: str | None) -> str | None:
    """A failure whose message is `None` must not read back as a success."""
    return f"error: {error}" if error is not None and error.strip().lower() in SUCCESS_WORDS else error


def _write_csv(stream: IO[bytes], tables: Iterable[pa.Table]) -> None:
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for table in tables:
        columns = table.to_pydict()
        for name in ("prompt_type", "error"):
            columns[name] = [cell and guard(cell) for cell in columns[name]]
        # Spaces, since a spreadsheet would read `3,0` as a number.
        columns["acceptance_histogram"] = [
            counts and f"[{' '.join(map(str, counts))}]" for counts in columns["acceptance_histogram"]
        ]
        writer.writerows(zip(*columns.values(), strict=True))
    text.detach()


def _write_jsonl(stream: IO[bytes], tables: Iterable[pa.Table]) -> None:
    for table in tables:
        stream.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))


def _write_parquet(stream: IO[bytes], tables: Iterable[pa.Table]) -> None:
    with pyarrow.parquet.ParquetWriter(stream, _table(Requests.from_records([])).schema) as writer:
        for table in tables:
            writer.write_table(table)
