"""Reads one pass of a file by its format. Times stay in the file's own unit and order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.files.text import TextFile, opened
from alh.workload.traces.formats.aiperf import AiperfReader, InputsRow
from alh.workload.traces.formats.datasets import read_dataset_row
from alh.workload.traces.formats.folder import read_folder
from alh.workload.traces.formats.length_tables import read_table
from alh.workload.traces.formats.mooncake import BailianRow, MooncakeRow
from alh.workload.traces.formats.openai import BatchRow, read_body
from alh.workload.traces.formats.questions import QuestionRow, SpeedBenchRow
from alh.workload.traces.formats.reading import Fields, Reading
from alh.workload.traces.formats.recognise import Format, read_rows
from alh.workload.traces.formats.sharegpt import ShareGptRow
from alh.workload.traces.rows import Outline, Row

_parse = partial(msgspec.convert, strict=False)


def read_file(path: Path, found: Format, reading: Reading) -> Iterator[Row]:
    if found.name == "folder":
        yield from reading.counted(read_folder(path))
    elif found.container is None:
        with opened(path) as stream:
            yield from reading.counted(read_table(TextFile(path, stream)))
    else:
        read = _row_reader(found.name, reading)
        for line, fields in reading.counted(read_rows(path, found.container)):
            try:
                for row in read(fields):
                    if isinstance(row, Outline):
                        row = _in_blocks(row, reading.settings.block_tokens or row.block_tokens)
                    yield replace(row, line=line)
            except ValueError as error:  # msgspec's name the field, and never quote its value
                problem = str(error).replace(" - at `$.", ", at `")
                place = "row" if found.container == "parquet" else "line"
                raise UsageError(f"{path}, {place} {line} (read as {found.name}): {problem}") from None


def _row_reader(name: str, reading: Reading) -> Callable[[Fields], Iterable[Row]]:
    literal = reading.settings.literal
    match name:
        case "mooncake":
            return lambda fields: _parse(fields, MooncakeRow).requests()
        case "bailian":
            return lambda fields: _parse(fields, BailianRow).requests()
        case "sharegpt":
            return lambda fields: _parse(fields, ShareGptRow).requests(with_tools=not literal)
        case "spec-bench":
            return lambda fields: _parse(fields, QuestionRow).requests()
        case "speed-bench":
            return lambda fields: _parse(fields, SpeedBenchRow).requests()
        case "openai-batch":
            return lambda fields: _parse(fields, BatchRow).requests()
        case "aiperf-inputs":
            return lambda fields: _parse(fields, InputsRow).requests()
        case "aiperf":
            return AiperfReader(reading).requests
        case "openai-chat" if literal:
            return lambda fields: [read_body(fields)]
    return partial(read_dataset_row, reading=reading, as_chat=name != "openai-chat")


def _in_blocks(row: Outline, block_tokens: int) -> Outline:
    blocks = len(row.block_ids or ())
    if blocks and abs(blocks - row.input_tokens / block_tokens) > 1:
        raise ValueError(
            f"{blocks:,} `hash_ids` do not fit {row.input_tokens:,} tokens in blocks of {block_tokens}; "
            "for another size, set `trace.block_tokens` in a workload file"
        )
    return row if block_tokens == row.block_tokens else replace(row, block_tokens=block_tokens)
