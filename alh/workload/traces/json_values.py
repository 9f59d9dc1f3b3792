"""Streams the objects of a JSON file: one to a line, indented one after another, or in one array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from alh.errors import UsageError
from alh.files.text import TextFile

MAX_ROW_CHARS = 1 << 24
_READ_CHARS = 1 << 18
# Blank lines, commas, comments, Markdown fences and the byte-order marks of files that were joined.
BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```)[^\r\n]*)*+")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LINE_END = re.compile(r"[\r\n]")


def read_objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it starts."""
    reader = _Reader(file)
    in_array = False
    while character := reader.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            reader.advance(1)
        elif character == "{":
            yield reader.line, reader.take_object()
        else:
            reader.refuse("a row must be a JSON object, in { }")
    if in_array:
        reader.refuse("the array is never closed; the file may have been cut short")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


class _Reader:
    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._file = file
        self._decoder = json.JSONDecoder(parse_constant=_no_constant)
        self._text = ""
        self._at = 0

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self._file.path}, line {self.line}: {problem}") from None

    def next_character(self) -> str:
        """Skips to the next one that matters. Empty at the end of the file."""
        while True:
            skipped = BETWEEN_ROWS.match(self._text, self._at)
            assert skipped
            # One more, since a comment's mark may itself be cut in two.
            if skipped.end() + 2 < len(self._text) or not self._read_more():
                self.advance(skipped.end() - self._at)
                return self._text[self._at : self._at + 1]

    def advance(self, characters: int) -> None:
        span = self._at, self._at + characters
        self.line += self._text.count("\n", *span) or self._text.count("\r", *span)
        self._at += characters

    def take_object(self) -> dict[str, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # No JSON value but an array or an object spans lines, so a later line end proves the error.
                if _LINE_END.search(self._text, error.pos) or not self._read_more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    self.refuse(f"the row that starts here is not JSON ({cause}); mend it or remove it")
            except (ValueError, RecursionError) as error:
                self.refuse(f"the row that starts here cannot be read ({error}); mend it or remove it")
        if _SURROGATE.search(self._text, self._at, end):  # half of an emoji could not be sent as UTF-8
            value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        self.advance(end - self._at)
        return dict(value)

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held >= MAX_ROW_CHARS:
            self.refuse(f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters")
        more = self._file.read(min(max(_READ_CHARS, held), MAX_ROW_CHARS - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
