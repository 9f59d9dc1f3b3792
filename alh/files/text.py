"""Reads a text file whatever its encoding and line ends: a large one in blocks of lines, a small one whole.

The encodings are those that `json.detect_encoding` tells apart for certain, by a byte-order mark or by zero bytes.
Nothing is guessed from the words, since a wrong guess would change a user's prompt without a sign.
"""

import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from alh.errors import UsageError

MAX_LINE_CHARS = 1 << 20
_START_CHARS = 1 << 14
GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
ARCHIVE_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}
_INNER_MARKS = re.compile("(?<![^\r\n])\ufeff+")
_NOT_TEXT = re.compile("[\0\udc81\udc8d\udc8f\udc90\udc9d]")  # those bytes are not Windows-1252 either


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """A file, a pipe or a gzip of either, as a stream that can be rewound."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if not stream.seekable():
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
            if stream.peek().startswith(GZIP_MAGIC):
                stream = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=stream, mode="rb")))
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


class TextFile:
    def __init__(self, path: Path, stream: io.BufferedReader, encoding: str | None = None) -> None:
        self.path = path
        self.lines_read = 0
        encoding = encoding or json.detect_encoding(stream.peek())
        self._text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")

    def start(self) -> str:
        """Enough to tell the format by. Reading then begins again."""
        start = self.read(_START_CHARS)
        self._text.seek(0)
        return start

    def blocks(self) -> Iterator[tuple[range, str]]:
        """Each block with the numbers of its lines. Lines that `lines` takes meanwhile are not repeated."""
        while block := self._text.read(MAX_LINE_CHARS):
            rest = self._text.readline(MAX_LINE_CHARS + 1)
            last_line_chars = len(block) - 1 - max(block.rfind("\n"), block.rfind("\r")) + len(rest)
            block = _repair(block + rest)
            count = block.count("\n") + (block[-1:] not in ("", "\n", "\r"))
            if "\r" in block:
                count += block.count("\r") - block.count("\r\n")
            yield self._advance(count, last_line_chars), block

    def lines(self) -> Iterator[str]:
        while line := self._text.readline(MAX_LINE_CHARS + 1):
            self._advance(1, len(line))
            yield _repair(line)

    def read(self, characters: int) -> str:
        """For a file whose lines may be of any length. The caller counts them."""
        return _repair(self._text.read(characters))

    def _advance(self, count: int, last_line_chars: int) -> range:
        self.lines_read += count
        if last_line_chars > MAX_LINE_CHARS:
            limit = f"the limit of {MAX_LINE_CHARS:,} characters"
            raise UsageError(f"{self.path}, line {self.lines_read}: the line is longer than {limit}")
        return range(self.lines_read - count + 1, self.lines_read + 1)


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes // 1024:,} KiB for a {kind}")
    with suppress(UnicodeDecodeError):
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape").read()
        if not text.strip():
            raise UsageError(f"{path} is empty")
        if not _NOT_TEXT.search(text):
            return _repair(text)
    raise UsageError(f"{path} is not text; save the {kind} as UTF-8")


def _repair(text: str) -> str:
    """Bytes that are not UTF-8 are Windows-1252. Files that were joined have a byte-order mark inside."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.translate(_WINDOWS_1252)
    return _INNER_MARKS.sub("", text) if "\ufeff" in text else text
