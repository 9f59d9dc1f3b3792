"""Means and percentiles of times, for many rows at once, in memory that stops growing.

Buckets are 1% wide, as in DDSketch (Masson, Rim and Lee, 2019). Only those in use are kept, each with the sum of
its times, so a mean is exact and a percentile is within 1%.
"""

from collections.abc import Sequence

import numpy as np

from alh.analysis.windows.table import Ints
from alh.model.batch import Floats

_SHORTEST_S = 1e-6
_GROWTH = 1.01
_BUCKETS = 4096  # in a row
_MOST_WAITING = 2000


class Histograms:
    def __init__(self) -> None:
        self._keys: Ints = np.zeros(0, np.intp)  # a row and a bucket each, in order
        self._counts: Floats = np.zeros(0)
        self._sums_s: Floats = np.zeros(0)
        self._waiting: list[tuple[Ints, Floats]] = []
        self._waiting_count = 0

    def add(self, rows: Ints, times_s: Floats) -> None:
        """A time that is unknown, negative or infinite is left out."""
        known = (times_s >= 0) & (times_s < np.inf)
        if not len(times_s := times_s[known]):
            return
        buckets = (np.log(np.maximum(times_s, _SHORTEST_S)) - np.log(_SHORTEST_S)) / np.log(_GROWTH)
        self._waiting.append(
            (rows[known] * _BUCKETS + buckets.clip(0, _BUCKETS - 1).astype(np.intp), times_s)
        )
        self._waiting_count += len(times_s)
        if self._waiting_count > max(_MOST_WAITING, len(self._keys)):
            self._settle()

    def move(self, rows: Ints, to: int) -> None:
        self._settle()
        moved = np.isin(self._keys // _BUCKETS, rows)
        self._merge(
            np.where(moved, to * _BUCKETS + self._keys % _BUCKETS, self._keys), self._counts, self._sums_s
        )

    def pooled(self) -> "Histograms":
        """With every row's times in row 0."""
        self._settle()
        pooled = Histograms()
        pooled._merge(self._keys % _BUCKETS, self._counts, self._sums_s)
        return pooled

    def figures(self, rows: int, percentiles: Sequence[float]) -> Floats:
        """For each of the first rows: its count, its mean and these percentiles, as `numpy.percentile` has them."""
        self._settle()
        table = np.full((rows, 2 + len(percentiles)), np.nan)
        table[:, 0] = counts = np.bincount(self._keys // _BUCKETS, self._counts, rows)[:rows]
        used = counts > 0
        table[used, 1] = np.bincount(self._keys // _BUCKETS, self._sums_s, rows)[:rows][used] / counts[used]
        ranks = np.outer(counts[used] - 1, np.array(percentiles) / 100)
        earlier, ends = (counts.cumsum() - counts)[used, None], self._counts.cumsum()
        below, above = (
            (self._sums_s / self._counts)[ends.searchsorted(earlier + whole, side="right")]
            for whole in (np.floor(ranks), np.ceil(ranks))
        )
        table[used, 2:] = below + (above - below) * (ranks % 1)
        return table

    def _settle(self) -> None:
        if self._waiting:
            keys, times_s = zip(*self._waiting, strict=True)
            counts = np.concatenate([self._counts, np.ones(self._waiting_count)])
            self._merge(np.concatenate([self._keys, *keys]), counts, np.concatenate([self._sums_s, *times_s]))
            self._waiting, self._waiting_count = [], 0

    def _merge(self, keys: Ints, counts: Floats, sums_s: Floats) -> None:
        self._keys, places = np.unique(keys, return_inverse=True)
        self._counts = np.bincount(places, counts).astype(np.float64, copy=False)
        self._sums_s = np.bincount(places, sums_s).astype(np.float64, copy=False)
