"""Streams a trace's requests, whatever its format."""

import hashlib
import re
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from alh.errors import UsageError
from alh.files.text import TextFile, opened
from alh.logs.csv_file import Header
from alh.workload.traces.formats.folder import prompt_paths
from alh.workload.traces.formats.read import read_file
from alh.workload.traces.formats.reading import Reading
from alh.workload.traces.formats.recognise import LOG, recognise
from alh.workload.traces.formats.request_log import LoggedTraffic
from alh.workload.traces.rows import Outline, Row, TraceSettings
from alh.workload.traces.times import in_seconds, never_falling, sorted_nearby, unit_ms

MAX_LABEL_CHARS = 100
_CHECK_S = 0.25
_DIGEST_PIECES, _DIGEST_PIECE_BYTES = 256, 1 << 20
_SUFFIXES = frozenset(
    {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".log", ".gz", ".parquet", ".xlsx"}
)
_SECTIONS = frozenset({"tokens", "prompts", "trace"})  # a workload file has one of them
_SECTION_LINE = re.compile(rf"^({'|'.join(_SECTIONS)}):", re.MULTILINE)
_FORMATS = (
    "alh reads Mooncake, Bailian, Azure and BurstGPT traces, AIPerf's and GuideLLM's datasets, OpenAI batch and "
    "chat, ShareGPT, Alpaca, Spec-Bench, a `prompt` column, a .txt file or a folder of prompts, and request logs"
)


def is_trace(path: Path) -> bool:
    """Whether `path` is traffic, rather than a workload file with a mistake in it."""
    if not path.is_file():
        return path.is_dir()
    with suppress(UsageError):
        found = recognise(path)
        if found.container == "parquet":
            return True
        if found.container == "json":  # a workload file may be written as JSON
            is_workload = any(isinstance((found.first_row or {}).get(name), dict) for name in _SECTIONS)
            return not is_workload and (found.name != LOG or path.suffix.lower() in _SUFFIXES)
        with opened(path) as stream:
            start = TextFile(path, stream).start()
        if found.name != LOG or any(map(Header.parse, start.splitlines())):
            return not _SECTION_LINE.search(start)
    return path.suffix.lower() in _SUFFIXES


def check_trace(settings: TraceSettings) -> None:
    """Reads for a moment, so that most bad files are refused before an engine is started."""
    until = time.monotonic() + _CHECK_S
    for _ in Trace(settings).requests():
        if time.monotonic() > until:
            return


def holds_prompts(settings: TraceSettings) -> bool:
    """Real ones, and not only their lengths."""
    trace = Trace(settings)
    return trace.format != LOG and not isinstance(next(trace.requests()), Outline)


class Trace:
    def __init__(self, settings: TraceSettings) -> None:
        self.path = Path(settings.path)
        if self.path.exists() and not (self.path.is_dir() or self.path.is_file()):
            raise UsageError(
                f"{self.path} is not a plain file; a trace is read more than once, so save it first"
            )
        self._settings = settings
        self._found = recognise(self.path, literal=settings.literal)
        self.format = self._found.name
        self.reading = Reading(settings)
        if self.format != LOG:
            self.reading.unit_ms = unit_ms(self.path, self._found, self.reading)

    def requests(self) -> Iterator[Row]:
        """One pass, of at least one request. Their times never fall."""
        first = None
        for row in never_falling(self.path, self._timed_rows()):
            first = first or row
            if type(row) is not type(first):
                raise UsageError(
                    f"{self.path}, line {row.line}: real prompts and lengths are mixed; split the file"
                )
            yield row if row.label is None else replace(row, label=_type_name(row.label))
        if first is None:
            raise UsageError(f"{self.path} holds no requests")

    def converts(self, first_rows: Iterable[Row]) -> bool:
        """Whether these differ from what `trace.literal` gives, so that the two do not pass for one workload."""
        if self._settings.literal or self.format not in ("openai-chat", "sharegpt", "speed-bench", "aiperf"):
            return False
        with suppress(UsageError):
            literal = Trace(structs.replace(self._settings, literal=True)).requests()
            return any(
                _gist(ours) != _gist(theirs) for ours, theirs in zip(first_rows, literal, strict=False)
            )
        return True

    def digest(self) -> str:
        """Of all of a file up to 256 MiB. Of a larger one, its size and as many bytes, evenly spread."""
        content = hashlib.sha256()
        for path in prompt_paths(self.path) if self.format == "folder" else [self.path]:
            size = path.stat().st_size
            content.update(f"{path.relative_to(self.path).as_posix()!r} {size}".encode(errors="replace"))
            with path.open("rb") as file:
                for start in range(0, size, max(_DIGEST_PIECE_BYTES, size // _DIGEST_PIECES)):
                    file.seek(start)
                    content.update(file.read(_DIGEST_PIECE_BYTES))
        return content.hexdigest()

    def _timed_rows(self) -> Iterator[Row]:
        rows: Iterator[Row]
        if self.format == LOG:
            rows = self.reading.counted(self._log.requests())
        else:
            rows = read_file(self.path, self._found, self.reading)
        if self._settings.time_unit == "none":
            return (replace(row, time_s=None) for row in rows)
        rows = in_seconds(self.path, rows, self.reading.unit_ms)
        is_recorded = self.format in ("mooncake", "bailian", "azure", "burstgpt", LOG)
        return rows if is_recorded else sorted_nearby(rows)

    @cached_property
    def _log(self) -> LoggedTraffic:
        try:
            return LoggedTraffic(self.path, self.reading)
        except UsageError as error:
            keys = ", ".join(map(repr, self._found.first_row or ()))
            tried = f"No other format has the fields {keys:.200}" if keys else "It is in no other format"
            raise UsageError(f"{error} (read as a request log). {tried}; {_FORMATS}") from None


def _gist(row: Row) -> object:
    if isinstance(row, Outline):
        return row.input_tokens, row.block_ids
    return list(row.messages), row.text, row.max_tokens, row.body.get("tools"), row.body.get("temperature")


def _type_name(label: str) -> str | None:
    """Short enough for a request's id, and with nothing that would steer a terminal."""
    label = unicodedata.normalize("NFKC", label)[:MAX_LABEL_CHARS]
    return " ".join("".join(c if c.isprintable() else " " for c in label).split()) or None
