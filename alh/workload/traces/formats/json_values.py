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
_WRAPPER = re.compile(r'\{\s*"data"\s*:\s*(?=\[)')  # as around the rows of AIPerf's inputs.json
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LINE_END = re.compile(r"[\r\n]")


def read_objects(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it starts."""
    text, line = "", 1  # what has been read and not yet used, and where that starts
    in_array, is_wrapped, has_more = False, False, True
    try:
        while has_more:
            if len(text) >= MAX_ROW_CHARS:
                raise ValueError(f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters")
            more = file.read(min(max(_READ_CHARS, len(text)), MAX_ROW_CHARS - len(text)))
            text, at, has_more = text + more, 0, bool(more)
            # The last characters wait for more, since a comment's mark may be cut in two.
            while (gap := BETWEEN_ROWS.match(text, at)) and gap.end() < len(text) - 2 * has_more:
                line, at = line + _line_ends(gap[0]), gap.end()
                if text[at] == ("]" if in_array else "["):
                    in_array, at = not in_array, at + 1
                elif not in_array and (wrapper := _WRAPPER.match(text, at)):
                    is_wrapped, line, at = True, line + _line_ends(wrapper[0]), wrapper.end()
                elif is_wrapped and not in_array:
                    if text[at] != "}":
                        raise ValueError('there is more than "data" in the object; keep only its rows')
                    is_wrapped, at = False, at + 1
                elif found := _object_at(text, at, has_more):
                    fields, end = found
                    yield line, fields
                    line, at = line + _line_ends(text[at:end]), end
                else:
                    break
            text = text[at:]
        if in_array or is_wrapped:
            line += _line_ends(text)
            raise ValueError("the array is never closed; the file may have been cut short")
    except ValueError as problem:
        raise UsageError(f"{file.path}, line {line}: {problem}") from None


def _object_at(text: str, start: int, has_more: bool) -> tuple[dict[str, Any], int] | None:
    """With its end, or None if that may be still to come."""
    if text[start] != "{":
        raise ValueError("a row must be a JSON object, in { }")
    try:
        fields, end = json.JSONDecoder(parse_constant=_no_constant).raw_decode(text, start)
    except json.JSONDecodeError as error:
        # No JSON value but an array or an object spans lines, so a later line end proves the error.
        if has_more and not _LINE_END.search(text, error.pos):
            return None
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"the row that starts here is not JSON ({cause}); mend it or remove it") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the row that starts here cannot be read ({error}); mend it or remove it") from None
    if _SURROGATE.search(text, start, end):  # half of an emoji could not be sent as UTF-8
        fields = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
    return fields, end


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
