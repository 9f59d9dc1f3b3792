"""Other tools' results, as rows of a request log. Each module knows its tool's file by how it starts."""

import re
from collections.abc import Callable, Iterator

import msgspec

from alh.files.text import TextFile
from alh.logs.columns import CellBlock, Remark, column_named
from alh.logs.json_rows import Row, block_of
from alh.logs.json_stream import JsonStream
from alh.logs.names import Names
from alh.logs.results import aiperf, guidellm, spans, vllm_bench
from alh.logs.results.fields import Rows, as_struct

Reader = Callable[[TextFile], Rows]

_BLOCK_ROWS = 2000
_FIRST_KEY = re.compile(r'\s*\{\s*"timestamp"\s*:')


def reader_of(start: str) -> Reader | None:
    """For JSON that is anything but a request on each line."""
    try:
        first = msgspec.json.decode(re.split("[\r\n]", start, maxsplit=1)[0], type=dict)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        first = {}
    if "timestamp" in map(column_named, first) or _FIRST_KEY.match(start):
        return _objects if re.match(r"\{\s*\n", start) else None
    for tool in (aiperf, guidellm, vllm_bench, spans):
        if tool.START.search(start):
            reader: Reader = tool.read
            return reader
    return _objects if re.match(r"\[|\{\s*\n", start) else None


def read_results(file: TextFile, reader: Reader, names: Names) -> Iterator[CellBlock | Remark]:
    names = names if reader is _objects else Names()
    lines: list[int] = []
    rows: list[Row] = []
    for item in reader(file):
        if isinstance(item, Remark):
            yield item
            continue
        lines.append(item[0])
        rows.append(item[1])
        if len(rows) == _BLOCK_ROWS:
            yield block_of(file.path, lines, rows, names)
            lines, rows = [], []
    yield block_of(file.path, lines, rows, names)


def _objects(file: TextFile) -> Rows:
    """An array of requests, as LiteLLM's API gives it, or requests that `jq` has laid out."""
    for line, _, value in JsonStream(file).find(""):
        yield line, as_struct(value, dict, file, line)
