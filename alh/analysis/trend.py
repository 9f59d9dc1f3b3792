"""Follows one measure through a run, for many types at once, and reports those that get worse.

It takes samples from any source: a tick of requests, or the difference between two scrapes of a replica.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from alh.analysis import alpha
from alh.analysis.change import Change, examine
from alh.analysis.groups import Groups
from alh.analysis.history import History, Timeline
from alh.analysis.journal import Journal
from alh.analysis.measures import Measure, Scale
from alh.analysis.policy import Policy
from alh.analysis.recovery import Recovery
from alh.analysis.regression import Changes, Fit, fit
from alh.analysis.samples import MOMENTS, Sample
from alh.analysis.schedule import Schedule
from alh.analysis.series import Levels, Series, TypeSums
from alh.analysis.table import Bools, ratio
from alh.analysis.ticks import Span
from alh.analysis.tripwire import Tripwire
from alh.analysis.verdict import Evidence, Finding
from alh.batch import Floats
from alh.records import ALL_TRAFFIC

_ONSET_AGES = np.array([1, 2, 3, 5, 8, 12, 17, 23, 29, 35, 41])  # in bins
_LEAST_BINS = 4
_LEAST_EACH_SIDE = 8  # observations
_TESTS_PER_SPAN = 0.5  # overlapping candidates and looks, as independent tests; the benchmark checks it
_PATIENCE = 1.3  # an unclear shape waits until z is this many times its threshold
_POWER_Z = 1.28  # "would have been caught" means nine times in ten
_MAX_NAMED_PER_LOOK = 12  # keeps one look short
_PEERS = 6
_SMALL_FLEET = 8
_ENOUGH_SCRAPES = 20  # new spans that are always worth a look


@dataclass(frozen=True)
class _Look:
    sums: TypeSums
    groups: Groups
    series: Series
    timeline: Timeline
    fitted: Fit
    thresholds: Floats  # of z, for each group
    scores: Floats  # z over its threshold; zero where the change is too small or rests on too little


class Trend:
    def __init__(self, measure: Measure, policy: Policy, journal: Journal, source: str | None = None) -> None:
        """`source` names the engine, where the samples come from its metrics and not from traffic."""
        self.measure = measure
        self.history = History(MOMENTS)
        self.ruled_out: dict[str, float] = {}  # for each hot type, the drift that would have been caught
        self._policy = policy
        self._journal = journal
        self._source = source
        self._schedule = Schedule() if source is None else Schedule(_ENOUGH_SCRAPES)
        self._recovery = Recovery(journal, self.history, source)
        self._load = 0.0
        self._rivals = 1
        self._reset_s = 0.0
        self._named: set[str] = set()
        self._backlog = False
        self._tripwire: Tripwire | None = None

    def reset(self, at_s: float) -> None:
        """The engine restarted, or its cache was emptied."""
        if self.history.order:
            self._reset_s = at_s

    def add(self, span: Span, sample: Sample, rivals: int = 1) -> None:
        """`rivals` is how many trends like this one share the false-alarm rate."""
        self._load, self._rivals = span.load, rivals
        self._recovery.add(span, sample, self.measure)
        self.history.add(span, sample.keys, sample.moments, self._reset_s)
        jolted = self._tripwire is not None and self._tripwire.is_tripped(self.history.newest())
        if self._schedule.is_due(span, sample.moments[0].sum(), urgent=jolted or self._backlog):
            self._judge(span.end_s, last=False)

    def finish(self, now_s: float) -> None:
        # A fleet has too many trends to fit them all for each verdict, and its quiet ones can wait.
        if self._rivals <= _SMALL_FLEET or self._schedule.nearness > 0.5:
            self._judge(now_s, last=True)

    def _judge(self, now_s: float, last: bool) -> None:
        self._backlog = False
        found = self._journal.about(self.measure.signal, self._source or None)
        self._named = {finding.prompt_type for finding in found if finding.prompt_type is not None}
        if self._is_flat() or not (look := self._look()):
            return
        groups, journal, signal = look.groups, self._journal, self.measure.signal
        best = look.scores.argmax(axis=1)
        strength = look.scores.max(axis=1)
        examined = 0
        for row in np.argsort(-strength, kind="stable")[: int((strength >= 1).sum())].tolist():
            name = look.sums.names[groups.singles[row]] if row < len(groups.singles) else None
            if name is None or name in self._named or not self._stands_out(look, row, best[row]):
                continue
            if (examined := examined + 1) > _MAX_NAMED_PER_LOOK and not last:
                self._backlog = not self.measure.hold_s
                break
            if change := self._examine(look, row, last):
                self._named.add(name)
                self._report(look, row, change, now_s)
        pools = strength[len(groups.singles) :]
        if pools.max() >= 1 and not journal.about(signal, self._source or None):
            row = Groups.ALL if pools[-1] >= 1 else int(pools.argmax()) - len(pools)
            if change := self._examine(look, row, last):
                self._report(look, row, change, now_s)
        self._note_load(look)
        self._plan_next(look)
        margins = (look.thresholds + _POWER_Z) * look.fitted.error[:, 0]
        bounds = np.maximum(margins, self.measure.min_effect + _POWER_Z * look.fitted.error[:, 0])
        self.ruled_out = {look.sums.names[groups.singles[i]]: float(bounds[i]) for i in range(groups.hot)}

    def _plan_next(self, look: _Look) -> None:
        names = [look.sums.names[i] for i in look.groups.singles]
        reported = bool(self._journal.about(self.measure.signal, self._source or None))
        pending = np.full(len(look.scores), not reported)
        if not self.measure.engine_wide:
            pending[: len(names)] = [name not in self._named for name in names]
        fitted = look.fitted
        nearness = np.minimum(fitted.z / look.thresholds[:, None], fitted.certain / self.measure.min_effect)
        # Once the alarm is up, naming further types is less pressing.
        self._schedule.nearness = nearness[pending].max(initial=0) * (0.6 if reported else 1)
        self._set_tripwire(look.sums.levels)

    def _is_flat(self) -> bool:
        """Most of a fleet's series never move by their minimum effect, and need no fit."""
        if self._source is None or len(self.history.order) < _LEAST_BINS:
            return False
        cells = self.history.cells()[..., 0]
        means = ratio(cells[:, 2], cells[:, 1])[cells[:, 1] > 0]
        if not len(means) or np.ptp(means) >= self.measure.min_effect * abs(self.measure.unit(means.max())):
            return False
        self._schedule.nearness = 0.0
        self._set_tripwire(Levels.of(cells.sum(axis=0)[:, None], self.measure))
        return True

    def _set_tripwire(self, levels: Levels) -> None:
        if not self.measure.hold_s:
            # An engine has one series, and its finding names no type.
            silent = self._source is not None and bool(
                self._journal.about(self.measure.signal, self._source or None)
            )
            watched = np.array(
                [not silent and name not in self._named for name, _ in self.history.table.keys]
            )
            self._tripwire = Tripwire(levels, watched, self.measure)

    def _look(self) -> _Look | None:
        bins = len(self.history.order)
        if bins < _LEAST_BINS:
            return None
        timeline = self.history.timeline()
        sums = TypeSums(self.history, timeline, self.measure)
        if not sums.counts.any():
            return None
        named = np.array([name in self._named for name in sums.names])
        groups = Groups.choose(sums, named, with_suspects=not self.measure.engine_wide)
        series = sums.pooled(groups.members)
        changes = Changes.starting_at(bins - _ONSET_AGES[bins > _ONSET_AGES], timeline, self._reset_s > 0)
        peers = 0 if self.measure.engine_wide else min(_PEERS, len(groups.singles))
        fitted = fit(series, timeline, changes, self.measure.load_sd, peers if peers > 2 else 0)
        chance = (
            alpha.at_look(self._policy, self.measure.alpha_part, self._schedule.spans)
            / _TESTS_PER_SPAN
            / self._rivals
        )
        thresholds = -ndtri(chance * groups.alpha_shares)
        changed = changes.profiles > 0.5
        supported = np.minimum(series.count.T @ changed, series.count.T @ ~changed) >= _LEAST_EACH_SIDE
        scores = np.where(supported & self._is_large(fitted), fitted.z / thresholds[:, None], 0)
        return _Look(sums, groups, series, timeline, fitted, thresholds, scores)

    def _is_large(self, fitted: Fit) -> Bools:
        size = 1 - fitted.baseline if self.measure.scale is Scale.RELATIVE else 1.0
        return fitted.certain >= self.measure.min_effect * size

    def _stands_out(self, look: _Look, row: int, candidate: int) -> bool:
        if not self.measure.engine_wide:
            return look.sums.names != [ALL_TRAFFIC]
        highest = look.fitted.effect[:, candidate] + 2 * look.fitted.error[:, candidate]
        return bool(highest.min() < look.fitted.effect[row, candidate] / 2)

    def _examine(self, look: _Look, row: int, last: bool) -> Change | None:
        series = look.series.only(row % len(look.scores))
        change = examine(series, look.timeline, self.measure, self._reset_s > 0)
        return change if change and (change.clear or last or look.scores[row].max() >= _PATIENCE) else None

    def _report(self, look: _Look, row: int, change: Change, now_s: float) -> None:
        members = [look.sums.names[i] for i in np.flatnonzero(look.groups.members[row])]
        name = members[0] if row >= 0 else None
        subject = name if name is not None else self._subject(members, len(look.sums.by_volume()))
        follows_volume = _follows_volume(look, row)
        volume = " Busier types lose more." if follows_volume else ""
        finding = Finding(
            signal=self.measure.signal,
            prompt_type=name,
            shape=change.shape,
            alerted_at_s=now_s,
            baseline=change.baseline,
            current=change.current,
            message=f"{subject}: {change.describe(self.measure)}{self.measure.caveat}{volume}",
            evidence=Evidence.TRAFFIC if self._source is None else Evidence.METRICS,
            onset_s=change.onset_s,
            rate_per_hour=change.rate_per_hour,
            rate_interval=change.rate_interval,
            follows_volume=follows_volume,
            source=self._source or None,
        )
        self._journal.report(finding)
        if look.fitted.load_cost[row] < change.loss / 4:
            self._recovery.expect(finding, members, 0.0, 0.0)
        else:
            self._recovery.expect(finding, members, self._load, float(look.fitted.load_curve[row, -1]))

    def _subject(self, members: list[str], types: int) -> str:
        if self._source is not None:
            return self._source or "The engine"
        if len(members) == types:
            return "All traffic"
        more = f" and {len(members) - 5} more" if len(members) > 5 else ""
        return f"Some of {', '.join(sorted(members)[:5])}{more}"

    def _note_load(self, look: _Look) -> None:
        cost, error = look.fitted.load_cost[Groups.ALL], look.fitted.load_cost_error[Groups.ALL]
        if (
            self.measure.worse < 0
            and self._source is None
            and cost > max(4 * error, self.measure.min_effect / 2)
        ):
            self._journal.note(
                f"The {self.measure.label} dips by about {cost:.1%} at peak load and comes back at low load. "
                "That is not drift.",
                topic=f"load {self.measure.signal}",
            )


def _follows_volume(look: _Look, row: int) -> bool | None:
    groups, candidate = look.groups, int(look.scores[row].argmax())
    effect, error = look.fitted.effect[:, candidate], look.fitted.error[:, candidate]
    if groups.hot < 2 or not groups.members[Groups.COLD].any():
        return None
    gap, gap_error = effect[Groups.HOT] - effect[Groups.COLD], np.hypot(error[Groups.HOT], error[Groups.COLD])
    if gap > 2 * gap_error and (effect[: groups.hot] > 2 * error[: groups.hot]).sum() >= 2:
        return True
    return False if gap + 2 * gap_error < effect[row] / 2 else None
