"""Reads numbers as people's programs spell them, with either decimal mark and with grouped digits."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from alh.batch import Floats
from alh.store.columns import COLUMNS, Chunk, Kind, to_numpy
from alh.store.spreadsheet import NULL_WORDS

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
    """Reads one file's numbers. The first cell that can be read only one way fixes the decimal mark."""

    def __init__(self) -> None:
        self._mark: str | None = None

    def learn_decimal_mark(self, chunk: Chunk) -> None:
        if self._mark:
            return
        columns = {
            name: cells
            for name, cells in chunk.cells.items()
            if COLUMNS[name] in (Kind.TIME, Kind.SECONDS, Kind.COUNT) and pa.types.is_string(cells.type)
        }
        for mark in ".,":
            for name, cells in columns.items():
                decimal = matches(
                    cells, rf"^\s*[+-]?[\d{mark.translate(_OTHER_MARK)}{_SPACERS}]*[{mark}]\d+\s*$"
                )
                if (decimal & ~matches(cells, _grouped_by(mark))).any():
                    self._mark = mark
                    return
                if COLUMNS[name] is Kind.COUNT and (decimal & ~matches(cells, r"000\s*$")).any():
                    self._mark = mark.translate(_OTHER_MARK)  # counts are whole, so this mark groups digits
                    return

    def read(self, chunk: Chunk, name: str) -> Floats:
        cells = chunk.cells[name]
        if pa.types.is_string(cells.type):
            cells = self._parse(chunk, name)
        elif not _is_numeric(cells.type):
            raise chunk.refuse(int(to_numpy(cells.is_valid(), null=False).argmax()), name, "is not a number")
        values = to_numpy(cells.cast(pa.float64(), safe=False))
        chunk.refuse_first(values < 0, name, "is negative; leave the cell empty where the value is unknown")
        chunk.refuse_first(np.isinf(values), name, "is not a finite number")
        return values

    def _parse(self, chunk: Chunk, name: str) -> pa.Array:
        cells = chunk.cells[name]
        # Where commas separate cells, and in JSON, an undecided point is a decimal point.
        mark = self._mark or ("." if chunk.separator != ";" else None)
        if mark == "." or not matches(cells, "[.]").any():
            try:
                return cells.cast(pa.float64())
            except pa.ArrowInvalid:
                pass
        cells = tidy(cells)
        if not self._mark:
            undecided = matches(cells, _grouped_by("," if mark else ".,"))
            advice = "could be a decimal or a thousands mark; save the file without thousands separators"
            chunk.refuse_first(undecided, name, f"has a mark that {advice}, or with more decimals")
        mark = mark or "."
        grouping = f"[{mark.translate(_OTHER_MARK)}{_SPACERS}]"
        whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}})"
        valid = matches(cells, rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$")
        wrong = to_numpy(cells.is_valid(), null=False) & ~valid
        chunk.refuse_first(wrong & ~matches(cells, NUMBER), name, "is not a number")
        chunk.refuse_first(wrong, name, f"is not a number in a file whose decimal mark is `{mark}`")
        return pc.replace_substring(pc.replace_substring_regex(cells, grouping, ""), ",", ".").cast(
            pa.float64()
        )


def _grouped_by(marks: str) -> str:
    return rf"^\s*[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}\s*$"


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))
