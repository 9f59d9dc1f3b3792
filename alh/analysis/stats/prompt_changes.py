"""Finds the types whose prompts changed, as their lengths show, and takes out what changed with them.

A type's loss is fitted with a free curve in the length of its requests. So an edited template gets a level of its
own, a growing context or a moving mix gets one that follows it, and what happens at like lengths is left to judge.
"""

import numpy as np

from alh.analysis.windows.table import Ints, ratio, sum_by
from alh.durations import format_duration
from alh.model.batch import Floats

# Whether the lengths moved.
_Z = 5.0  # for every type and split of every scan
_LASTING_Z = 12.0  # for a note; long sessions move the lengths for a while too
_LEAST_OBSERVATIONS = 5  # on each side, so that one odd prompt is no edit
_LEAST_SHIFT = 0.005  # in log tokens: a sentence in a long template
_LEAST_BLENDED_SHIFT = 0.08  # a mix always moves a little
_DOUBT = 400.0  # a median of a few squares may be far too low: one of 20 counts twice
_MEDIAN_SQUARE = 0.455  # of a standard normal
# The curve in them.
_KNOTS = np.linspace(0, 1, 5)  # over the range of a type's lengths: room for a few edits
_JUMP = 0.25  # of that range, from one bin to the next, is an edit
_SMOOTHING = 1e-4  # of a type's weight; it only keeps the fit solvable


class PromptChanges:
    def __init__(self, sizes: Floats, codes: Ints, blended: bool) -> None:
        """`sizes` is bins by `SIZES` by strata, and `codes` gives each stratum's type."""
        count, sums = sizes[:, 0], sizes[:, 1 : None if blended else 2].swapaxes(0, 1)
        # Strata already have a level each, so only what moves within them counts.
        sums = sum_by(codes, sums - count * ratio(sums.sum(axis=1), count.sum(axis=0))[:, None])
        if blended:
            # Lost acceptance costs an answer tokens, or else steps. Only another mix moves both the same way.
            prompts, tokens, steps = sums
            sums = np.array([prompts, np.median([tokens, steps, 0 * steps], axis=0)])
            sums -= count * ratio(sums.sum(axis=1), count.sum(axis=0))[:, None]
        self._count = count = sum_by(codes, count)
        self._lengths = ratio(sums, count)  # parts by bins by types
        before, before_count = sums.cumsum(axis=1)[:, :-1], count.cumsum(axis=0)[:-1]
        after_count = count.sum(axis=0) - before_count
        inverse_count = ratio(count.sum(axis=0), before_count * after_count)
        self._shifts = -before * inverse_count
        variance = _variance(self._lengths, count)[:, None] * inverse_count
        large = abs(self._shifts) >= (_LEAST_BLENDED_SHIFT if blended else _LEAST_SHIFT)
        large &= np.minimum(before_count, after_count) >= _LEAST_OBSERVATIONS
        self._z = large * ratio(abs(self._shifts), np.sqrt(variance))
        self._explained = np.zeros(count.shape[1], dtype=bool)

    def explain(self, losses: Floats, weights: Floats, limit: float) -> Floats:
        """The part of the weighted `losses` that came with other lengths; none where it is over `limit`."""
        explained = np.zeros_like(losses)
        moved = self._z.max(axis=1, initial=0) >= _Z
        types = np.flatnonzero(moved.any(axis=0) & (weights.sum(axis=0) > 0))
        if not limit or not len(types):
            return explained
        lengths = (self._lengths * moved[:, None])[..., types].T  # types by bins by parts
        places = ratio(lengths - lengths.min(axis=1, keepdims=True), np.ptp(lengths, axis=1, keepdims=True))
        ramps = ((places[..., None] - _KNOTS[:-1]) / _KNOTS[1]).clip(0, 1)
        # Where lengths only creep, a free curve in them is one in time, and would take in any step. So it is a line.
        creeps = (abs(np.diff(places, axis=1)).max(axis=1) < _JUMP)[:, None, :, None]
        ramps = np.where(creeps, places[..., None], ramps).reshape(*places.shape[:2], -1)
        total = weights[:, types].sum(axis=0)
        shares = (weights[:, types] / total).T[..., None]
        ramps -= (shares * ramps).sum(axis=1, keepdims=True)
        columns = ramps.transpose(0, 2, 1)
        information = columns @ (shares * ramps) + _SMOOTHING * np.eye(ramps.shape[-1])
        curves = (ramps @ np.linalg.solve(information, columns @ (losses[:, types] / total).T[..., None]))[
            ..., 0
        ]
        # What is over the limit is a loss that the newest prompts have, beside those that came before.
        newest = len(weights) - 1 - (weights[::-1, types] > 0).argmax(axis=0)
        earlier = shares[..., 0] * (shares[..., 0].cumsum(axis=1) - shares[..., 0] < 0.25)
        cost = curves[np.arange(len(types)), newest] - (earlier * curves).sum(axis=1) / earlier.sum(axis=1)
        self._explained[types] = cost <= limit
        explained[:, types] = weights[:, types] * curves.T * self._explained[types]
        return explained

    def lasting(self) -> Ints:
        """The types with a lasting change that `explain` allowed for, the busiest first."""
        types = np.flatnonzero(self._explained & (self._z.max(axis=(0, 1), initial=0) >= _LASTING_Z))
        return types[np.argsort(-self._count[:, types].sum(axis=0), kind="stable")]

    def describe(self, code: int, start_s: Floats) -> str:
        """`start_s` is of each bin."""
        part, last_before = np.unravel_index(self._z[..., code].argmax(), self._z.shape[:2])
        growth = float(np.expm1(self._shifts[part, last_before, code]))
        change = f"{abs(growth):.1%} {'longer' if growth > 0 else 'shorter'}"
        since = format_duration(float(start_s[last_before + 1]))
        return f"{('prompts', 'answers')[part]} have been {change} since about {since}"


def _variance(lengths: Floats, count: Floats) -> Floats:
    """Of one length, from the median difference between neighbouring bins, which a few edits do not move."""
    bins, types = np.arange(len(count))[:, None], np.arange(count.shape[1])
    previous = np.maximum.accumulate(np.where(count > 0, bins, 0), axis=0)[:-1]
    weights = ratio(count[1:] * count[previous, types], count[1:] + count[previous, types])
    squares = np.where(weights > 0, weights * (lengths[:, 1:] - lengths[:, previous, types]) ** 2, np.inf)
    medians = np.sort(squares, axis=1)[:, (weights > 0).sum(axis=0) // 2 % len(weights), types]
    doubt = 1 + _DOUBT / np.maximum((weights > 0).sum(axis=0), 1) ** 2
    variance: Floats = doubt * medians.clip(1e-12, 1e12) / _MEDIAN_SQUARE
    return variance
