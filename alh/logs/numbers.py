"""Reads numbers as people's programs spell them, with either decimal mark and with grouped digits."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from alh.logs.columns import KINDS, NULL_WORDS, CellBlock, Kind, to_numpy
from alh.model.batch import Floats

NUMBER = r"^[+-]?[\d.,' \x{a0}\x{202f}\x{2019}]+([eE][+-]?\d+)?$"
_SPACERS = r"' \x{a0}\x{202f}\x{2019}"
_OTHER_MARK = str.maketrans(".,", ",.")


def tidy(cells: pa.Array) -> pa.Array:
    """Without padding or a spreadsheet's leading apostrophe, and with "no value" as null."""
    cells = pc.utf8_ltrim(pc.utf8_trim_whitespace(cells), "'")
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(sorted(NULL_WORDS))), None, cells)


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return to_numpy(pc.match_substring_regex(cells, pattern), null=False)


class NumberReader:
    """Reads one file's numbers.

    A column's first cell that can be read only one way fixes its decimal mark. A column with no such cell
    follows the others, where they agree.
    """

    def __init__(self) -> None:
        self._marks: dict[str, str] = {}

    def learn_decimal_marks(self, chunk: CellBlock) -> None:
        for name, cells in chunk.cells.items():
            may_have_marks = KINDS[name] not in (Kind.TEXT, Kind.FLAG) and pa.types.is_string(cells.type)
            if name in self._marks or not may_have_marks or not has_any(cells, ".,"):
                continue
            for mark in ",.":
                decimal = matches(cells, rf"^\s*[+-]?[\d{_grouping(mark)}]*[{mark}]\d+([eE][+-]?\d+)?\s*$")
                if (decimal & ~matches(cells, _undecided(mark))).any():
                    self._marks[name] = mark

    def read(self, chunk: CellBlock, name: str) -> Floats:
        cells = chunk.cells[name]
        if pa.types.is_string(cells.type):
            cells = self._parse(chunk, name)
        elif pa.types.is_boolean(cells.type) or pa.types.is_temporal(cells.type):
            raise chunk.refuse(int(to_numpy(cells.is_valid(), null=False).argmax()), name, "is not a number")
        values = to_numpy(cells)
        chunk.refuse_first(values < 0, name, "is negative; leave the cell empty where the value is unknown")
        chunk.refuse_first(np.isinf(values), name, "is not a finite number")
        return values

    def _parse(self, chunk: CellBlock, name: str) -> pa.Array:
        cells = chunk.cells[name]
        mark = self._mark(chunk, name)
        if mark == "." or not has_any(cells, "."):
            with suppress(pa.ArrowInvalid):
                return (pc.replace_substring(cells, ",", ".") if mark == "," else cells).cast(pa.float64())
        cells = tidy(cells)
        # No latency is written in thousands of seconds, so a mark that says so is more likely a mistake.
        if not mark or KINDS[name] is Kind.SECONDS or name == "acceptance_length":
            undecided = matches(cells, _undecided(mark.translate(_OTHER_MARK) if mark else ".,"))
            advice = "write decimal points, separate cells with commas and leave digits ungrouped"
            chunk.refuse_first(undecided, name, f"could have a decimal or a thousands mark; {advice}")
        mark = mark or "."
        grouping = f"[{_grouping(mark)}]"
        whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}})"
        valid = matches(cells, rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$")
        wrong = to_numpy(cells.is_valid(), null=False) & ~valid
        chunk.refuse_first(wrong & ~matches(cells, NUMBER), name, "is not a number")
        chunk.refuse_first(wrong, name, f"is not a number in a column whose decimal mark is `{mark}`")
        ungrouped = pc.replace_substring_regex(cells, grouping, "")
        return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())

    def _mark(self, chunk: CellBlock, name: str) -> str | None:
        marks = {self._marks[name]} if name in self._marks else set(self._marks.values())
        if marks:
            return marks.pop() if len(marks) == 1 else None
        if chunk.separator != ";":  # semicolons are what spreadsheets use where the comma is taken
            return "."
        if KINDS[name] is Kind.COUNT:  # whole, so a mark before anything but zeros groups digits
            for mark in ".,":
                if matches(chunk.cells[name], rf"[{mark}]\d*[1-9]").any():
                    return mark.translate(_OTHER_MARK)
        return None


def has_any(cells: pa.Array, characters: str) -> bool:
    """A hundred times as quick as a pattern, and so asked first."""
    text = bytes(cells.buffers()[2] or b"")
    return any(character.encode() in text for character in characters)


def _grouping(decimal_mark: str) -> str:
    return decimal_mark.translate(_OTHER_MARK) + _SPACERS


def _undecided(marks: str) -> str:
    """Such as `1.234`."""
    return rf"^\s*[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}\s*$"
