"""A cheap test for a sudden large loss. It raises no alert: it only brings the next scan forward."""

import numpy as np

from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import Levels
from alh.analysis.windows.table import ratio
from alh.model.batch import Bools, Floats

_Z = 4.0
_MINIMUM_EFFECTS = 2


class JumpScreen:
    def __init__(self, levels: Levels, watched: Bools, measure: Measure) -> None:
        self._mean = levels.mean
        self._per_unit = (
            watched * measure.worse * ratio(np.ones(len(watched)), abs(measure.unit(levels.mean)))
        )
        self._variance = levels.variance * watched
        self._least_loss = _MINIMUM_EFFECTS * measure.min_effect * watched

    def is_tripped(self, moments: Floats) -> bool:
        """By any one stratum, or by all together."""
        _, w, wy, ww = moments[:4, : len(self._mean)]
        parts = np.array([(wy - self._mean * w) * self._per_unit, self._variance * ww, self._least_loss * w])
        excess, variance, least = np.column_stack([parts, parts.sum(axis=1)])
        return bool((excess > np.maximum(_Z * np.sqrt(variance), least)).any())
