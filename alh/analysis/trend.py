"""Follows one measure through a run, for many types at once, and reports those that get worse.

It takes samples from any source: a tick of requests, or the differences between scrapes of a replica.
"""

import numpy as np

from alh.analysis import alpha
from alh.analysis.change import Change
from alh.analysis.groups import Groups
from alh.analysis.history import History
from alh.analysis.journal import Journal
from alh.analysis.look import Look
from alh.analysis.measures import Measure
from alh.analysis.policy import Policy
from alh.analysis.recovery import Recovery
from alh.analysis.samples import MOMENTS, Sample
from alh.analysis.schedule import Schedule
from alh.analysis.series import LEAST_OBSERVATIONS, Levels
from alh.analysis.table import ratio
from alh.analysis.ticks import Span
from alh.analysis.tripwire import Tripwire
from alh.analysis.verdict import Evidence, Finding
from alh.analysis.wording import some_of

_LEAST_BINS = 4
_PATIENCE = 1.3  # an unclear shape waits until z is this many times its threshold
_PATIENCE_ONCE_ALERTED = 2.0
_MAX_NAMED_PER_LOOK = 12  # keeps one look short
_SMALL_FLEET = 8
_ENOUGH_SCRAPES = 60  # new readings that are always worth a look


class Trend:
    def __init__(self, measure: Measure, policy: Policy, journal: Journal, source: str | None = None) -> None:
        """`source` names the engine, where the samples come from its metrics and not from traffic."""
        self.measure = measure
        self.ruled_out: dict[str, float] = {}  # for each hot type, the drift that would have been caught
        # Losses that neither alerted nor were explained, by type (None for all), each with what to do.
        self.unexplained: dict[str | None, str] = {}
        self._history = History(MOMENTS)
        self._policy = policy
        self._journal = journal
        self._source = source
        self._schedule = Schedule() if source is None else Schedule(_ENOUGH_SCRAPES)
        self._recovery = Recovery(journal, self._history, source)
        self._load = 0.0
        self._rivals = 1
        self._reset_s = 0.0
        self._backlog = False
        self._tripwire: Tripwire | None = None

    def reset(self, at_s: float) -> None:
        """The engine restarted, or its cache was emptied."""
        if self._history.order:
            self._reset_s = at_s

    def add(self, span: Span, sample: Sample, rivals: int = 1) -> None:
        """`rivals` is how many trends like this one share the false-alarm rate."""
        self._load, self._rivals = span.load, rivals
        self._recovery.add(span, sample, self.measure)
        self._history.add(span, sample.keys, sample.moments, self._reset_s)
        jolted = self._tripwire is not None and self._tripwire.is_tripped(self._history.newest())
        if self._schedule.is_due(span, sample.moments[0].sum(), urgent=jolted or self._backlog):
            self._judge(span.end_s, last=False)

    def finish(self, now_s: float) -> None:
        # A fleet has too many trends to fit them all for each verdict, and its quiet ones can wait.
        if self._rivals <= _SMALL_FLEET or self._schedule.nearness > 0.5:
            self._judge(now_s, last=True)

    @property
    def _reported(self) -> set[str | None]:
        """The types with an open finding; None stands for a group, or for the engine."""
        return {f.prompt_type for f in self._journal.about(self.measure.signal, self._source or None)}

    def _judge(self, now_s: float, last: bool) -> None:
        self._backlog = False
        if len(self._history.order) < _LEAST_BINS or self._history.most_observations < LEAST_OBSERVATIONS:
            return
        if self._is_flat():
            self._schedule.nearness = 0.0
            self._set_tripwire(Levels.of(self._history.cells(), self.measure))
            return
        named = {name for name in self._reported if name is not None}
        chance = alpha.at_look(self._policy, self.measure.alpha_part, self._schedule.spans)
        look = Look(self._history, self.measure, named, chance / self._rivals, with_resets=self._reset_s > 0)
        self.ruled_out = look.ruled_out()

        rows = [row for row in look.worse_types() if look.singles[row] not in named]
        if len(rows) > _MAX_NAMED_PER_LOOK and not last:
            rows, self._backlog = rows[:_MAX_NAMED_PER_LOOK], not self.measure.hold_s
        for row in rows:
            self._consider(look, row, now_s, last)
        if not self._reported and (group := look.worse_group()) is not None:
            self._consider(look, group, now_s, last)
        self._note_load(look)
        self._plan_next(look)

    def _consider(self, look: Look, row: int, now_s: float, last: bool) -> None:
        if not (change := look.change(row)):
            return
        if change.at_new_load and not look.differs_from_the_rest(row):
            if last:
                self.ruled_out = {}
                self._journal.note(
                    f"{self._subject(look, row)}: {change.describe(self.measure)} The load has not been this "
                    "high before and has not come down since, so it may be the cause.",
                    topic=f"new load {self.measure.signal} {self._source}",
                )
            return
        # A finding keeps its shape, so an unclear one waits. That of a group only heralds its members' own.
        is_herald = row < 0 and row != Groups.ALL
        patience = _PATIENCE_ONCE_ALERTED if self._reported else _PATIENCE
        if change.clear or last or is_herald or look.strength[row] >= patience:
            self._report(look, row, change, now_s)

    def _is_flat(self) -> bool:
        """Most of a fleet's series never move by their minimum effect, and need no fit."""
        if self._source is None:
            return False
        _, weights, sums = self._history.cells()[:, :3, 0].T
        means = ratio(sums, weights)[weights > 0]
        return bool(np.ptp(means) < self.measure.min_effect * abs(self.measure.unit(means.max())))

    def _plan_next(self, look: Look) -> None:
        reported = self._reported
        pending = np.full(len(look.strength), not reported)
        if not self.measure.engine_wide:
            pending[: len(look.singles)] = [name not in reported for name in look.singles]
        # Once the alarm is up, naming further types is less pressing.
        self._schedule.nearness = look.nearness(pending) * (0.6 if reported else 1)
        self._set_tripwire(look.sums.levels)

    def _set_tripwire(self, levels: Levels) -> None:
        if not self.measure.hold_s:
            reported = self._reported
            silent = self._source is not None and bool(reported)  # an engine has only the one series
            watched = [not silent and name not in reported for name, _ in self._history.table.keys]
            self._tripwire = Tripwire(levels, np.array(watched), self.measure)

    def _report(self, look: Look, row: int, change: Change, now_s: float) -> None:
        members = look.members(row)
        follows_volume = look.follows_volume(row)
        volume = " Busier types lose more." if follows_volume else ""
        finding = Finding(
            signal=self.measure.signal,
            prompt_type=members[0] if row >= 0 else None,
            shape=change.shape,
            alerted_at_s=now_s,
            baseline=change.baseline,
            current=change.current,
            message=f"{self._subject(look, row)}: {change.describe(self.measure)}{self.measure.caveat}{volume}",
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

    def _subject(self, look: Look, row: int) -> str:
        if self._source is not None:
            return self._source or "The engine"
        members = look.members(row)
        if row >= 0:
            return members[0]
        is_all = len(members) == len(look.sums.by_volume())
        return "All traffic" if is_all else f"Some of {some_of(sorted(members))}"

    def _note_load(self, look: Look) -> None:
        cost, error = look.fitted.load_cost[Groups.ALL], look.fitted.load_cost_error[Groups.ALL]
        is_dip = self.measure.worse < 0 and cost > max(4 * error, self.measure.min_effect / 2)
        if is_dip and self._source is None:
            self._journal.note(
                f"The {self.measure.label} dips by about {cost:.1%} at peak load and comes back at low load. "
                "That is not drift.",
                topic=f"load {self.measure.signal}",
            )
