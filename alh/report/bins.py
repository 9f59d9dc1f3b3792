"""Sums over time in a fixed number of bins, which widen as a run goes on."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from alh.model.batch import Floats

BINS = 512
_MOST_POINTS = 100
_FEWEST_POINTS = 5


@dataclass(frozen=True)
class ChartSeries:
    times_s: Floats
    values: Floats  # NaN in a gap


class Bins:
    """Named tables with a row for each quantity and a column for each stretch of time."""

    def __init__(self) -> None:
        self.width_s = 1.0
        self.end_s = 0.0
        self._tables: dict[Hashable, Floats] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._tables

    def extend_to(self, end_s: float) -> None:
        self.end_s = max(self.end_s, end_s)
        while self.end_s >= self.width_s * BINS:
            self.width_s *= 2
            for table in self._tables.values():
                table[:, : BINS // 2] = table[:, ::2] + table[:, 1::2]
                table[:, BINS // 2 :] = 0

    def add(self, name: Hashable, times_s: Floats, *quantities: ArrayLike) -> None:
        """Row 0 counts records and later rows sum their quantities. A record with an unknown is skipped."""
        rows = np.array(np.broadcast_arrays(np.ones(len(times_s)), *quantities), dtype=np.float64)
        known = np.isfinite(rows).all(axis=0)
        if known.any():
            columns = self._columns(times_s[known])
            self._table(name, len(rows))[: len(rows)] += [
                np.bincount(columns, r, BINS) for r in rows[:, known]
            ]

    def tally(self, name: Hashable, times_s: Floats, rows: ArrayLike, row_count: int) -> None:
        """Counts each record in a row of its own choosing."""
        if len(times_s):
            np.add.at(self._table(name, row_count), (np.asarray(rows), self._columns(times_s)), 1)

    def drop(self, name: Hashable) -> None:
        self._tables.pop(name, None)

    def table(self, name: Hashable) -> Floats:
        """Up to the end of the run."""
        return self._tables[name][:, : int(self.end_s / self.width_s) + 1]

    def pooled(self, name: Hashable, points: float) -> tuple[Floats, Floats]:
        """The edges of about that many stretches, from the first record to the last, and their sums."""
        first, last = np.flatnonzero(self.table(name).any(axis=0))[[0, -1]]
        table = self.table(name)[:, : last + 1]
        used = last + 1 - first
        count = min(used, int(np.clip(points, _FEWEST_POINTS, _MOST_POINTS)))
        starts = first + np.arange(count) * used // count
        end = np.clip(self.end_s / self.width_s, starts[-1] + 0.5, last + 1)  # the last bin may be part full
        edges_s = np.append(starts, end) * self.width_s
        return edges_s, np.add.reduceat(table, starts, axis=1)

    def ratio(
        self, name: Hashable, above: int = 1, below: int = 0, noisy: bool = False
    ) -> ChartSeries | None:
        """One row over another, from pooled sums. `noisy` records get fewer points, with more in each."""
        if name not in self or not self.table(name)[below].any():
            return None
        records = self.table(name)[0]
        unbroken = np.count_nonzero(records) / 1.5  # more points would show gaps between regular readings
        edges_s, sums = self.pooled(name, min(unbroken, points_for(records.sum())) if noisy else unbroken)
        return ChartSeries(middles(edges_s), sums[above] / np.where(sums[below] > 0, sums[below], np.nan))

    def _columns(self, times_s: Floats) -> NDArray[np.intp]:
        return np.clip(times_s / self.width_s, 0, BINS - 1).astype(np.intp)

    def _table(self, name: Hashable, row_count: int) -> Floats:
        table = self._tables.get(name, np.zeros((0, BINS)))
        if len(table) < row_count:
            table = self._tables[name] = np.pad(table, ((0, row_count - len(table)), (0, 0)))
        return table


def middles(edges_s: Floats) -> Floats:
    return (edges_s[:-1] + edges_s[1:]) / 2


def points_for(requests: float) -> float:
    """More requests buy both more points and steadier ones: 1,000 give 10 points, and 90,000 give 100."""
    return float(np.sqrt(requests) / 3)
