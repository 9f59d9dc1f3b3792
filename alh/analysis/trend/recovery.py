"""Resolves one measure's alerts once it has come most of the way back, where the policy lets alerts resolve."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from alh.analysis.finding_log import FindingLog, Subject, subject
from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import LEAST_OBSERVATIONS, Levels
from alh.analysis.windows.history import History
from alh.analysis.windows.samples import MOMENTS, Sample
from alh.analysis.windows.ticks import Span
from alh.model.batch import Floats
from alh.model.verdict import Evidence, Finding, Signal

_REMAINING = 1 / 3  # of the loss; well below the alert, so that noise does not make it flap
_PRECISION = 1 / 6  # of the loss, as the standard error that a window must reach...
_CLEAR_Z = 3.0  # ...unless it is this far to one side already
_SHORTEST_WINDOW_S = 45.0  # so that one good scrape resolves nothing
_LIKE_LOAD = 0.8  # of the load at the alert
_LOAD_PATIENCE_S = 86_400.0  # a load that a whole day did not bring back may never come
_WORKING_DRAFTER = 1.5  # what AL has to approach, where it never had a baseline


@dataclass
class _Case:
    finding: Finding
    members: frozenset[str] | None  # None for all traffic
    load: float = 0.0  # a lower load would flatter it
    load_loss: float = 0.0  # what that load costs a healthy server
    since_s: float | None = None
    window: Floats = field(default_factory=lambda: np.zeros(MOMENTS))

    def covers(self, name: str) -> bool:
        return self.members is None or name in self.members


class Recovery:
    def __init__(self, finding_log: FindingLog, history: History, source: str | None = None) -> None:
        """`source` is as for `Trend`."""
        self._finding_log = finding_log
        self._history = history
        self._source = source
        self._cases: dict[Subject, _Case] = {}

    def expect(self, finding: Finding, members: list[str], load: float, load_loss: float) -> None:
        """Say more about a finding than it holds itself."""
        if self._finding_log.resolves:
            self._cases[subject(finding)] = _Case(finding, frozenset(members), load, load_loss)

    def add(self, span: Span, sample: Sample, measure: Measure) -> None:
        if not self._finding_log.resolves:
            return
        own = Evidence.TRAFFIC if self._source is None else Evidence.METRICS
        for finding in self._finding_log.about(measure.signal, self._source or None):
            if finding.evidence is own:
                members = None if finding.prompt_type is None else frozenset([finding.prompt_type])
                self._cases.setdefault(subject(finding), _Case(finding, members))
        for key, case in list(self._cases.items()):
            if _has_recovered(case, span, sample, measure):
                self._finding_log.resolve(key, span.end_s)
            if self._finding_log.get(key) is None:
                # The bad stretch would raise the same alert again, and blunt the next one.
                covered = [case.covers(name) for name, _ in self._history.table.keys]
                self._history.erase(np.flatnonzero(covered), case.finding.onset_s or 0.0)
                del self._cases[key]


def _has_recovered(case: _Case, span: Span, sample: Sample, measure: Measure) -> bool:
    finding = case.finding
    if span.load < _LIKE_LOAD * case.load and span.end_s < finding.alerted_at_s + _LOAD_PATIENCE_S:
        return False
    case.since_s = span.start_s if case.since_s is None else case.since_s
    case.window = case.window + sample.moments @ np.array([case.covers(name) for name, _ in sample.keys])
    if case.window[0] < LEAST_OBSERVATIONS or span.end_s - case.since_s < _SHORTEST_WINDOW_S:
        return False
    fallback = _WORKING_DRAFTER if measure.signal is Signal.ACCEPTANCE_LENGTH else 0.0
    baseline = measure.level(fallback if finding.baseline is None else finding.baseline)
    unit = float(measure.unit(np.array(baseline)))
    loss = max((measure.level(finding.current or 0.0) - baseline) / unit, measure.min_effect)
    seen = Levels.of(case.window[None, :, None], measure)
    spread = math.sqrt(seen.variance[0] * case.window[3]) / case.window[1]
    error = spread * abs(float(measure.unit(seen.mean)[0]) / unit)
    margin = _REMAINING * loss - ((seen.mean[0] - baseline) / unit - case.load_loss)
    if error > _PRECISION * loss and abs(margin) < _CLEAR_Z * error:
        return False
    case.since_s, case.window = None, np.zeros(MOMENTS)
    return bool(margin >= 0)
