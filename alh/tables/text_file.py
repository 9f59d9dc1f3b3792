"""Reads a text file in blocks of whole lines, whatever its encoding and line ends."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from alh.errors import UsageError

MAX_LINE_CHARS = 1 << 20
_SAMPLE_BYTES = 4096


class TextFile:
    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path = path
        self.lines_read = 0
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(0)
        self._text = io.TextIOWrapper(stream, _encoding(start), errors="surrogateescape", newline="")

    def close(self) -> None:
        self._text.close()

    def blocks(self) -> Iterator[tuple[range, str]]:
        """Each block with the numbers of its lines. Lines that `lines` takes meanwhile are not repeated."""
        while block := self._text.read(MAX_LINE_CHARS):
            rest = self._text.readline(MAX_LINE_CHARS + 1)
            last_line_chars = len(block) - 1 - max(block.rfind("\n"), block.rfind("\r")) + len(rest)
            block += rest
            count = block.count("\n") + (not block.endswith(("\n", "\r")))
            if "\r" in block:
                count += block.count("\r") - block.count("\r\n")
            yield self._advance(count, last_line_chars), _repair(block)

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


def first_character(stream: IO[bytes]) -> str:
    start = stream.read(_SAMPLE_BYTES)
    stream.seek(0)
    return start.decode(_encoding(start), errors="ignore").lstrip()[:1]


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
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
