"""Azure's and BurstGPT's CSV: a time and two lengths for each request, and nothing about prefixes."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType

import numpy as np

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.cells import CellReader
from alh.logs.columns import squash
from alh.logs.csv_file import Header, read_csv
from alh.logs.times import refuse_spreadsheet_days
from alh.workload.traces.rows import MAX_TOKENS, Outline

_COLUMNS: Mapping[str, str] = MappingProxyType(
    {
        "timestamp": "timestamp",
        "contexttokens": "prompt_tokens",
        "generatedtokens": "output_tokens",
        "requesttokens": "prompt_tokens",
        "responsetokens": "output_tokens",
        "logtype": "prompt_type",
    }
)
_LENGTHS = ("prompt_tokens", "output_tokens")


def table_format(start: str) -> str | None:
    """From a header among the first lines."""
    for header in filter(None, map(Header.parse, start.splitlines())):
        for name, heading in (("azure", "contexttokens"), ("burstgpt", "requesttokens")):
            if heading in map(squash, header.headings):
                return name
    return None


def read_table(file: TextFile) -> Iterator[Outline]:
    cells = CellReader()
    for number, chunk in enumerate(read_csv(file, lambda heading: _COLUMNS.get(squash(heading)))):
        if not chunk.cells.keys() >= set(_LENGTHS):
            raise UsageError(
                f"{file.path} needs the columns ContextTokens and GeneratedTokens, "
                "or Request tokens and Response tokens"
            )
        if not chunk.places:
            continue
        columns = cells.read(chunk)
        if number == 0:
            refuse_spreadsheet_days(file.path, columns["timestamp"])
        for name in _LENGTHS:
            is_length = columns.get(name, np.array([np.nan])) <= MAX_TOKENS
            chunk.refuse_first(~is_length, name, f"is not a whole number of tokens up to {MAX_TOKENS:,}")
        labels = chunk.cells["prompt_type"].to_pylist() if "prompt_type" in chunk.cells else None
        for row, line in enumerate(chunk.places):
            yield Outline(
                line=line,
                time_s=float(columns["timestamp"][row]),
                input_tokens=int(columns["prompt_tokens"][row]),
                output_tokens=int(columns["output_tokens"][row]),
                label=labels[row] if labels else None,
            )
