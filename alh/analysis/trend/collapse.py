"""Finds a measure that has lost most of what it had to lose, which no load or change of prompts excuses.

It compares each type's plain means, so it sees what a new stratum or a new baseline would hide from a look.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import Levels
from alh.analysis.windows.history import History
from alh.analysis.windows.table import number, ratio, sum_by
from alh.model.batch import Floats

_LEAST_TO_LOSE = 0.2  # on the measure's own scale; most of next to nothing is no collapse
_LEAST_OBSERVATIONS = 8  # on each side, where they are independent
_MOST_ALIKE = 16.0  # observations that count as one, as those of a session do


@dataclass(frozen=True)
class Collapse:
    name: str | None  # None for all types together
    onset_s: float
    baseline: float
    current: float


def collapses(history: History, levels: Levels, measure: Measure, chance: float) -> list[Collapse]:
    """Of single types, or else of all together. Each is held against its own earlier mean."""
    assert measure.collapse is not None
    floor, cells = measure.bounds[0], history.cells()
    names, codes = number([name for name, _ in history.table.keys])
    count, w, wy, ww = cells[:, :4].swapaxes(0, 1)
    variances = ww * (levels.variance * measure.unit(levels.mean) ** 2)
    parts = sum_by(codes, np.array([count, w, wy - floor * w, variances]))
    running = parts.cumsum(axis=1)
    before, after = running[:, :-1], running[:, -1:] - running[:, :-1]  # for each place to split the run

    weights = np.where(before[0] > 0, after[1], 0)
    share = ratio(weights, before[1])
    seen = np.minimum(before[0], after[0])
    sums = np.array([seen, weights, share * before[2], after[2], after[3] + share**2 * before[3]]) * (
        weights > 0
    )
    seen, weights, expected, found, variance = np.concatenate([sums, sums.sum(axis=2, keepdims=True)], axis=2)
    fell = (expected >= _LEAST_TO_LOSE * weights) & (found <= (1 - measure.collapse) * expected)
    fell &= seen >= _LEAST_OBSERVATIONS
    if not fell.any():
        return []

    z = ratio(expected - found, np.sqrt(variance))
    raw = ww * (levels.measured_variance * measure.unit(levels.mean) ** 2)
    alike = _alike(parts[1], parts[2], sum_by(codes, raw))[:, None]
    threshold = -ndtri(chance / z.size)
    z = np.where(fell & (seen >= _LEAST_OBSERVATIONS * alike) & (z >= threshold * np.sqrt(alike)), z, 0)
    columns = np.flatnonzero(z.any(axis=0)).tolist()
    start_s = history.timeline().start_s
    return [
        Collapse(
            name=names[column] if column < len(names) else None,
            onset_s=float(start_s[split + 1]),
            baseline=floor + float(expected[split, column] / weights[split, column]),
            current=floor + max(float(found[split, column] / weights[split, column]), 0),
        )
        for column in [column for column in columns if column < len(names)] or columns
        for split in [int(z[:, column].argmax())]
    ]


def _alike(weights: Floats, sums: Floats, variances: Floats) -> Floats:
    """How many times its sampling variance a bin's mean had, up to each split but for the bin at it."""
    squares = ratio(sums**2, weights).cumsum(axis=0) - ratio(sums.cumsum(axis=0) ** 2, weights.cumsum(axis=0))
    each = ratio(variances, weights)
    expected = each.cumsum(axis=0) - ratio(variances.cumsum(axis=0), weights.cumsum(axis=0))
    excess = ratio(squares.sum(axis=1), expected.sum(axis=1), 1.0)
    # Narrow bins show only a part of what a longer stretch has.
    return np.append(1.0, excess[:-2] ** 2).clip(1, _MOST_ALIKE)
