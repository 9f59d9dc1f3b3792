"""Picks values out of JSON of any size and layout, holding one at a time."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from alh.errors import UsageError
from alh.files.text import TextFile

MAX_VALUE_CHARS = 1 << 26
_READ_CHARS = 1 << 18
_SPACE = re.compile(r"[\s\x1a]*")
_COMMENT = ("#", "//", "```")
_LONGEST_TOKEN = 32  # of those that look wrong when cut, like `-Infinity`, or whole, like a number


class Found(NamedTuple):
    line: int
    path: str
    value: Any


class JsonStream:
    def __init__(self, file: TextFile) -> None:
        self.documents = 0  # the values at the top that have ended
        self._file = file
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else word)

    def find(self, *paths: str) -> Iterator[Found]:
        """The values at paths such as `a.b`, or `` for the top. Lists are passed through, item by item."""
        above = {path.rsplit(".", up)[0] for path in paths for up in range(1, path.count(".") + 1)}
        while self._peek():
            if self._text.startswith(_COMMENT, self._at):
                self._move_to(self._text.find("\n", self._at) + 1 or len(self._text))
            else:
                yield from self._walk("", paths, {"", *above})
                self.documents += 1

    def _walk(
        self, path: str, wanted: Collection[str], above: Collection[str], is_item: bool = False
    ) -> Iterator[Found]:
        opening, line = self._peek(), self._line
        if opening == "[" and not is_item:
            for _ in self._members("]"):
                yield from self._walk(path, wanted, above, is_item=True)
        elif opening == "{" and path in above and path not in wanted:
            for _ in self._members("}"):
                key = self._value()
                self._expect(":")
                yield from self._walk(f"{path}.{key}" if path else str(key), wanted, above)
        elif path in wanted:
            yield Found(line, path, self._value())
        else:
            self._value()

    def _members(self, closing: str) -> Iterator[None]:
        self._at += 1
        if self._peek() == closing:
            self._at += 1
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _expect(self, marks: str) -> str:
        if not (mark := self._peek()):
            raise self._cut_short()
        if mark not in marks:
            raise UsageError(f"{self._file.path}, line {self._line}: not JSON (expecting {marks[0]!r})")
        self._at += 1
        return mark

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - _LONGEST_TOKEN or "Unterminated" in error.msg
                if not may_go_on:
                    self._move_to(error.pos)
                    raise UsageError(
                        f"{self._file.path}, line {self._line}: not JSON ({error.msg})"
                    ) from None
                if not self._read_more():
                    self._move_to(len(self._text.rstrip()))
                    raise self._cut_short() from None
            except (RecursionError, ValueError):
                where = f"{self._file.path}, line {self._line}"
                raise UsageError(f"{where}: a value is too deeply nested or too long") from None
            else:
                if end <= len(self._text) - _LONGEST_TOKEN or not self._read_more():
                    self._move_to(end)
                    return value

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_VALUE_CHARS:
            limit = f"the limit of {MAX_VALUE_CHARS:,} characters"
            raise UsageError(f"{self._file.path}, line {self._line}: a value is longer than {limit}")
        if more := self._file.read(max(_READ_CHARS, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _cut_short(self) -> UsageError:
        return UsageError(
            f"{self._file.path}, line {self._line}: the file is cut short; its JSON does not end"
        )
