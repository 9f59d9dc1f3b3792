"""Reads times, as epoch numbers in any usual unit or as dates, into epoch seconds."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from alh.errors import UsageError
from alh.logs.columns import CellBlock, to_numpy
from alh.logs.numbers import NUMBER, NumberReader, matches, tidy
from alh.model.batch import Floats

_YEAR_2200 = 7_258_118_400
_SPREADSHEET_DAYS = (36_526, 73_051)  # 2000 to 2100, as Excel counts
_DATE_THEN_TIME = re.compile(
    r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4}),?[T ]+(\d{1,2})(:\d\d\S*?)\s*([AP]M)?\s*(Z|UTC|GMT|[+-][\d:]+)?"
)
_ADVICE = "write times as ISO 8601 (2026-05-28T20:26:40Z) or as epoch seconds"


class TimeReader:
    """Reads one column of one file. Times without a zone are UTC, unless others in the column have one."""

    def __init__(self, name: str, numbers: NumberReader) -> None:
        self._name = name
        self._numbers = numbers
        self._zoned: bool | None = None

    def read(self, chunk: CellBlock) -> Floats:
        cells = chunk.cells[self._name]
        if pa.types.is_timestamp(cells.type):
            return _seconds(cells)
        if (
            not pa.types.is_string(cells.type)
            or matches(cells, NUMBER).sum() == len(cells) - cells.null_count
        ):
            return self._epoch(chunk)
        cells = tidy(cells)
        numeric = matches(cells, NUMBER) & ~matches(cells, r"^\d{1,4}\.\d\d?\.\d\d(\d\d)?$")
        dated = to_numpy(cells.is_valid(), null=False) & ~numeric
        seconds = np.full(len(cells), np.nan)
        for rows, read in ((numeric, self._epoch), (dated, self._dates)):
            if rows.any():
                places = np.asarray(chunk.places)[rows].tolist()
                seconds[rows] = read(replace(chunk, cells={self._name: cells.filter(rows)}, places=places))
        return seconds

    def _epoch(self, chunk: CellBlock) -> Floats:
        cells = chunk.cells[self._name]
        if pa.types.is_string(cells.type):
            rounded = matches(cells, r"^\d([.,]\d{1,5})?E\+(09|1\d)$")
            chunk.refuse_first(rounded, self._name, "was rounded by a spreadsheet; save all of its digits")
        values = self._numbers.read(chunk, self._name)
        # From 1973 to 2200, seconds, milli-, micro- and nanoseconds cannot be mistaken for each other.
        seconds: Floats = values / 1000.0 ** np.digitize(values, [1e11, 1e14, 1e17])
        chunk.refuse_first(seconds > _YEAR_2200, self._name, f"is not a time; {_ADVICE}")
        return seconds

    def _dates(self, chunk: CellBlock) -> Floats:
        cells = chunk.cells[self._name]
        if matches(cells, r"[T ]\d\d").all():
            for zone in ("UTC", None):
                with suppress(pa.ArrowInvalid):
                    seconds = _seconds(cells.cast(pa.timestamp("ns", zone)))
                    self._expect_zone(chunk, 0, zone is not None)
                    return seconds
        seconds = np.empty(len(cells))
        for row, text in enumerate(cells.to_pylist()):
            try:
                moment = _parse_date(text.upper())
            except ValueError as problem:
                raise chunk.refuse(row, self._name, f"{problem}; {_ADVICE}") from None
            self._expect_zone(chunk, row, moment.tzinfo is not None)
            seconds[row] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return seconds

    def _expect_zone(self, chunk: CellBlock, row: int, zoned: bool) -> None:
        if self._zoned not in (None, zoned):
            problem = (
                "has a time zone, but earlier times have none" if zoned else "lacks the others' time zone"
            )
            raise chunk.refuse(row, self._name, f"{problem}; give every time one")
        self._zoned = zoned


def refuse_spreadsheet_days(path: Path, times: Floats) -> None:
    if _SPREADSHEET_DAYS[0] < times.min() and times.max() < _SPREADSHEET_DAYS[1] and np.ptp(times) < 60:
        raise UsageError(
            f"{path}, column `timestamp`: values such as {times[0]} could be seconds or spreadsheet days; "
            f"{_ADVICE}"
        )


def _seconds(times: pa.Array) -> Floats:
    microseconds: Floats = to_numpy(
        times.cast(pa.timestamp("us", times.type.tz), safe=False).cast(pa.int64())
    )
    return microseconds / 1e6


def _parse_date(text: str) -> datetime:
    if parts := _DATE_THEN_TIME.fullmatch(text):
        first, mark, second, third, hour, rest, half_day, zone = parts.groups()
        if len(first) == 4:
            year, month, day = int(first), int(second), int(third)
        elif len(third) != 4:
            raise ValueError("has no four-digit year")
        elif mark == "." or int(first) > 12 or int(first) == int(second):
            day, month, year = int(first), int(second), int(third)
        elif int(second) > 12:
            month, day, year = int(first), int(second), int(third)
        else:
            raise ValueError("could have its day or its month first")
        hours = int(hour) % 12 + 12 * (half_day == "PM") if half_day else int(hour)
        text = (
            f"{year:04}-{month:02}-{day:02}T{hours:02}{rest}{'Z' if zone in ('UTC', 'GMT') else zone or ''}"
        )
    if not re.search(r"\d[T ]\d", text):
        raise ValueError("is not a date with a time of day")
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("is not a time") from None
