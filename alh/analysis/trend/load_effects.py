"""What load explains of a loss. No curve can be extrapolated past a knee, so these ask nothing of the fit."""

import math
from dataclasses import dataclass

import numpy as np

from alh.analysis.stats.least_squares import LARGE_LOSS, LARGE_STEP
from alh.analysis.stats.measures import Measure, Scale
from alh.analysis.stats.series import Series
from alh.analysis.windows.history import Timeline
from alh.model.batch import Bools, Floats

# Whether the load rose with a change.
_WELL_BEFORE = 0.65  # of the time up to the change; later, a slow climb cannot be told from a plateau
_LIKE_LOAD = 1.02  # a knee may lie just past the highest rate so far
_MORE_TOKENS = math.log(1.2)  # in a request; the mean moves by less on its own
_LOAD_STEP = math.log(1.3)  # more than a daily cycle climbs in...
_NEAR_BINS = 5  # ...so many bins on each side
# In thin traffic, where the rate is hardly known.
_KNOWN_RATE = 1 / 12  # a standard error in log rate, beside the loss, that the fit can be trusted with
_RATE_Z = 3.0  # the rate may have risen by so many standard errors more than it seems
# A large loss alerts if the rate rose by under `_SEEN_RISE` of it, and by `_SHORTFALL_Z` standard errors less
# than on a day where twice the load costs 80% more latency.
_SEEN_RISE = 0.55
_SHORTFALL_Z = 2.85
_DAILY_ELASTICITY = math.log2(1.8)
# Peaks beside troughs.
_LEAST_RANGE = math.log(1.15)  # of the load; a steady one moves by less
_RARE = 0.03  # of the run, at either end of that range, so that one burst does not set it
_PEAK, _TROUGH = 0.75, 0.35  # of that range
_KNOWN_LOAD_Z = 5.0  # of many narrow bins, some are busy or quiet by chance
# Peaks and troughs each need one of these, or they may be a single user's session.
_SIDE_REQUESTS, _SIDE_S = 200, 600.0
_RETURN_Z = 2.0  # it raises no alert, so it asks for less
_EASED = 0.1  # of the load's range, and of the loss: both have begun to go...
_RECENT = 0.05  # ...in this last share of the run


def excusing_rise(series: Series, profile: Floats, timeline: Timeline, measure: Measure) -> float | None:
    """The rise in log load that may be the cause of a change with this profile; None where load is not.

    It may be if the rate has never been so high, if too few requests came to tell that it did not rise, or if
    requests grew by enough.
    """
    changed = np.flatnonzero(profile >= 0.5)
    first_s = timeline.start_s[0]
    earlier = timeline.start_s <= first_s + _WELL_BEFORE * (timeline.start_s[changed[0]] - first_s)
    latest = changed[-3:]
    losses, counts = series.loss[:, 0], series.count[:, 0]

    def means(values: Floats, weights: Floats) -> tuple[float, float]:
        before, now = (np.average(values[bins], weights=weights[bins] + 1e-9) for bins in (earlier, latest))
        return float(before), float(now)

    loss_before, loss_now = means(losses, counts)
    level = measure.value(float(series.level[0]), loss_before)
    if measure.share(loss_now - loss_before, level) >= measure.load_limit:
        return None
    rate_before, rate_now = means(timeline.rate, timeline.end_s - timeline.start_s)
    is_new_rate = rate_now > _LIKE_LOAD * max(rate_before, float(timeline.peak_rate[earlier].max()))
    if measure.leaks_only:
        return math.log(rate_now / rate_before) if is_new_rate else None

    loss = _slope(losses, profile, counts)
    # A server may draft less in a large batch, but a large step in acceptance length needs one in the load.
    is_sharp = measure.scale is Scale.RELATIVE and ((profile > 0) & (profile < 1)).sum() <= 1
    if is_sharp and loss >= LARGE_STEP * measure.load_sd and _is_steady_across(timeline, changed[0]):
        return None
    rise, error = _rate_rise(timeline, profile)
    if error > _KNOWN_RATE * loss / measure.elasticity:
        if loss >= LARGE_LOSS:
            return (
                None
                if rise < min(_SEEN_RISE * loss, loss / _DAILY_ELASTICITY - _SHORTFALL_Z * error)
                else rise
            )
        if loss < measure.elasticity * (rise + _RATE_Z * error):
            return rise + _RATE_Z * error
    if is_new_rate and rise > error:
        return max(rise, math.log(rate_now / rate_before))
    for sizes in np.log(timeline.request_tokens).T:
        # By medians, since a few huge answers are no load that lasts.
        before, now = (_quantile(sizes[bins], timeline.arrivals[bins], 0.5) for bins in (earlier, changed))
        if now - before > _MORE_TOKENS and loss < measure.elasticity * (now - before + rise):
            return now - before + rise
    return None


def _is_steady_across(timeline: Timeline, first: int) -> bool:
    """Whether neither the rate nor the tokens a second can have risen by much at this bin."""
    sides = slice(max(first - _NEAR_BINS, 0), first), slice(first, first + _NEAR_BINS)
    offered = timeline.arrivals * np.vstack([np.ones(len(timeline.arrivals)), timeline.request_tokens.T])
    before, after = (offered[:, side].sum(axis=1) / timeline.arrivals_s[side].sum() for side in sides)
    error = math.sqrt(sum(1 / timeline.arrivals[side].sum() for side in sides))
    return bool(np.log(after / before).max() + _RETURN_Z * error < _LOAD_STEP)


def _slope(values: Floats, profile: Floats, weights: Floats) -> float:
    centred = profile - np.average(profile, weights=weights + 1e-9)
    return float(weights * centred @ values) / max(float(weights @ centred**2), 1e-9)


def _rate_rise(timeline: Timeline, profile: Floats) -> tuple[float, float]:
    """How far the log of the request rate rose along a profile, and the standard error if arrivals are Poisson."""
    requests, seconds = timeline.arrivals, timeline.arrivals_s
    rise = 0.0
    for _ in range(5):  # Newton's method
        expected = seconds * np.exp(rise * profile)
        expected *= requests.sum() / expected.sum()
        centred = profile - expected @ profile / expected.sum()
        information = max(expected @ centred**2, 1e-9)
        rise += float(np.clip(requests @ centred / information, -1, 1))
    return rise, 1 / math.sqrt(information)


@dataclass(frozen=True)
class Peaks:
    """A series at its highest load, beside its lowest."""

    level: float
    trough_loss: float
    loss: float  # on top of `trough_loss`
    error: float
    rise: float  # in log load
    rate: float  # requests a second, at the peaks
    first_s: float  # when the load was first that high
    came_back: bool  # the loss went when the load fell
    lasts: bool  # it is still there, and not going as the load goes

    def values(self, measure: Measure) -> tuple[float, float]:
        """At low load and at high."""
        low, high = (measure.value(self.level, self.trough_loss + loss) for loss in (0, self.loss))
        return low, high

    def describe(self, measure: Measure) -> str:
        return f"{measure.show_move(*self.values(measure))} at {math.exp(self.rise):.1f} times the load."


def at_peaks(series: Series, timeline: Timeline, inflation: float) -> Peaks | None:
    """By whichever of requests, prompt tokens and output tokens a second shows the clearest loss."""
    rates = np.maximum(timeline.arrivals, 0.5) / timeline.arrivals_s
    loads = np.log([rates, *(rates * timeline.request_tokens.T)])
    found = [peaks for load in loads if (peaks := _at_peaks_of(load, series, timeline, inflation))]
    return max(found, key=lambda peaks: peaks.loss / peaks.error, default=None)


def _at_peaks_of(load: Floats, series: Series, timeline: Timeline, inflation: float) -> Peaks | None:
    seconds, weights = timeline.arrivals_s, 1 / series.variance[:, 0]
    low, high = (_quantile(load, seconds, share) for share in (_RARE, 1 - _RARE))
    if high - low < _LEAST_RANGE:
        return None
    peak, trough = load >= low + _PEAK * (high - low), load <= low + _TROUGH * (high - low)
    is_known = (high - low) * np.sqrt(timeline.arrivals) >= _KNOWN_LOAD_Z
    peak, trough = peak & is_known, trough & is_known
    if not all(
        timeline.arrivals[side].sum() >= _SIDE_REQUESTS or seconds[side].sum() >= _SIDE_S
        for side in (peak, trough)
    ):
        return None
    rise = np.average(load[peak], weights=seconds[peak]) - np.average(load[trough], weights=seconds[trough])

    def mean(bins: Bools) -> tuple[float, float]:
        total = max(float(weights[bins].sum()), 1e-12)
        variance = inflation * (1 / total + float(series.slow_variance[0]))
        return float(weights[bins] @ series.loss[bins, 0]) / total, variance

    (at_peak, peak_variance), (at_trough, trough_variance) = mean(peak), mean(trough)
    loss = at_peak - at_trough
    passed, passed_variance = mean(peak & (trough[::-1].cumsum()[::-1] > 0))
    after, after_variance = mean(trough & (peak.cumsum() > 0))
    recent = timeline.end_s >= timeline.end_s[-1] - _RECENT * seconds.sum()
    now, now_variance = mean(recent)
    has_eased = np.average(load[recent], weights=seconds[recent]) < high - _EASED * (high - low)
    is_going = has_eased and at_peak - now > max(_EASED * loss, _RETURN_Z * math.sqrt(now_variance))
    return Peaks(
        level=float(series.level[0]),
        trough_loss=at_trough,
        loss=loss,
        error=math.sqrt(peak_variance + trough_variance),
        rise=float(rise),
        rate=float(timeline.arrivals[peak].sum() / seconds[peak].sum()),
        first_s=float(timeline.start_s[peak.argmax()]),
        came_back=passed - after > max(loss / 2, _RETURN_Z * math.sqrt(passed_variance + after_variance)),
        lasts=now - at_trough > loss / 2 and not is_going,
    )


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    running = weights[order].cumsum()
    return float(values[order[running.searchsorted(share * running[-1])]])
