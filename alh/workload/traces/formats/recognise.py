"""Tells a trace's format from its first rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, PARQUET_MAGIC, TextFile, opened
from alh.workload.traces.formats import aiperf, datasets
from alh.workload.traces.formats.json_values import BETWEEN_ROWS, read_objects
from alh.workload.traces.formats.length_tables import table_format
from alh.workload.traces.formats.prompt_tables import (
    find_header,
    read_csv_rows,
    read_lines,
    read_parquet_rows,
)
from alh.workload.traces.formats.reading import Fields

LOG = "request-log"
_HEAD_ROWS = 200
_ONLY_AIPERF = frozenset({"delay", "extra", "text_input", "texts", "payload"})

Container = Literal["json", "csv", "text", "parquet"]


@dataclass(frozen=True)
class Format:
    name: str
    container: Container | None = None  # None where the format's reader opens the file itself
    times: Sequence[object] = ()  # the first rows' `timestamp`, as it is written
    first_row: Fields | None = None


def read_rows(path: Path, container: Container) -> Iterator[tuple[int, Fields]]:
    with opened(path) as stream:
        if container == "parquet":
            yield from read_parquet_rows(path, stream)
        else:
            read = {"json": read_objects, "csv": read_csv_rows, "text": read_lines}[container]
            yield from read(TextFile(path, stream))


def recognise(path: Path, *, literal: bool = False) -> Format:
    """Whatever is in no other format is left to the reader of request logs."""
    if path.is_dir():
        return Format("folder")
    with opened(path) as stream:
        if stream.peek().startswith(ARCHIVE_MAGICS):
            raise UsageError(f"{path} is a workbook or an archive; save it as JSON Lines or CSV")
        container: Container | None = "parquet"
        if not stream.peek().startswith(PARQUET_MAGIC):
            if not (start := TextFile(path, stream).start()).strip():
                raise UsageError(f"{path} is empty")
            container = _container(path, start)
            if container != "json" and (name := table_format(start)):
                return Format(name)
    if container is None:
        return Format(LOG)
    rows = read_rows(path, container)
    if not (first := next(rows, (0, None))[1]):
        raise UsageError(f"{path} holds no requests")
    names, times = set(first), [first.get("timestamp")]
    with suppress(UsageError):  # a bad row is refused when it is reached
        for _, row in islice(rows, _HEAD_ROWS):
            names.update(row)
            times.append(row.get("timestamp"))
    name = _row_format(first, set() if literal else names)
    if container in ("csv", "text") and name != LOG:
        name = container
    return Format(name, container, times, first)


def _container(path: Path, start: str) -> Container | None:
    is_text = not {".txt", ".text"}.isdisjoint(map(str.lower, path.suffixes))
    # A prompt, too, may open with a bracket.
    if re.match(r'\[?\s*\{\s*"|\[\s*\]' if is_text else r"[\[{]", BETWEEN_ROWS.sub("", start, count=1)):
        return "json"
    header = find_header(start)
    if not is_text:
        return "csv" if header else None
    # And one may open with "Question," or have "Context" as a line of its own.
    is_table = header and (header.known > 1 or (header.line == 1 and header.separator not in ",;|"))
    return "csv" if is_table else "text"


def _row_format(first: Fields, names: set[str]) -> str:
    """`names` are those of all the first rows, and are empty where none is to be converted."""
    is_aiperf = bool(names) and names <= aiperf.FIELDS and ":" not in str(first.get("timestamp"))  # no date
    match first:
        case {"input_length": _} if "chat_id" in first or "parent_chat_id" in first:
            return "bailian"
        case {"input_length": _}:
            is_wider = is_aiperf and not {"timestamp", "output_length"} <= first.keys()
            return "aiperf" if is_wider or names & {"session_id", *_ONLY_AIPERF} else "mooncake"
        case {"conversations": _}:
            return "sharegpt"
        case {"turns": [dict(), *_]}:
            return "aiperf"
        case {"turns": list()}:
            return "spec-bench"
        case {"payloads": _}:
            return "aiperf-inputs"
        case {"messages": list(messages), "question_id": _} if names and _has_no_answers(messages):
            return "speed-bench"
        case {"messages": [_, *_]}:
            return (
                "aiperf"
                if is_aiperf and names - {"messages", "tools", "type", "timestamp"}
                else "openai-chat"
            )
        case {"prompt": _}:
            return "openai-chat"
        case {"body": dict()}:
            return "openai-batch"
        case {"instruction": _}:
            return "alpaca"
        case {"text_input": _} | {"texts": _} | {"payload": dict()}:
            return "aiperf"
        case {"text": _} if is_aiperf:
            return "aiperf"
    filled = {
        datasets.TURN_SUFFIX.sub("", name) for name, value in first.items() if value not in ("{}", {}, [])
    }
    vague = () if first.keys() & {"prompt_tokens", "input_tokens", "usage"} else datasets.VAGUE_TEXTS
    return "dataset" if filled.intersection(datasets.MESSAGES + datasets.TEXTS + vague) else LOG


def _has_no_answers(messages: list[object]) -> bool:
    return all(
        isinstance(message, dict) and message.get("role") in ("system", "user") for message in messages
    )
