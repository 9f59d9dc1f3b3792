"""Puts a trace's times into seconds, and into order."""

import heapq
import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from alh.errors import UsageError
from alh.workload.traces.formats.reading import Reading
from alh.workload.traces.formats.recognise import Format
from alh.workload.traces.rows import Row, held_bytes

MAX_SORTED_BYTES = 16 << 20
_DISORDER_S = 600.0  # a log that is written as requests end is out of order by their latency
_EPOCH_S = (1.4e9, 2.5e9)  # 2014 to 2049
_EPOCH_UNITS = (1e14, 1e17)  # past these, a time since 1970 is in microseconds and in nanoseconds
_WIDE_GAP = 10  # under 100 requests a second if in milliseconds, and hardly any load if in seconds
_WITHOUT_TIMES = "to do without the times, set `trace.time_unit: none` in a workload file"


def unit_ms(path: Path, found: Format, reading: Reading) -> float:
    """Of the numbers in `timestamp`. Mooncake and AIPerf write milliseconds, GuideLLM and `vllm bench` seconds."""
    settings, first = reading.settings, found.first_row or {}
    times = _numbers(found.times)
    if "relative_timestamp" in first or not (times or found.name == "aiperf"):
        return 1000  # as dates are, once they are read
    if settings.time_unit or found.name == "bailian":
        return 1 if settings.time_unit == "ms" else 1000
    if settings.literal or not times:
        return 1
    if _EPOCH_S[0] < times[0] < _EPOCH_S[1]:
        return 1000
    if times[0] > 1000 * _EPOCH_S[0] or found.name == "aiperf":
        return 1000.0 ** -bisect(_EPOCH_UNITS, times[0])
    span = max(times) - min(times)
    has_ids = "hash_ids" in first and settings.block_tokens in (None, 512)
    is_whole = not any(isinstance(time, float) or "." in str(time) for time in found.times)
    if not span or has_ids + is_whole + (span >= _WIDE_GAP * (len(times) - 1)) >= 2:
        if span and not (has_ids and is_whole):
            reading.remark("`timestamp` was read as milliseconds; for seconds, set `trace.time_unit: s`.")
        return 1
    raise UsageError(
        f"{path}: `timestamp` could be in seconds, as GuideLLM and `vllm bench` write it, or in milliseconds, as "
        f"Mooncake and AIPerf do. Say which in a workload file: `trace: {{path: {path}, time_unit: s}}`, or `ms`"
    )


def _numbers(times: Iterable[object]) -> list[float]:
    numbers = []
    for time in times:
        with suppress(ValueError):
            numbers.append(float(str(time)))
    return numbers


def in_seconds(path: Path, rows: Iterable[Row], unit_ms: float) -> Iterator[Row]:
    """All of them have a time, or none has."""
    is_timed = None
    for row in rows:
        is_timed = row.time_s is not None if is_timed is None else is_timed
        if is_timed != (row.time_s is not None):
            problem = "no time, though the first has one" if is_timed else "a time, though the first has none"
            raise UsageError(f"{path}, line {row.line}: this request has {problem}; {_WITHOUT_TIMES}")
        if row.time_s is None or unit_ms == 1000:
            yield row
        else:
            yield replace(row, time_s=row.time_s / (1000 / unit_ms))


def sorted_nearby(rows: Iterable[Row]) -> Iterator[Row]:
    """A file of conversations has each one's turns together, though they overlap in time."""
    waiting: list[tuple[float, int, int, Row]] = []
    held = 0
    for number, row in enumerate(rows):
        if row.time_s is None:
            yield row
            continue
        heapq.heappush(waiting, (row.time_s, number, size := held_bytes(row), row))
        held += size
        while held > MAX_SORTED_BYTES:
            *_, size, earliest = heapq.heappop(waiting)
            held -= size
            yield earliest
    yield from (row for *_, row in sorted(waiting))


def never_falling(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    latest_s = -math.inf
    for row in rows:
        if row.time_s is None:
            yield row
        elif not math.isfinite(row.time_s) or abs(row.time_s) > 1e12:
            raise UsageError(f"{path}, line {row.line}: `timestamp` is not a time")
        elif row.time_s >= latest_s:
            latest_s = row.time_s
            yield row
        elif row.time_s >= latest_s - _DISORDER_S:
            yield replace(row, time_s=latest_s)
        else:
            raise UsageError(
                f"{path}, line {row.line}: the time is {latest_s - row.time_s:,.0f} s before an earlier "
                f"row's; sort the rows by time, or {_WITHOUT_TIMES}"
            )
