"""Follows one measure through a run, for many types at once, and reports those that get worse.

It takes samples from any source: a tick of requests, or the differences between scrapes of a replica.
"""

from collections.abc import Collection

import numpy as np

from alh.analysis.coverage import as_change, checked, unchecked
from alh.analysis.finding_log import FindingLog
from alh.analysis.stats import alpha
from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import LEAST_OBSERVATIONS, Levels, TypeSums, only_collapses
from alh.analysis.trend.collapse import collapses
from alh.analysis.trend.findings import TrendFindings
from alh.analysis.trend.groups import Groups
from alh.analysis.trend.recovery import Recovery
from alh.analysis.trend.scan import Scan
from alh.analysis.trend.schedule import JumpScreen, ScanSchedule
from alh.analysis.windows.history import History
from alh.analysis.windows.samples import MOMENTS, SIZES, Sample
from alh.analysis.windows.table import ratio
from alh.analysis.windows.ticks import Span
from alh.model.batch import Bools
from alh.model.policy import Policy
from alh.model.verdict import Coverage

# When to scan.
_LEAST_BINS = 4  # a level, a change, and some noise to judge them by
_ENOUGH_SCRAPES = 60  # new readings that are always worth a scan
_SMALL_FLEET = 8  # engines, each of whose trends can be fitted for every verdict
# When to alert. A finding keeps its shape, so an unclear one waits until z is this many times its threshold.
_PATIENCE = 1.3
_PATIENCE_ONCE_ALERTED = 2.0  # somebody is looking already
_PEAK_Z = 4.0  # for a loss at peak load to be spoken of...
_GROSS_PEAK_Z = 6.0  # ...and to alert, since that test has no share of the false-alarm rate

_BY_LOAD = "That is no more than a higher load may explain."
_WITH_LOAD = (
    "It came with more load and has not gone. Go on until the load is back where it was, "
    "or repeat the run at a steady load."
)
_TOO_NOISY = "The history is too short or too noisy to tell that from chance. Go on for longer."


class Trend:
    def __init__(
        self, measure: Measure, policy: Policy, finding_log: FindingLog, source: str | None = None
    ) -> None:
        """`source` names the engine, where the samples come from its metrics and not from traffic."""
        self.ruled_out: dict[str, float] = {}  # for each hot type, the drift that would have been caught
        # Losses that neither alerted nor were explained, by type (None for all), each with what to do.
        self.unexplained: dict[str | None, str] = {}
        self.measure = measure
        self._history = History(MOMENTS + SIZES)
        self._policy = policy
        self._source = source
        self._schedule = ScanSchedule() if source is None else ScanSchedule(_ENOUGH_SCRAPES)
        self._recovery = Recovery(finding_log, self._history, source)
        self._findings = TrendFindings(measure, finding_log, self._recovery, source)
        self._hot_types: Collection[str] = ()
        self._load = 0.0
        self._rivals = 1
        self._reset_s = 0.0
        self._jump_screen: JumpScreen | None = None

    def reset(self, at_s: float) -> None:
        """The engine restarted, or its cache was emptied."""
        if self._history.order:
            self._reset_s = at_s

    def forget(self, name: str, since_s: float) -> None:
        """A bad stretch of one type, whose cause is gone."""
        is_its = [each == name for each, _ in self._history.table.keys]
        self._history.erase(np.flatnonzero(is_its), since_s)

    def add(self, span: Span, sample: Sample, rivals: int = 1) -> None:
        """`rivals` is how many trends like this one share the false-alarm rate."""
        self._load, self._rivals = span.load, rivals
        self._recovery.add(span, sample, self.measure)
        self._history.add(span, sample.keys, sample.with_sizes(span), self._reset_s)
        jolted = self._jump_screen is not None and self._jump_screen.is_tripped(self._history.newest())
        if self._schedule.is_due(span, sample.moments[0].sum(), urgent=jolted):
            self._judge(span.end_s, last=False)

    def finish(self, now_s: float, hot_types: Collection[str] = ()) -> None:
        """`hot_types` get a place in `ruled_out`, even where others have more observations of this measure."""
        self._hot_types = hot_types
        if self.wants_last_scan:
            self._judge(now_s, last=True)

    @property
    def wants_last_scan(self) -> bool:
        """A fleet has too many trends to fit them all for each verdict, and its quiet ones can wait."""
        return self._rivals <= _SMALL_FLEET or self._schedule.nearness > 0.5

    def coverage(self, detail: str) -> Coverage:
        """Of an engine's series, once it is finished."""
        measure, source = self.measure, self._source
        if self.unexplained:
            return unchecked(measure.signal, " ".join(self.unexplained.values()), source=source)
        change = as_change(measure, max(self.ruled_out.values(), default=measure.min_effect))
        return checked(measure.signal, detail, source=source, smallest_change=change)

    def _judge(self, now_s: float, last: bool) -> None:
        history, measure = self._history, self.measure
        if len(history.order) < 2 or history.most_observations < LEAST_OBSERVATIONS:
            return
        chance = alpha.at_scan(self._policy, measure.alpha_part, self._schedule.spans) / self._rivals
        levels = Levels.of(history.cells(), measure)
        if measure.collapse is not None:
            for collapse in collapses(history, levels, measure, chance):
                self._findings.collapse(collapse, now_s)
        followed = ~only_collapses([name for name, _ in history.table.keys], measure)
        can_fit = len(history.order) >= _LEAST_BINS and (levels.count[followed] >= LEAST_OBSERVATIONS).any()
        if can_fit and not self._is_flat():
            self._scan(levels, chance, now_s, last)
        else:
            self._schedule.nearness, self.unexplained = 0.0, {}
        self._set_jump_screen(levels)

    def _scan(self, levels: Levels, chance: float, now_s: float, last: bool) -> None:
        named = {name for name in self._findings.reported if name is not None}
        timeline = self._history.timeline()
        sums = TypeSums(self._history, levels, timeline, self.measure, blended=self._source is not None)
        scan = Scan(sums, timeline, self.measure, named, self._hot_types, chance, self._reset_s > 0)
        self.ruled_out, self.unexplained = scan.ruled_out(), {}
        scan.allow_for_noise(self._pending(scan, nameable=True))

        for row in scan.worse_types():
            if scan.singles[row] not in named:
                self._consider(scan, row, now_s, last)
        if not self._findings.reported and (group := scan.worse_group()) is not None:
            self._consider(scan, group, now_s, last)
        if not self._findings.reported and not self.measure.leaks_only:
            self._judge_peaks(scan, now_s, last)
        doubted = scan.in_doubt() if last and not self._findings.reported else None
        if doubted is not None and (change := scan.change(doubted)):
            self._leave_open(scan, doubted, change.describe(self.measure), _TOO_NOISY)
        self._findings.note_prompts(scan)
        # Once the alarm is up, naming further types is less pressing.
        nearness = scan.nearness(self._pending(scan, nameable=not self.measure.engine_wide))
        self._schedule.nearness = nearness * (0.6 if self._findings.reported else 1)

    def _pending(self, scan: Scan, nameable: bool) -> Bools:
        """The rows that could still raise an alert."""
        reported = self._findings.reported
        pending = np.full(len(scan.strength), not reported)
        if nameable:
            pending[: len(scan.singles)] = [name not in reported for name in scan.singles]
        return pending

    def _consider(self, scan: Scan, row: int, now_s: float, last: bool) -> None:
        if not (change := scan.change(row)):
            return
        if change.load_rise is not None and not scan.stands_apart[row]:
            if last:
                self._leave_to_load(scan, row, change.describe(self.measure), change.loss, change.load_rise)
            return
        is_herald = row < 0 and row != Groups.ALL  # of its members' own findings, so its shape matters less
        patience = _PATIENCE_ONCE_ALERTED if self._findings.reported else _PATIENCE
        if change.clear or last or is_herald or max(scan.strength[row], scan.sharpness[row]) >= patience:
            self._findings.change(scan, row, change, now_s, self._load)

    def _judge_peaks(self, scan: Scan, now_s: float, last: bool) -> None:
        """A scan fits away whatever follows load. This asks whether that much may."""
        measure = self.measure
        rows = [Groups.ALL, *(range(scan.groups.hot) if len(scan.singles) > 1 and measure.worse < 0 else ())]
        for row in rows:
            may_be_gross = np.ptp(scan.fitted.load_curve[row]) > measure.dip_limit / 4
            if not (last or may_be_gross) or not (peaks := scan.peaks(row)):
                continue
            if peaks.loss < max(_PEAK_Z * peaks.error, measure.min_effect / 2):
                continue
            limit = measure.dip_limit if peaks.came_back else measure.load_limit
            if measure.share(peaks.loss, peaks.values(measure)[0]) >= limit:
                if peaks.loss >= _GROSS_PEAK_Z * peaks.error and peaks.loss >= measure.min_effect:
                    self._findings.peaks(scan, row, peaks, now_s)
                    if row == Groups.ALL:
                        return
            elif peaks.came_back:
                if row == Groups.ALL and measure.worse < 0:
                    self._findings.note_dip(peaks)
            elif last and peaks.lasts and peaks.loss >= measure.min_effect and None not in self.unexplained:
                self._leave_to_load(scan, row, peaks.describe(measure), peaks.loss, peaks.rise)

    def _leave_to_load(self, scan: Scan, row: int, what: str, loss: float, rise: float) -> None:
        """A loss came with a rise in log load, and the load has not come down to show whether it goes."""
        # Requests are expected to take longer, and to hold more memory, under more load.
        if self.measure.worse > 0 and (self.measure.leaks_only or loss <= self.measure.elasticity * rise):
            self._findings.note(f"{self._findings.subject(scan, row)}: {what} {_BY_LOAD}", "load")
        else:
            self._leave_open(scan, row, what, _WITH_LOAD)

    def _leave_open(self, scan: Scan, row: int, what: str, why: str) -> None:
        for name in scan.members(row):
            self.ruled_out.pop(name, None)
        subject = self._findings.subject(scan, row)
        self.unexplained.setdefault(scan.name(row), f"{subject}: {what} {why}")

    def _is_flat(self) -> bool:
        """Most of a fleet's series never move by their minimum effect, and need no fit."""
        if self._source is None:
            return False
        _, weights, sums = self._history.cells()[:, :3, 0].T
        means = ratio(sums, weights)[weights > 0]
        return bool(np.ptp(means) < self.measure.min_effect * abs(self.measure.unit(means.max())))

    def _set_jump_screen(self, levels: Levels) -> None:
        if not self.measure.hold_s:
            reported = self._findings.reported
            silent = self._source is not None and bool(reported)  # an engine has only the one series
            watched = [not silent and name not in reported for name, _ in self._history.table.keys]
            self._jump_screen = JumpScreen(levels, np.array(watched), self.measure)
