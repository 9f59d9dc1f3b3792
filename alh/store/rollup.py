"""Thins a run's old records, so that a watch of months stays small and is quick to replay.

What is kept lies on a grid whose spacing doubles each time the age does. Coarser grids are part of finer ones, so
thinning often leaves what thinning once would. Every table keeps its first row, from which findings count time.
"""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from alh.model.counters import restarted_between
from alh.model.records import Record, RunInfo, Scrape
from alh.store.run import RunWriter

_READ = ("observed_at", "engine_started_at", "output_tokens")  # enough to show a restart
# Of age, in a year of scrapes, times the 1.44 points that a grid has for each one asked of it.
_DOUBLINGS = 24
_LEAST_PER_DOUBLING = 8
_GONE_S = 7 * 86400
_SLICES = 100  # that the limit on requests holds
_FIRST_SLICES = 10  # the baseline
_SLICES_PER_DOUBLING = 4
_ROLL_UP_SHARE = 0.25  # of the limit on scrapes: how many records come between two roll-ups
_JOURNAL_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Limits:
    """A table is left whole until it has this many rows."""

    scrapes: int = 50_000
    requests: int = 500_000
    sentinels: int = 50_000  # besides their baselines
    events: int = 5_000


class _Point(NamedTuple):
    rowid: int
    scrape: Scrape


def _point(rowid: int, *cells: Any) -> _Point:
    return _Point(rowid, Scrape(**dict(zip(_READ, cells, strict=True))))


def roll_up(db: sqlite3.Connection, limits: Limits) -> int:
    """Returns how many requests of traffic were dropped."""
    _thin_scrapes(db, limits.scrapes)
    _keep_newest(db, "events", "kind != 'traffic_started'", limits.events)
    _keep_newest(db, "requests", "role != 'traffic' AND sweep IS NOT 0", limits.sentinels)
    return _thin_traffic(db, limits.requests)


def _spacing(age: float, per_doubling: int) -> float:
    return 2.0 ** math.floor(math.log2(max(age / per_doubling, 1)))


def _thin_scrapes(db: sqlite3.Connection, limit: int) -> None:
    """Counters are cumulative, so the totals between two scrapes that stay are exact."""
    count, now, first = db.execute("SELECT count(*), max(observed_at), min(rowid) FROM scrapes").fetchone()
    if count <= limit:
        return
    rows = db.execute(
        f"SELECT source, engine, error IS NULL, rowid, {', '.join(_READ)} FROM scrapes ORDER BY 1, 2, 3, 5"
    )
    series = [[_point(*row[3:]) for row in group] for _, group in groupby(rows, key=lambda row: row[:3])]
    present = [points for points in series if now - points[-1].scrape.observed_at < _GONE_S]
    per_doubling = max(_LEAST_PER_DOUBLING, limit // (len(present) * _DOUBLINGS))
    kept = {first, *(point.rowid for points in present for point in _on_grid(points, now, per_doubling))}
    dropped = ((point.rowid,) for points in series for point in points if point.rowid not in kept)
    db.executemany("DELETE FROM scrapes WHERE rowid = ?", dropped)


def _on_grid(points: Sequence[_Point], now: float, per_doubling: int) -> Iterator[_Point]:
    def cell(point: _Point) -> tuple[float, float]:
        spacing = _spacing(now - point.scrape.observed_at, per_doubling)
        return spacing, point.scrape.observed_at // spacing

    yield points[0]
    earlier = points[0]
    for _, group in groupby(points, key=cell):
        members = [earlier, *group]
        # Without both its sides, a restart would pass for a quiet spell.
        if restarts := _restarts(members):
            yield from (restarts[0][0], restarts[-1][1])
        yield (earlier := members[-1])


def _restarts(points: Iterable[_Point]) -> list[tuple[_Point, _Point]]:
    return [pair for pair in pairwise(points) if restarted_between(pair[0].scrape, pair[1].scrape)]


def _thin_traffic(db: sqlite3.Connection, limit: int) -> int:
    """Requests go in whole slices, since a sample of single ones would look like a lighter load."""
    count, newest = db.execute("SELECT count(*), max(rowid) FROM requests").fetchone()
    if count <= limit:
        return 0
    size = max(limit // _SLICES, 1)
    slices = [number for [number] in db.execute("SELECT DISTINCT rowid / ? FROM requests", [size])]
    dropped = (
        (number * size, (number + 1) * size)
        for number in slices
        if number >= _FIRST_SLICES and number % _spacing(newest // size - number, _SLICES_PER_DOUBLING)
    )
    query = "DELETE FROM requests WHERE rowid >= ? AND rowid < ? AND role = 'traffic'"
    return max(db.executemany(query, dropped).rowcount, 0)


def _keep_newest(db: sqlite3.Connection, table: str, condition: str, limit: int) -> None:
    oldest_kept = (
        f"SELECT rowid FROM {table} WHERE {condition} ORDER BY rowid DESC LIMIT 1 OFFSET {limit - 1}"
    )
    db.execute(f"DELETE FROM {table} WHERE {condition} AND rowid > 1 AND rowid < ({oldest_kept})")


class WatchStore(RunWriter):
    """A run that is taken up again and again, and whose old records are rolled up so that it stays small."""

    def __init__(self, folder: Path, info: RunInfo, limits: Limits | None = None) -> None:
        super().__init__(folder, info)
        self._limits = limits or Limits()
        self._records_until_roll_up = 0.0
        with self._explaining_failure(), self._db:
            # A slow reader makes the write-ahead log grow; this lets it shrink again.
            self._db.execute(f"PRAGMA journal_size_limit={_JOURNAL_BYTES}")

    def write(self, records: Sequence[Record]) -> None:
        super().write(records)
        self._records_until_roll_up -= len(records)

    def commit(self, state: Mapping[str, bytes]) -> None:
        super().commit(state)
        if self._records_until_roll_up < 0:
            with self._explaining_failure(), self._db:
                self.dropped_traffic |= roll_up(self._db, self._limits) > 0
            self._records_until_roll_up = _ROLL_UP_SHARE * self._limits.scrapes
