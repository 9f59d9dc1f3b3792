"""Recognises a trace's format from its content, and streams its requests."""

import hashlib
import time
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, PARQUET_MAGIC, TextFile, opened, read_text
from alh.workload.prompt_files import MAX_BYTES, is_visible
from alh.workload.traces.json_formats import (
    BailianRow,
    BatchRow,
    MooncakeRow,
    QuestionRow,
    ShareGptRow,
    read_body,
)
from alh.workload.traces.json_values import BETWEEN_ROWS, read_objects
from alh.workload.traces.length_tables import read_table, table_format
from alh.workload.traces.rows import Outline, RealPrompt, Row, TraceSettings

MAX_LABEL_CHARS = 100
_DISORDER_S = 600.0  # a log that is written as requests end is out of order by their latency
_CHECK_S = 0.25
_DIGEST_PIECES, _DIGEST_PIECE_BYTES = 256, 1 << 20
_ROW_KINDS: Mapping[str, type[MooncakeRow | ShareGptRow | QuestionRow | BatchRow]] = {
    "mooncake": MooncakeRow,
    "bailian": BailianRow,
    "sharegpt": ShareGptRow,
    "spec-bench": QuestionRow,
    "openai-batch": BatchRow,
}
_FORMATS = (
    "alh reads Mooncake, Bailian, OpenAI batch and chat, ShareGPT, Spec-Bench and MT-Bench as JSON, "
    "Azure and BurstGPT as CSV, and a folder of prompts"
)


def is_trace(path: Path) -> bool:
    """Whether `path` is traffic, rather than a workload file. Its name only decides which error a bad file gets."""
    if not path.is_file():
        return path.is_dir()
    with suppress(UsageError):
        return bool(_recognise(path))
    with suppress(UsageError), _text(path) as file:
        if not {"tokens", "prompts", "trace"}.isdisjoint(next(read_objects(file), (0, {}))[1]):
            return False  # a workload file may be written as JSON
    return path.suffix.lower() in {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".gz", ".parquet", ".xlsx"}


def check_trace(settings: TraceSettings) -> None:
    """Reads for a moment, so that most bad files are refused before an engine is started."""
    until = time.monotonic() + _CHECK_S
    for _ in Trace(settings).requests():
        if time.monotonic() > until:
            return


def holds_prompts(settings: TraceSettings) -> bool:
    """Real ones, and not only their lengths."""
    return not isinstance(next(Trace(settings).requests()), Outline)


class Trace:
    def __init__(self, settings: TraceSettings) -> None:
        self.path = Path(settings.path)
        self.rows_read = 0  # in the pass that began last. A row may be a conversation of many requests
        self._block_tokens = settings.block_tokens
        if self.path.exists() and not (self.path.is_dir() or self.path.is_file()):
            raise UsageError(
                f"{self.path} is not a plain file; a trace is read more than once, so save it first"
            )
        self.format = "folder" if self.path.is_dir() else _recognise(self.path)

    def requests(self) -> Iterator[Row]:
        """One pass, of at least one request. Their times never fall."""
        self.rows_read = 0
        row, latest_s = None, 0.0
        for row in self._read():
            if row.label is not None:
                row = replace(row, label=_type_name(row.label))
            if isinstance(row, Outline):
                row = self._checked(row, latest_s)
                latest_s = row.time_s
            yield row
        if row is None:
            raise UsageError(f"{self.path} holds no requests")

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

    def _read(self) -> Iterator[Row]:
        if self.format == "folder":
            yield from self._counted(read_folder(self.path))
            return
        with _text(self.path) as file:
            if self.format in ("azure", "burstgpt"):
                yield from self._counted(read_table(file))
                return
            for line, fields in read_objects(file):
                self.rows_read += 1
                try:
                    if kind := _ROW_KINDS.get(self.format):
                        yield from msgspec.convert(fields, kind, strict=False).requests(line)
                    else:
                        yield read_body(fields)
                except ValueError as error:  # msgspec's name the field, and never quote its value
                    problem = str(error).replace(" - at `$.", ", at `")
                    raise UsageError(f"{self.path}, line {line} (read as {self.format}): {problem}") from None

    def _counted(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            self.rows_read += 1
            yield row

    def _checked(self, row: Outline, latest_s: float) -> Outline:
        if self._block_tokens:
            row = replace(row, block_tokens=self._block_tokens)
        blocks = len(row.block_ids or ())
        if blocks and abs(blocks - row.input_tokens / row.block_tokens) > 1:
            raise UsageError(
                f"{self.path}, line {row.line}: {blocks:,} `hash_ids` do not fit {row.input_tokens:,} tokens in "
                f"blocks of {row.block_tokens}; for another size, set `trace.block_tokens` in a workload file"
            )
        if row.time_s < latest_s - _DISORDER_S:
            raise UsageError(
                f"{self.path}, line {row.line}: the time is {latest_s - row.time_s:,.0f} s before an earlier "
                "row's; sort the rows by time"
            )
        return row if row.time_s >= latest_s else replace(row, time_s=latest_s)


@contextmanager
def _text(path: Path) -> Iterator[TextFile]:
    with opened(path) as stream:
        if stream.peek().startswith((PARQUET_MAGIC, *ARCHIVE_MAGICS)):
            raise UsageError(f"{path} is Parquet, a workbook or an archive; save it as JSON Lines or CSV")
        yield TextFile(path, stream)


def _recognise(path: Path) -> str:
    with _text(path) as file:
        start = file.start()
        if not start.strip():
            raise UsageError(f"{path} is empty")
        if not BETWEEN_ROWS.sub("", start, count=1).startswith(("{", "[")):
            if name := table_format(start):
                return name
            raise UsageError(f"{path} is not JSON, and has no header row that alh knows; {_FORMATS}")
        for line, fields in read_objects(file):
            if name := _json_format(fields):
                return name
            keys = ", ".join(map(repr, fields))
            raise UsageError(f"{path}, line {line}: no format has the fields {keys:.200}; {_FORMATS}")
    raise UsageError(f"{path} holds no requests")


def _json_format(fields: Mapping[str, Any]) -> str | None:
    match fields:
        case {"input_length": _}:
            return "bailian" if "chat_id" in fields or "parent_chat_id" in fields else "mooncake"
        case {"conversations": _}:
            return "sharegpt"
        case {"turns": _}:
            return "spec-bench"
        case {"messages": _} | {"prompt": _}:
            return "openai-chat"
        case {"body": _}:
            return "openai-batch"
    return None


def _type_name(label: str) -> str | None:
    """Short enough for a request's id, and with nothing that would steer a terminal."""
    label = unicodedata.normalize("NFKC", label)[:MAX_LABEL_CHARS]
    return " ".join("".join(c if c.isprintable() else " " for c in label).split()) or None


def prompt_paths(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files at any depth, by name."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    above |= {folder.resolve()}
    for path in filter(is_visible, entries):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:  # a link may lead back up
            yield from prompt_paths(path, above)


def read_folder(folder: Path) -> Iterator[RealPrompt]:
    """A folder of text files. Each is one prompt, and the subfolder that holds it is its type."""
    for path in prompt_paths(folder):
        yield RealPrompt(
            messages=[{"role": "user", "content": read_text(path, MAX_BYTES, "prompt file")}],
            label=None if path.parent == folder else path.relative_to(folder).parts[0],
        )
