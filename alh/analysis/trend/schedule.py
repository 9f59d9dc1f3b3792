"""When to scan. Scans cost time, so they come as fast as the evidence grows, and faster near an alert."""

import numpy as np

from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import Levels
from alh.analysis.windows.table import ratio
from alh.analysis.windows.ticks import Span
from alh.model.batch import Bools, Floats

_GROWTH = 0.16  # of the run so far; with less, a scan sees little that the last did not
_LONGEST_WAIT_S = 1200.0  # or an old watch would be slow to see a new fault
_JUMP_Z = 4.0  # a false trip costs only a scan
_JUMP_EFFECTS = 2  # times the minimum effect; a smaller step can wait its turn


class ScanSchedule:
    def __init__(self, enough_observations: float = 3000) -> None:
        self._enough_observations = enough_observations
        self.spans = 0
        self.nearness = 0.0  # how far the last scan got towards an alert, from 0 to 1
        self._looked_at_s = 0.0
        self._observations = self._observations_seen = 0.0
        self._was_urgent = False  # then one more follows, since a change seldom starts where a span does

    def is_due(self, span: Span, observations: float, urgent: bool = False) -> bool:
        """Call it once for each span, and scan if it says so."""
        self.spans += 1
        self._observations += observations
        haste = 7 if self.nearness > 0.75 else 3 if self.nearness > 0.45 else 1
        waited = (span.end_s - self._looked_at_s) * haste >= min(_GROWTH * span.end_s, _LONGEST_WAIT_S)
        news = self._observations - self._observations_seen
        grown = news * haste >= min(_GROWTH * self._observations / 2, self._enough_observations)
        due = urgent or self._was_urgent or (waited and grown)
        self._was_urgent = urgent
        if due:
            self._looked_at_s, self._observations_seen = span.end_s, self._observations
        return due


class JumpScreen:
    """A cheap test for a sudden large loss. It raises no alert: it only brings the next scan forward."""

    def __init__(self, levels: Levels, watched: Bools, measure: Measure) -> None:
        self._mean = levels.mean
        self._per_unit = (
            watched * measure.worse * ratio(np.ones(len(watched)), abs(measure.unit(levels.mean)))
        )
        self._variance = levels.variance * watched
        self._least_loss = _JUMP_EFFECTS * measure.min_effect * watched

    def is_tripped(self, moments: Floats) -> bool:
        """By any one stratum, or by all together."""
        _, w, wy, ww = moments[:4, : len(self._mean)]
        parts = np.array([(wy - self._mean * w) * self._per_unit, self._variance * ww, self._least_loss * w])
        excess, variance, least = np.column_stack([parts, parts.sum(axis=1)])
        return bool((excess > np.maximum(_JUMP_Z * np.sqrt(variance), least)).any())
