"""From sums per stratum to series of losses: one for each type, or for any group of types.

Every stratum is measured against its own level before it is pooled, so a change in the mix moves nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from alh.analysis.stats.measures import Measure
from alh.analysis.stats.prompt_changes import PromptChanges
from alh.analysis.windows.history import History, Timeline
from alh.analysis.windows.samples import MOMENTS
from alh.analysis.windows.table import Ints, number, ratio, sum_by
from alh.model.batch import Bools, Floats
from alh.model.records import MIXED_TRAFFIC
from alh.model.verdict import Signal

_OVERALL_OBSERVATIONS = 2  # what the whole run's spread is worth, where bins are too sparse to show one
_PRIOR_OBSERVATIONS = 10  # how many of its own a stratum needs to outweigh the others' spread
LEAST_OBSERVATIONS = 3  # for a spread
_LEAST_MEASURED_SHARE = 0.04  # of the floor; a cache that has not missed yet still may
MEMORY_S = 1200.0  # of the least wander; a slower one could not be told from a drift
_COMMON_WANDER = 0.2  # the share of slow variance that all types have in common


@dataclass(frozen=True)
class Levels:
    """Each key's mean, the variance of one observation's loss, and the number of observations."""

    mean: Floats
    variance: Floats
    count: Floats
    measured_variance: Floats  # `variance`, before the measure's floor

    @classmethod
    def of(cls, cells: Floats, measure: Measure) -> Levels:
        """`cells` is bins by moments by keys. Spread is measured locally, so a change is not taken for noise."""
        totals = cells.sum(axis=0)
        count, w, wy, ww = totals[:4]
        mean = ratio(wy, w)
        scale = ratio(count, ww * measure.unit(mean) ** 2)
        overall = _scatter(totals) @ scale / max(np.maximum(count - 1, 0).sum(), 1)
        # Within pairs of neighbours, since a bin may hold one observation. Each bin is then in two pairs.
        pairs = cells[1:] + cells[:-1] if len(cells) > 1 else cells[[0, 0]]
        within = _scatter(pairs.swapaxes(0, 1)).sum(axis=0) * scale / 2
        freedom = np.maximum(pairs[:, 0] - 1, 0).sum(axis=0) / 2
        pooled = (within.sum() + _OVERALL_OBSERVATIONS * overall) / (freedom.sum() + _OVERALL_OBSERVATIONS)
        variance = (within + _PRIOR_OBSERVATIONS * pooled) / (freedom + _PRIOR_OBSERVATIONS)
        return cls(mean, np.maximum(variance, measure.least_sd**2), count, variance)


def _scatter(moments: Floats) -> Floats:
    """The squares in the linearised variance of a ratio of sums (Cochran, Sampling Techniques, chapter 6)."""
    _, w, wy, ww, wwy, wwyy = moments[:MOMENTS]
    mean = ratio(wy, w)
    squares: Floats = np.maximum(wwyy - mean * (2 * wwy - mean * ww), 0)
    return squares


@dataclass(frozen=True)
class Series:
    """Arrays of bins by series, or one entry for each series."""

    loss: Floats
    variance: Floats  # from sampling alone; infinite for an empty bin
    count: Floats
    slow_variance: Floats  # of the wander
    memory_s: Floats
    wander_seen: Floats  # the share of its spread that is left in a bin's mean
    level: Floats
    measured_share: Floats  # of `variance`; the rest is the measure's floor

    def take(self, indices: Ints | list[int]) -> Series:
        return Series(*(array[..., indices] for array in vars(self).values()))


def only_collapses(names: list[str], measure: Measure) -> Bools:
    """Marks the types whose own prompts move this measure too far for any lesser loss to count."""
    is_mixed = np.array([name == MIXED_TRAFFIC for name in names], dtype=bool)
    marked: Bools = measure.collapse_only | (is_mixed & (measure.signal is Signal.ACCEPTANCE_LENGTH))
    return marked


class TypeSums:
    """What is needed to pool any set of types."""

    def __init__(
        self, history: History, levels: Levels, timeline: Timeline, measure: Measure, blended: bool
    ) -> None:
        """`blended` says that the observations are readings of an engine's counters, and not requests."""
        cells = history.cells()
        count, w, wy, ww = (cells[:, moment] for moment in range(4))
        self.names, codes = number([name for name, _ in history.table.keys])
        usable = (levels.count >= LEAST_OBSERVATIONS) & ~only_collapses(self.names, measure)[codes]
        precision = usable * ratio(w.sum(axis=0), ww.sum(axis=0) * levels.variance)  # for a unit of weight
        unit = np.where(usable, measure.unit(levels.mean), 1)
        weights, losses = precision * w, precision / unit * (wy - levels.mean * w)
        losses += weights * _load_offsets(weights, losses, timeline.loads * measure.load_sd)
        parts = np.array([losses, weights, precision**2 * levels.variance * ww, count * usable])
        self._parts = sum_by(codes, parts)
        self.blended = blended
        self.prompts = PromptChanges(cells[:, MOMENTS:], codes, blended)
        self._parts[0] -= self.prompts.explain(self._parts[0], self._parts[1], measure.prompt_limit)
        variances = parts[2].sum(axis=0)
        measured = variances * np.maximum(levels.measured_variance / levels.variance, _LEAST_MEASURED_SHARE)
        self._measured = np.array([np.bincount(codes, measured), np.bincount(codes, variances)])
        self.counts: Floats = self._parts[3].sum(axis=0)
        self._level_sums = np.bincount(codes, levels.mean * levels.count * usable)
        self._slow_variance = measure.slow_sd**2
        self._common = 1.0 if measure.engine_wide else _COMMON_WANDER

    def by_volume(self) -> Ints:
        return np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]

    def pooled(self, members: Bools) -> Series:
        """A series for each row of `members`, which marks types."""
        membership = members.T.astype(np.float64)
        loss, weight, variance, count = self._parts @ membership
        weights = self._parts[1].sum(axis=0)
        concentration = ratio(weights**2 @ membership, (weights @ membership) ** 2, 1.0)
        return Series(
            loss=ratio(loss, weight),
            variance=ratio(variance, weight**2, np.inf),
            count=count,
            slow_variance=self._slow_variance * (self._common + (1 - self._common) * concentration),
            memory_s=np.full(len(members), MEMORY_S),
            wander_seen=np.ones_like(loss),
            level=ratio(self._level_sums @ membership, self.counts @ membership),
            measured_share=ratio(self._measured[0] @ membership, self._measured[1] @ membership, 1.0),
        )

    def screen(self, against_all: bool) -> Floats:
        """Each type's largest z for "later is worse than earlier", with no regard to load or wander."""
        parts = self._parts[:3].copy()
        if against_all:
            parts[0] -= parts[1] * ratio(parts[0].sum(axis=1), parts[1].sum(axis=1))[:, None]
        running = parts.cumsum(axis=1)
        before, after = running[:, :-1], running[:, -1:] - running[:, :-1]
        # The difference of two means, multiplied through by both weights.
        gap = after[0] * before[1] - before[0] * after[1]
        variance = np.maximum(after[2] * before[1] ** 2 + before[2] * after[1] ** 2, 0)
        z: Floats = ratio(gap, np.sqrt(variance)).max(axis=0, initial=0)
        return z


def _load_offsets(weights: Floats, losses: Floats, loads: Floats) -> Floats:
    """What the loads that each stratum happened to meet added to its mean, by a within-strata regression."""
    totals = weights.sum(axis=0)
    met = ratio(loads.T @ weights, totals)
    information = (loads.T * weights.sum(axis=1)) @ loads - (met * totals) @ met.T + np.eye(len(met))
    offsets: Floats = np.linalg.solve(information, loads.T @ losses.sum(axis=1)) @ met
    return offsets
