"""One look at a measure's history: every group of types against every candidate change, and how they score."""

from __future__ import annotations

from collections.abc import Collection, Set
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from alh.analysis.stats.least_squares import Changes, fit
from alh.analysis.stats.measures import Measure
from alh.analysis.stats.noise_models import NoiseModels
from alh.analysis.stats.series import TypeSums
from alh.analysis.trend.change import Change, examine
from alh.analysis.trend.groups import Groups
from alh.analysis.trend.load_effects import Peaks, at_peaks
from alh.analysis.windows.history import Timeline
from alh.model.batch import Bools, Floats
from alh.model.records import ALL_TRAFFIC

# The candidate changes.
_ONSET_AGES = np.array([1, 2, 3, 5, 8, 12, 17, 23, 29, 35, 41])  # in bins; old neighbours fit alike
_LEAST_EACH_SIDE = 8  # observations, for a mean that is near normal
_BASELINE_REQUESTS, _BASELINE_S = 40, 600.0  # a baseline needs one, or it may be a single user's session
# The types whose noise is pooled. More would cost time and add little.
_PEERS = 6
_NOISE_PEERS = 40
# Thresholds.
_POWER_Z = 1.28  # "would have been caught" means nine times in ten
_APART_Z = 3.0  # for a difference between types, which is asked about at every finding
_DOUBTFUL = 1.5  # times the threshold, in the first fit; healthy sessions seldom end there
# A candidate this many spans old counts as one new test in each span. Measured on healthy simulated runs.
_SPANS_TO_RENEW = 6
_SPANS_FOR_A_TEST = (0.25, 16.0)


class Scan:
    """A *row* is a group's place in `groups`. The first rows are single types; the others may count from the end."""

    def __init__(
        self,
        sums: TypeSums,
        timeline: Timeline,
        measure: Measure,
        named: Set[str],
        wanted: Collection[str],
        chance: float,
        with_resets: bool,
    ) -> None:
        """`named` types already have a finding, and `wanted` ones need a bound even if they are not busy.

        `chance` is one span's share of the false-alarm rate.
        """
        self._measure = measure
        self.timeline = timeline
        self.sums = sums
        self._is_named = is_named = np.array([name in named for name in sums.names])
        self._wanted = wanted
        is_wanted = np.array([name in wanted for name in sums.names])
        self.groups = groups = Groups.choose(sums, is_named, is_wanted, measure.engine_wide)
        self.singles = [sums.names[i] for i in groups.singles]
        self._series = series = sums.pooled(groups.members)
        bins = len(timeline.time_s)
        changes = Changes.starting_at(bins - _ONSET_AGES[bins > _ONSET_AGES], timeline, with_resets)
        self._changes = changes.and_sharpest_step(
            series.take(np.flatnonzero(~groups.members[:, is_named].any(1)))
        )
        peers = 0 if measure.engine_wide or len(self.singles) < 3 else min(_PEERS, len(self.singles))
        self.fitted = fitted = fit(series, timeline, self._changes, measure.load_sd, peers)

        chances = chance * np.outer(groups.alpha_shares, self._spans_for_a_test())
        self._thresholds = -ndtri(chances) * measure.margin
        # A type that is no longer sent saw each change only so far, and is judged on that part.
        seen = series.count.T[..., None] > 0
        self._reach = (seen * self._changes.profiles).max(axis=1)
        changed = self._changes.profiles > self._reach[:, None] / 2
        before, after = ((series.count.T[..., None] * side).sum(axis=1) for side in (~changed, changed))
        self._supported = np.minimum(before, after) >= _LEAST_EACH_SIDE
        if not sums.blended:
            self._supported &= (before >= _BASELINE_REQUESTS) | (
                timeline.arrivals_s @ ~changed >= _BASELINE_S
            )
        self._eligible = self._supported & measure.is_large(fitted.certain * self._reach, fitted.baseline)
        scores = np.where(self._eligible, fitted.z / self._thresholds, 0)
        self._ways = np.minimum(fitted.z / self._thresholds, fitted.certain / measure.min_effect)
        self._best = scores.argmax(axis=1)
        self.strength = scores.max(axis=1)  # for each row; 1 or more is an alert
        self.sharpness = self.strength.copy()  # the same under the least noise, as shapes are told apart

    def allow_for_noise(self, rows: Bools) -> None:
        """Scores again those of `rows` that might alert, under the noise that the history leaves plausible."""
        suspects = np.flatnonzero(rows & (self.strength >= 1))
        if not len(suspects):
            return
        ranked = self.sums.by_volume()
        unnamed = ranked[~self._is_named[ranked]]
        peers = (unnamed if len(unnamed) else ranked)[:_NOISE_PEERS]
        series = self.sums.pooled(peers[:, None] == np.arange(len(self.sums.names)))
        shared = np.zeros((len(peers), len(self._changes.first_bin)))
        if len(groups := suspects[suspects >= len(self.singles)]):
            group = groups[self.strength[groups].argmax()]
            best = self._best[group]
            shared[:, best] = self.groups.members[group, peers] * self.fitted.effect[group, best]
        curve = self.fitted.load_curve[Groups.ALL]
        noise = NoiseModels(series, self.timeline, self._changes, self._measure, curve, shared)
        for row in suspects.tolist():
            own = self._series.take([row])
            if self.sums.blended:  # sessions are made of requests, and a reading of the counters holds many
                own = replace(own, count=np.maximum(own.count, self.timeline.arrivals[:, None]))
            z = np.minimum(noise.least_z(own), self.fitted.z[row])
            ways = z / self._thresholds[row]
            scores = ways * self._eligible[row]
            self._best[row], self.strength[row] = scores.argmax(), scores.max()
            self._ways[row] = np.minimum(ways, self.fitted.certain[row] / self._measure.min_effect)

    def peaks(self, row: int) -> Peaks | None:
        return at_peaks(self._series.take([row]), self.timeline, float(self.fitted.inflation[row]))

    def worse_types(self) -> list[int]:
        """The rows of single types that deserve a finding of their own, the clearest first."""
        strength = self.strength[: len(self.singles)]
        rows: list[int] = np.argsort(-strength, kind="stable")[: int((strength >= 1).sum())].tolist()
        if self._measure.engine_wide:
            return [row for row in rows if self.stands_apart[row]]
        return [] if self.sums.names == [ALL_TRAFFIC] else rows

    def worse_group(self) -> int | None:
        pools = self.strength[len(self.singles) :]
        if pools.max() < 1:
            return None
        return Groups.ALL if pools[Groups.ALL] >= 1 else int(pools.argmax()) - len(pools)

    def in_doubt(self) -> int | None:
        """The clearest loss that stands far out of the measured noise, and that only a rival model excuses."""
        doubts = np.where(self.strength < 1, self.sharpness, 0)
        row = int(doubts.argmax())
        return None if doubts[row] < _DOUBTFUL else row if row < len(self.singles) else row - len(doubts)

    def name(self, row: int) -> str | None:
        """None for a group."""
        return self.singles[row] if row >= 0 else None

    def members(self, row: int) -> list[str]:
        return [self.sums.names[i] for i in np.flatnonzero(self.groups.members[row])]

    def change(self, row: int) -> Change | None:
        return examine(self._series.take([row]), self.timeline, self._measure, self._changes.with_resets)

    def nearness(self, rows: Bools) -> float:
        """How far the worst of these rows is on the way to an alert, from 0 to 1 or more."""
        return float(self._ways[rows].max(initial=0))

    def ruled_out(self) -> dict[str, float]:
        """For each hot type, the loss that a steady drift from the start could not have reached unseen."""
        rows = [row for row, name in enumerate(self.singles) if row < self.groups.hot or name in self._wanted]
        error = (self.fitted.error * self._reach)[rows, 0]
        bounds = np.maximum(self._thresholds[rows, 0] * error, self._measure.min_effect) + _POWER_Z * error
        bounds = np.where(self._supported[rows, 0], bounds, np.maximum(bounds, 1))
        return {self.singles[row]: bound for row, bound in zip(rows, bounds.tolist(), strict=True)}

    def follows_volume(self, row: int) -> bool | None:
        """Whether busier types lose more; None where the data cannot tell."""
        hot = self.groups.hot
        if hot < 2 or not self.groups.members[Groups.COLD].any():
            return None
        effect, error = self.fitted.effect[:, self._best[row]], self.fitted.error[:, self._best[row]]
        gap = effect[Groups.HOT] - effect[Groups.COLD]
        doubt = _APART_Z * np.hypot(error[Groups.HOT], error[Groups.COLD])
        if gap > max(doubt, effect[Groups.HOT] / 2) and (effect[:hot] > 2 * error[:hot]).sum() >= 2:
            return True
        return False if gap + doubt < effect[row] / 2 else None

    def _spans_for_a_test(self) -> Floats:
        """An old candidate sees almost the same data at each scan, so looking again costs it little."""
        start_s, end_s = self.timeline.start_s, self.timeline.end_s
        span_s = max(np.mean(end_s[-3:] - start_s[-3:]), 1e-3)
        age = (end_s[-1] - start_s[self._changes.first_bin]) / span_s
        spans: Floats = np.clip(age / _SPANS_TO_RENEW, *_SPANS_FOR_A_TEST)
        return spans

    @cached_property
    def stands_apart(self) -> Bools:
        """The rows whose loss the other types are spared. Their difference is fitted, so load cancels."""
        own, rest = self._series, self.sums.pooled(~self.groups.members)
        difference = replace(own, loss=own.loss - rest.loss, variance=own.variance + rest.variance)
        fitted = fit(difference, self.timeline, self._changes, self._measure.load_sd)
        best = np.arange(len(self._best)), self._best
        apart: Bools = (fitted.z[best] >= _APART_Z) & (fitted.effect[best] > self.fitted.effect[best] / 2)
        return apart
