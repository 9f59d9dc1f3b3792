"""Turns the cells of a log into checked columns of `Requests`, the same way for every format."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from alh.logs.columns import KINDS, NULL_WORDS, SUCCESS_WORDS, CellBlock, Kind, squash, to_numpy
from alh.logs.csv_file import unguard
from alh.logs.indirect import (
    STANDS_IN_FOR,
    UNCLEAR,
    code_error,
    envoy_error,
    finish_error,
    made_direct,
    status_error,
)
from alh.logs.numbers import NumberReader
from alh.logs.times import TimeReader
from alh.model.error_kind import error_kind
from alh.model.records import ALL_TRAFFIC, Role

MAX_TYPES = 1000
MAX_TYPE_CHARS = 1000
MAX_SPAN_DAYS = 400
MAX_COUNT = 2**53  # past this a float no longer holds every whole number
MAX_SECONDS = 86_400
_YEAR_2000 = 946_684_800


class CellReader:
    """Reads the chunks of one file, in order."""

    def __init__(self) -> None:
        self.unclear_status: str | None = None  # the heading of a status column that was not understood
        self._numbers = NumberReader()
        self._times = {n: TimeReader(n, self._numbers) for n, kind in KINDS.items() if kind is Kind.TIME}
        self._types: dict[str, str] = {}

    def read(self, chunk: CellBlock) -> dict[str, NDArray[Any]]:
        """Only the columns that hold something."""
        self._numbers.learn_decimal_marks(chunk)
        filled = [name for name, cells in chunk.cells.items() if cells.null_count < len(cells)]
        columns = {n: self._column(chunk, n) for n in filled if STANDS_IN_FOR.get(n) not in filled}
        times = columns.get("timestamp", np.full(len(chunk.places), np.nan))
        chunk.refuse_first(np.isnan(times), "timestamp", "is not a time, and every request needs one")
        if squash(chunk.headings.get("timestamp", "")) == "time":
            problem = "could be a duration; if it is when the request was sent, call the column `timestamp`"
            chunk.refuse_first(times < _YEAR_2000, "timestamp", problem)
        for name in columns.keys() & {"status", "status_code"}:
            if (columns[name] == UNCLEAR).any():
                self.unclear_status = chunk.headings.get(name, name)
        return made_direct(columns, chunk)

    def _column(self, chunk: CellBlock, name: str) -> NDArray[Any]:
        match KINDS[name]:
            case Kind.TIME:
                return self._times[name].read(chunk)
            case Kind.SECONDS:
                values = self._numbers.read(chunk, name)
                chunk.refuse_first(values > MAX_SECONDS, name, "is longer than a day; write it in seconds")
                return values
            case Kind.NUMBER:
                values = self._numbers.read(chunk, name)
                chunk.refuse_first(values > 1000 * MAX_SECONDS, name, "is too large")
                return values
            case Kind.COUNT:
                values = self._numbers.read(chunk, name)
                chunk.refuse_first(values > np.floor(values), name, "is not a whole number")
                chunk.refuse_first(values > MAX_COUNT, name, "is too large for a count")
                return values
            case Kind.FLAG:
                return _parse_distinct(chunk, name, _flag).astype(np.float64)
            case Kind.TEXT:
                parsers: dict[str, Callable[[str], object]] = {
                    "prompt_type": self._prompt_type,
                    "error": _error,
                    "status": status_error,
                    "status_code": code_error,
                    "finish_reason": finish_error,
                    "envoy_flags": envoy_error,
                    "alh_role": _role,
                    "acceptance_histogram": _histogram,
                }
                return _parse_distinct(chunk, name, parsers.get(name, lambda text: text or None))

    def _prompt_type(self, text: str) -> str:
        if not text:
            return ALL_TRAFFIC
        if len(text) > MAX_TYPE_CHARS:
            raise ValueError(f"is longer than the limit of {MAX_TYPE_CHARS:,} characters")
        # Names that look alike are one type.
        text = re.sub("[\xa0\u2007\u202f]", " ", unicodedata.normalize("NFC", text))
        if text not in self._types and len(self._types) == MAX_TYPES:
            raise ValueError(
                f"is past the limit of {MAX_TYPES:,} prompt types; name shared prefixes, not requests"
            )
        return self._types.setdefault(text, text)


def plain_cells(name: str, cells: pa.Array) -> pa.Array:
    """Brings the many types of JSON and Parquet down to numbers, times and text."""
    if cells.null_count == len(cells):
        return cells
    if (kind := KINDS.get(name)) is None:  # whole objects, which are taken apart later
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_duration(cells.type) and kind is Kind.SECONDS:
        return pyarrow.compute.divide(cells.cast(pa.duration("ns")).cast(pa.int64()), 1e9)
    if pa.types.is_list(cells.type) and pa.types.is_integer(cells.type.value_type) and kind is Kind.TEXT:
        return pyarrow.compute.binary_join(cells.cast(pa.list_(pa.string())), " ")
    if pa.types.is_nested(cells.type):
        return pa.array(map(as_text, cells.to_pylist()), pa.string())
    if kind in (Kind.TEXT, Kind.FLAG) or "string" in str(cells.type) or "binary" in str(cells.type):
        return cells.cast(pa.string())
    return cells


def as_text(value: object) -> str | None:
    if value is None or value in ([], {}):
        return None
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    try:
        return msgspec.json.encode(value, enc_hook=str).decode()
    except (UnicodeError, RecursionError):
        return "(unreadable)"


def _parse_distinct(chunk: CellBlock, name: str, parse: Callable[[str], object]) -> NDArray[np.object_]:
    encoded = chunk.cells[name].cast(pa.string()).dictionary_encode()
    codes = to_numpy(encoded.indices, null=-1)
    parsed = np.empty(len(encoded.dictionary) + 1, dtype=object)
    for code, text in enumerate([*encoded.dictionary.to_pylist(), ""]):
        try:
            parsed[code] = parse(unguard(text) if chunk.separator else text)
        except ValueError as problem:
            raise chunk.refuse(int((codes == code).argmax()), name, str(problem)) from None
    return parsed.take(codes)


def _error(text: str) -> str | None:
    """The rest of a server's message may quote the prompt."""
    return None if text.strip().lower() in SUCCESS_WORDS else error_kind(text)


def _flag(text: str) -> float:
    word = re.sub(r"[.,]0+$", "", text.strip().lower())
    if word in NULL_WORDS:
        return np.nan
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("is neither true nor false")
    return float(word in ("true", "yes", "1"))


def _role(text: str) -> Role:
    try:
        return Role(text.strip().lower() or Role.TRAFFIC)
    except ValueError:
        raise ValueError(f"is not one of {', '.join(Role)}") from None


def _histogram(text: str) -> tuple[int, ...] | None:
    if text.strip().lower() in NULL_WORDS:
        return None
    counts = [
        count.strip("\"'").removesuffix(".0") for count in text.strip("[]() ").replace(",", " ").split()
    ]
    if len(counts) > 256 or not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise ValueError("is not a list of counts, such as [3 0 5]")
    return tuple(map(int, counts)) or None
