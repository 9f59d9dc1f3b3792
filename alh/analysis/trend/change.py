"""A closer look at a series that has moved: a drift or a step, since when, and whether it still holds."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from alh.analysis.stats.least_squares import Changes, fit
from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import Series
from alh.analysis.trend.load_effects import excusing_rise
from alh.analysis.windows.history import Timeline
from alh.durations import format_duration
from alh.model.batch import Floats
from alh.model.verdict import Shape

# Telling a step from a drift.
_STEP_MARGIN = 8.0  # in chi-square. Among many onsets, some step fits a faint ramp well by chance
_CLEAR_STEP_MARGIN = 20.0  # more evidence will not undo such a lead
_SUDDEN_S = 600.0  # a ramp this short is a step...
_SUDDEN_SHARE = 0.2  # ...unless the run itself is short
# Whether it lasts.
_GROSS_LOSS = math.log(4)  # needs to last only a tenth as long
_STEADY_GROWTH = 0.7  # of a leak's mean rate, that its last stretch must still show


@dataclass(frozen=True, kw_only=True)
class Change:
    shape: Shape
    clear: bool  # whether more evidence is unlikely to change the shape
    load_rise: float | None  # in log load, where that may be its cause
    onset_s: float
    baseline: float
    current: float
    rate_per_hour: float | None
    rate_interval: tuple[float, float] | None
    undone_by_resets: bool
    loss: float

    def describe(self, measure: Measure) -> str:
        moved = measure.show_move(self.baseline, self.current)
        if self.rate_per_hour is None:
            return f"{moved} in a step at about {format_duration(self.onset_s)}."
        since = f"about {format_duration(self.onset_s)}" if self.onset_s >= 60 else "the start"
        since = "each restart or cache reset, which undid it" if self.undone_by_resets else since
        return f"{moved}, drifting by {measure.show(abs(self.rate_per_hour))} an hour since {since}."


def examine(series: Series, timeline: Timeline, measure: Measure, with_resets: bool) -> Change | None:
    """None where the change has not lasted, or is already going away."""
    changes = Changes.starting_at(np.arange(1, len(timeline.time_s)), timeline, with_resets, (1.0, 0.5))
    fitted = fit(series, timeline, changes, measure.load_sd)
    fits = np.maximum(fitted.z[0], 0) ** 2
    step, ramp = (int(np.where(changes.is_step == kind, fits, -1).argmax()) for kind in (True, False))
    now_s = timeline.end_s[-1]
    run_s = now_s - timeline.start_s[0]
    sudden = now_s - timeline.start_s[changes.first_bin[ramp]] < min(
        _SUDDEN_S + measure.hold_s, _SUDDEN_SHARE * run_s
    )
    is_step = sudden or fits[step] > fits[ramp] + _STEP_MARGIN
    chosen = step if is_step else ramp
    sawtooth = with_resets and chosen == len(fits) - 1
    onset_s = float(timeline.start_s[changes.first_bin[chosen]])
    effect, error = float(fitted.effect[0, chosen]), float(fitted.error[0, chosen])
    before = float(fitted.baseline[0, chosen])
    if not measure.is_large(effect, before) or (measure.leaks_only and is_step):
        return None
    if measure.hold_s:
        hold_s = measure.hold_s * min(max(run_s / (10 * measure.hold_s), 1), 3)
        gross = effect >= _GROSS_LOSS and not measure.leaks_only
        # Whatever the shape is called, the loss is as young as the best fit says.
        age_s = now_s - timeline.start_s[changes.first_bin[int(fits.argmax())]]
        losses = series.loss[:, 0] - fitted.load_curve[0] - before
        if age_s < hold_s / (10 if gross else 1):
            return None
        if not sawtooth and not _holds(losses / effect, series.variance[:, 0], timeline, onset_s, measure):
            return None

    level = float(series.level[0])
    baseline, current = measure.value(level, before), measure.value(level, before + effect)
    hours = float(timeline.uptime_s.max() if sawtooth else timeline.time_s[-1] - onset_s) / 3600
    low, high = sorted(measure.value(level, before + effect + z * error) - baseline for z in (-1.96, 1.96))
    return Change(
        shape=Shape.STEP if is_step else Shape.DRIFT,
        clear=bool(fits[step] > fits[ramp] + _CLEAR_STEP_MARGIN if is_step else fits[ramp] >= fits[step]),
        load_rise=excusing_rise(series, changes.profiles[:, chosen], timeline, measure),
        onset_s=onset_s,
        baseline=baseline,
        current=current,
        rate_per_hour=None if is_step else (current - baseline) / hours,
        rate_interval=None if is_step else (low / hours, high / hours),
        undone_by_resets=sawtooth,
        loss=effect,
    )


def _holds(losses: Floats, variance: Floats, timeline: Timeline, onset_s: float, measure: Measure) -> bool:
    """`losses` are shares of the fitted effect, at like load."""
    progress = (timeline.time_s - onset_s) / (timeline.time_s[-1] - onset_s + 1e-9)

    def centre(low: float, high: float) -> Floats:
        weights = ((progress > low) & (progress <= high)) / variance
        return np.array([progress, losses]) @ weights / weights.sum() if weights.any() else np.full(2, np.nan)

    if not measure.leaks_only:
        return bool(centre(0.85, 1)[1] >= 0.5)
    # Caches and allocators fill up and level off; a leak goes on, through every quarter.
    elapsed, grown = np.diff([centre(quarter / 4, (quarter + 1) / 4) for quarter in range(4)], axis=0).T
    return bool(grown[-1] >= _STEADY_GROWTH * elapsed[-1] and (grown >= 0.3 * elapsed).all())
