"""Reads times, as epoch numbers in any usual unit or as dates, into epoch seconds."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from dateutil.parser import parse

from alh.errors import UsageError
from alh.logs.columns import CellBlock, to_numpy
from alh.logs.numbers import NUMBER, NumberReader, has_any, matches, tidy
from alh.model.batch import Floats

_YEAR_2200 = 7_258_118_400
_SPREADSHEET_DAYS = (36_526, 73_051)  # 2000 to 2100, as Excel counts
_MONTH = r"(?:JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]*"
# dateutil gets only these. It would fill in a missing part from today, and reads `UTC+2` as two hours behind.
_WHOLE_DATE = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|(?P<first>\d\d?)(?P<mark>[-/.])\d\d?[-/.]\d{4}"
    rf"|(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d{{4}})"
    r",?[T ]+\d\d?(?::\d\d){1,2}\s*(?:[AP]M\b)?\s*(?:Z|UTC|GMT|[+-][\d:]+)?"
)
_NEEDLESS_PM = re.compile(r"(?<=[T ])((?:1[3-9]|2\d):[:\d]+)\s*PM\b")
_SECONDS = re.compile(r"(?<=:\d\d:)[0-5]\d(?:[.,]\d+)?")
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
        if pa.types.is_string(cells.type) and has_any(cells, "E"):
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
        parse_minute = cache(_parse_date)  # it is slow, and so sees each minute once
        for row, text in enumerate(cells.to_pylist()):
            try:
                minute, zoned = parse_minute(_SECONDS.sub("00", text.upper(), count=1))
            except ValueError as problem:
                raise chunk.refuse(row, self._name, f"{problem}; {_ADVICE}") from None
            self._expect_zone(chunk, row, zoned)
            past = _SECONDS.search(text)
            seconds[row] = minute + (float(past[0].replace(",", ".")) if past else 0)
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
    ticks: Floats = to_numpy(times.cast(pa.timestamp("us", times.type.tz), safe=False).cast(pa.int64()))
    return ticks / 1e6


def _parse_date(text: str) -> tuple[float, bool]:
    """Epoch seconds, and whether the text gave its zone."""
    form = _WHOLE_DATE.fullmatch(text := _NEEDLESS_PM.sub(r"\1", text))
    if not (form or re.match(r"\d{4}[-W\d]+[T ]\d", text)):
        raise ValueError("is not a date with a four-digit year and a time of day")
    try:
        moment = parse(text, dayfirst=bool(form["first"])) if form else datetime.fromisoformat(text)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("is not a time") from None
    if form and form["first"] and moment.day != moment.month:
        # Points put the day first. Other marks tell nothing, so the day has to be past the twelfth.
        is_settled = moment.day == int(form["first"]) if form["mark"] == "." else moment.day > 12
        if not is_settled:
            raise ValueError("could have its day or its month first")
    return seconds, moment.tzinfo is not None
