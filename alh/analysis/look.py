"""One look at a measure's history: every group of types against every candidate change, and how they score."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from alh.analysis.change import Change, examine
from alh.analysis.groups import Groups
from alh.analysis.history import History
from alh.analysis.measures import Measure, Scale
from alh.analysis.regression import Changes, fit
from alh.analysis.series import TypeSums
from alh.analysis.table import Bools
from alh.records import ALL_TRAFFIC

_ONSET_AGES = np.array([1, 2, 3, 5, 8, 12, 17, 23, 29, 35, 41])  # in bins
_LEAST_EACH_SIDE = 8  # observations
_PATIENCE = 1.3  # an unclear shape waits until z is this many times its threshold
_POWER_Z = 1.28  # "would have been caught" means nine times in ten
_PEERS = 6
_APART_Z = 3.0


class Look:
    """A *row* is a group's place in `groups`. The first rows are single types; the others may count from the end."""

    def __init__(
        self, history: History, measure: Measure, named: Set[str], chance: float, with_resets: bool
    ) -> None:
        """`named` types already have a finding, and `chance` is this look's share of the false-alarm rate."""
        self._measure = measure
        self._with_resets = with_resets
        self._timeline = timeline = history.timeline()
        self.sums = sums = TypeSums(history, timeline, measure)
        is_named = np.array([name in named for name in sums.names])
        self.groups = groups = Groups.choose(sums, is_named, measure.engine_wide)
        self.singles = [sums.names[i] for i in groups.singles]
        self._series = series = sums.pooled(groups.members)
        bins = len(timeline.time_s)
        self._changes = Changes.starting_at(bins - _ONSET_AGES[bins > _ONSET_AGES], timeline, with_resets)
        peers = 0 if measure.engine_wide or len(self.singles) < 3 else min(_PEERS, len(self.singles))
        self.fitted = fitted = fit(series, timeline, self._changes, measure.load_sd, peers)

        self._thresholds = -ndtri(chance * groups.alpha_shares)
        changed = self._changes.profiles > 0.5
        supported = np.minimum(series.count.T @ changed, series.count.T @ ~changed) >= _LEAST_EACH_SIDE
        size = 1 - fitted.baseline if measure.scale is Scale.RELATIVE else 1.0
        large = fitted.certain >= measure.min_effect * size
        scores = np.where(supported & large, fitted.z / self._thresholds[:, None], 0)
        self._best = scores.argmax(axis=1)
        self.strength = scores.max(axis=1)  # for each row; 1 or more is an alert

    def worse_types(self) -> list[int]:
        """The rows of single types that deserve a finding of their own, the clearest first."""
        strength = self.strength[: len(self.singles)]
        rows: list[int] = np.argsort(-strength, kind="stable")[: int((strength >= 1).sum())].tolist()
        if self._measure.engine_wide:
            return [row for row in rows if self._differs_from_the_rest[row]]
        return [] if self.sums.names == [ALL_TRAFFIC] else rows

    def worse_group(self) -> int | None:
        pools = self.strength[len(self.singles) :]
        if pools.max() < 1:
            return None
        return Groups.ALL if pools[Groups.ALL] >= 1 else int(pools.argmax()) - len(pools)

    def members(self, row: int) -> list[str]:
        return [self.sums.names[i] for i in np.flatnonzero(self.groups.members[row])]

    def change(self, row: int, patient: bool) -> Change | None:
        """None where the change does not hold, or where a patient caller should wait for its shape."""
        series = self._series.only(row % len(self.strength))
        change = examine(series, self._timeline, self._measure, self._with_resets)
        waits = change and not change.clear and patient and self.strength[row] < _PATIENCE
        return None if waits else change

    def nearness(self, rows: Bools) -> float:
        """How far the worst of these rows is on the way to an alert, from 0 to 1 or more."""
        fitted = self.fitted
        ways = np.minimum(fitted.z / self._thresholds[:, None], fitted.certain / self._measure.min_effect)
        return float(ways[rows].max(initial=0))

    def ruled_out(self) -> dict[str, float]:
        """For each hot type, the loss that a steady drift from the start could not have reached unseen."""
        error = self.fitted.error[:, 0]
        bounds = np.maximum(self._thresholds * error, self._measure.min_effect) + _POWER_Z * error
        return {name: float(bounds[row]) for row, name in enumerate(self.singles[: self.groups.hot])}

    def follows_volume(self, row: int) -> bool | None:
        """Whether busier types lose more; None where the data cannot tell."""
        hot = self.groups.hot
        if hot < 2 or not self.groups.members[Groups.COLD].any():
            return None
        effect, error = self.fitted.effect[:, self._best[row]], self.fitted.error[:, self._best[row]]
        gap = effect[Groups.HOT] - effect[Groups.COLD]
        doubt = 2 * np.hypot(error[Groups.HOT], error[Groups.COLD])
        if gap > max(doubt, effect[Groups.HOT] / 2) and (effect[:hot] > 2 * error[:hot]).sum() >= 2:
            return True
        return False if gap + doubt < effect[row] / 2 else None

    @cached_property
    def _differs_from_the_rest(self) -> Bools:
        """For each single type. The difference is fitted, so whatever all types share cancels."""
        rows = np.arange(len(self.singles))
        own, rest = (
            self.sums.pooled(side) for side in (self.groups.members[rows], ~self.groups.members[rows])
        )
        difference = replace(own, loss=own.loss - rest.loss, variance=own.variance + rest.variance)
        apart = fit(difference, self._timeline, self._changes, self._measure.load_sd, peers=0)
        best = rows, self._best[rows]
        differs: Bools = (apart.z[best] >= _APART_Z) & (apart.effect[best] > self.fitted.effect[best] / 2)
        return differs
