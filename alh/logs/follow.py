"""Follows a growing text file through rotation and truncation, handing on each whole line once.

A file is known by its content and not by its name or inode: those change, or are reused, when a log is renamed,
copied and truncated, or compressed. So a `Position` can be saved, and found again after any of them.
"""

import gzip
import os
import re
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from io import BufferedIOBase
from itertools import takewhile
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.files.text import ARCHIVE_MAGICS, GZIP_MAGIC, PARQUET_MAGIC
from alh.logs.columns import Naming, column_named
from alh.logs.csv_file import Header

BLOCK_BYTES = 1 << 20  # also the longest line
_MARK_BYTES = 1024
_HEADER_BYTES = 1 << 16
_NOT_LINES = (PARQUET_MAGIC, GZIP_MAGIC, *ARCHIVE_MAGICS, b"\xff\xfe", b"\xfe\xff")


class UnreadableError(UsageError):
    """It may be a log, and readable later."""


class Position(msgspec.Struct, frozen=True, kw_only=True):
    modified_ns: int  # of the file when it was read; before any was, when the following began
    offset: int = 0
    line: int = 0  # lines before the offset
    mark: int = 0  # CRC-32 of the file's first bytes, and of the last before the offset
    header: bytes | None = None  # the latest, since a writer that restarts may go on with other columns


@dataclass(frozen=True)
class Block:
    header: bytes | None  # a CSV file's row of headings; None in JSON Lines
    lines: list[bytes]
    lines_before: int
    after: Position
    has_more: bool  # more than a writer has added in the meantime


@dataclass(frozen=True)
class _File:
    stream: BufferedIOBase
    modified_ns: int

    def read(self, offset: int, count: int) -> bytes:
        self.stream.seek(offset)
        return self.stream.read(count)

    def mark(self, offset: int) -> int:
        count = min(offset, _MARK_BYTES)
        return zlib.crc32(self.read(0, count) + self.read(offset - count, count))

    def holds(self, position: Position) -> bool:
        with suppress(gzip.BadGzipFile, EOFError, zlib.error):  # damage must not hide the files after it
            return position.offset > 0 and self.mark(position.offset) == position.mark
        return False


def next_block(path: Path, position: Position, named: Naming = column_named) -> Block | None:
    """The lines that follow `position`, or None while there are none."""
    try:
        with ExitStack() as stack:
            with suppress(FileNotFoundError):
                current = _open(path, stack)
                if current.read(0, 16).startswith(_NOT_LINES):
                    raise UsageError(f"{path} cannot be followed: it must be JSON Lines or CSV, in UTF-8")
                if current.holds(position):
                    return _read(current, position, named)
            generations = _generations(path)
            files = [_open(name, stack) for name, _ in generations]
            # A rotation in the middle of the listing could have hidden a file.
            return _after_rotation(files, position, named) if generations == _generations(path) else None
    except FileNotFoundError:
        return None
    except (OSError, EOFError, zlib.error) as error:
        raise UnreadableError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def has_unended_line(path: Path, position: Position) -> bool:
    """Whether the file goes on after `position`, for a reader that has taken every whole line."""
    with suppress(OSError), ExitStack() as stack:
        file = _open(path, stack)
        return file.holds(position) and bool(file.read(position.offset, _MARK_BYTES).strip(b" \r\n\x1a"))
    return False


def _after_rotation(files: list[_File], position: Position, named: Naming) -> Block | None:
    holder = next((file for file in reversed(files) if file.holds(position)), None)
    if holder:
        later = files[files.index(holder) + 1 :]
    else:
        later = [*(file for file in files[:-1] if file.modified_ns > position.modified_ns), *files[-1:]]
    start = Position(modified_ns=position.modified_ns)
    # The old file is read last: its writer may add to it until the moment that it begins a new one.
    following = next(filter(None, (_read(file, start, named) for file in later)), None)
    block = (holder and _read(holder, position, named, is_finished=following is not None)) or following
    return block and replace(block, has_more=True)


def _generations(path: Path) -> list[tuple[Path, int]]:
    """The log's rotated files, oldest first, and then the log itself; each with its inode."""
    name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
    date = r"[-_.]\d{4}-?\d\d-?\d\d[-_.:T\d]*"
    # Not `requests-2.jsonl`, which may be another replica's.
    rotated = re.compile(rf"(?:{name}(?:\.(\d+)|\.old|\.bak|{date})|{stem}(?:\.(\d+)|{date}){suffix})(\.gz)?")
    names = {entry.name for entry in path.parent.iterdir()}
    found = []
    for match in filter(None, map(rotated.fullmatch, names)):
        if not (match[3] and match[0].removesuffix(".gz") in names):  # still being compressed
            file = path.with_name(match[0])
            found.append((file.stat().st_mtime_ns, -int(match[1] or match[2] or 0), file))
    paths = [file for *_, file in sorted(found)] + [path] * (path.name in names)
    return [(file, file.stat().st_ino) for file in paths]


def _open(path: Path, stack: ExitStack) -> _File:
    stream = stack.enter_context(gzip.GzipFile(path) if path.suffix == ".gz" else path.open("rb"))
    return _File(stream, os.fstat(stream.fileno()).st_mtime_ns)


def _read(file: _File, position: Position, named: Naming, is_finished: bool = False) -> Block | None:
    header, header_end = _header(file.read(0, _HEADER_BYTES), named)
    offset, line, header = position.offset, position.line, position.header or header
    if offset < header_end:
        offset, line = header_end, len(file.read(0, header_end).splitlines())
    data = file.read(offset, BLOCK_BYTES)
    # A line without its end waits for it, unless none will come or it fills the block.
    is_full = len(data) == BLOCK_BYTES
    end = data.rfind(b"\r" if b"\n" not in data and data.count(b"\r") > 1 else b"\n") + 1
    if (not end and is_full) or (not is_full and (is_finished or _is_whole_object(data[end:]))):
        end = len(data)
    if not end:
        return None
    # A writer that did not notice a truncation leaves zeros up to its old place.
    lines = data[:end].lstrip(b"\0").splitlines(keepends=True)
    above = header and Header.parse(_text(header), named)
    rows = list(takewhile(lambda row: not above.replaced_by(_text(row), named), lines)) if above else lines
    new_header = lines[len(rows)] if len(rows) < len(lines) else None
    end -= sum(map(len, lines[len(rows) + 1 :]))
    after = Position(
        modified_ns=file.modified_ns,
        offset=offset + end,
        line=line + sum(text.endswith((b"\n", b"\r")) for text in lines[: len(rows) + 1]),
        mark=file.mark(offset + end),
        header=new_header or header,
    )
    return Block(header, rows, line, after, has_more=is_full or new_header is not None)


def _is_whole_object(text: bytes) -> bool:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return isinstance(msgspec.json.decode(text), dict)
    return False


def _header(start: bytes, named: Naming) -> tuple[bytes | None, int]:
    """A CSV file's row of headings, which may stand below a title, and where it ends."""
    end = 0
    for line in start.splitlines(keepends=True):
        end += len(line)
        if line.lstrip().startswith((b"{", b"\xef\xbb\xbf{")) or not line.endswith((b"\n", b"\r")):
            break
        if Header.parse(_text(line), named):
            return line, end
    return None, 0


def _text(line: bytes) -> str:
    return line.decode(errors="replace").lstrip("\ufeff")
