"""Reads a text file whatever its encoding and line ends: a large one in blocks of lines, a small one whole."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from alh.errors import UsageError

MAX_LINE_CHARS = 1 << 20
_SAMPLE_BYTES = 4096
_INNER_MARKS = re.compile("(?<![^\r\n])\ufeff+")
_NOT_TEXT = re.compile("[\0\udc81\udc8d\udc8f\udc90\udc9d]")  # those bytes are not Windows-1252 either


class TextFile:
    def __init__(self, path: Path, stream: IO[bytes], encoding: str | None = None) -> None:
        self.path = path
        self.lines_read = 0
        encoding = encoding or _encoding(_sample(stream))
        self._text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")

    def close(self) -> None:
        self._text.close()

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
        text = content.decode(_encoding(content), errors="surrogateescape")
        if not text.strip():
            raise UsageError(f"{path} is empty")
        if not _NOT_TEXT.search(text):
            return _repair(text).replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{path} is not text; save the {kind} as UTF-8")


def first_characters(stream: IO[bytes]) -> str:
    start = _sample(stream)
    return start.decode(_encoding(start), errors="ignore")


def _sample(stream: IO[bytes]) -> bytes:
    start = stream.read(_SAMPLE_BYTES)
    stream.seek(0)
    return start


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def _repair(text: str) -> str:
    """Bytes that are not UTF-8 are Windows-1252. Files that were joined have a byte-order mark inside."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        text = text.translate({0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(128, 256)})
    return _INNER_MARKS.sub("", text) if "\ufeff" in text else text
