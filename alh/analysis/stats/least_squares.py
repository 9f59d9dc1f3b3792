"""Fits each series with each candidate change, beside a free curve in load, under noise that has a memory.

Generalised least squares, whitened by a Kalman filter (Harvey, Forecasting, Structural Time Series Models and
the Kalman Filter, section 3.4). The noise is sampling error plus an AR(1) wander. Where the residuals show
more than that, the standard errors grow to match (quasi-likelihood; Wedderburn, 1974).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from alh.analysis.stats.series import Series
from alh.analysis.windows.history import Timeline
from alh.analysis.windows.table import Ints, ratio
from alh.model.batch import Bools, Floats

_JUMP_Z = 5.0  # for a step to get a candidate of its own; no noise gets there
# What load may explain.
LARGE_LOSS = 0.405  # 1.5 times the latency. Only a rise in load that was seen holds it back
LARGE_STEP = 1.75  # times what doubling the load may cost; a slow climb past a knee makes no such step
_ERROR_MARGIN = 1.5  # on the error in a measured rate, since real arrivals are burstier than Poisson's
_LOAD_SDS = 2.5  # the most that a rise in load is believed to cost, in prior standard deviations
_CONFOUNDED = 3.0  # how many times the load curve must multiply a variance before its sign is relied on
# Noise beyond the model's.
_BLOCKS = 10  # of the run: few enough to show slow misfit, and enough to measure it
_PEER_FREEDOM = 8.0  # the weight of the peers' residuals beside a series' own
_DOUBT = 10.0  # an excess of noise that rests on this many degrees of freedom counts twice
_SEARCH_FREEDOM = 1.5  # what choosing the best candidate takes from the residuals


@dataclass(frozen=True)
class Changes:
    """Candidate changes. Each profile is 0 before its onset and 1 at its worst."""

    profiles: Floats  # bins by candidates
    first_bin: Ints
    is_step: Bools
    with_resets: bool

    @classmethod
    def starting_at(
        cls, bins: Ints, timeline: Timeline, with_resets: bool, step_shares: tuple[float, ...] = (1.0,)
    ) -> Changes:
        """Ramps from the start and from each of `bins`, steps in each, and last a ramp that resets undo.

        `step_shares` say how much of its first bin a step covers.
        """
        starts = np.append(0, bins)
        since_s = timeline.time_s[:, None] - timeline.start_s[starts]
        ramps = ratio(np.maximum(since_s, 0), since_s[-1])
        since_bins = np.arange(len(since_s))[:, None] - bins
        steps = np.hstack([(since_bins + share).clip(0, 1) for share in step_shares])
        sawtooth = ratio(timeline.uptime_s, timeline.uptime_s.max())[:, None][:, : int(with_resets)]
        first_bin = np.concatenate(
            [starts, np.tile(bins, len(step_shares)), np.zeros(int(with_resets), np.intp)]
        )
        is_step = np.repeat([False, True, False], [len(starts), steps.shape[1], int(with_resets)])
        return cls(np.hstack([ramps, ratio(steps, steps[-1]), sawtooth]), first_bin, is_step, with_resets)

    def and_sharpest_step(self, series: Series) -> Changes:
        """Adds a step where any series jumps. One that is placed a bin or two away would leave it as noise."""
        jumps = series.loss[2:] - series.loss[:-2]
        z = jumps / np.sqrt(series.variance[2:] + series.variance[:-2] + series.slow_variance)
        if z.max(initial=0) < _JUMP_Z:
            return self
        before, column = divmod(int(z.argmax()), z.shape[1])
        share = (series.loss[before + 1, column] - series.loss[before, column]) / jumps[before, column]
        step = (np.arange(len(series.loss)) - before - 1 + np.clip(share, 0, 1)).clip(0, 1)
        return Changes(
            np.column_stack([self.profiles, step]),
            np.append(self.first_bin, before + 1),
            np.append(self.is_step, True),
            self.with_resets,
        )


@dataclass(frozen=True)
class Fit:
    """Arrays of series by candidates, unless they say otherwise."""

    effect: Floats
    certain: Floats  # the effect, less what errors in the measured load may have put there
    error: Floats  # standard
    baseline: Floats  # the loss before the change, at the run's usual load
    inflation: Floats  # for each series: its variance over the model's
    load_curve: Floats  # series by bins, beside each series' best candidate
    load_cost: Floats  # for each series: the loss at the highest load over that at the lowest

    @property
    def z(self) -> Floats:
        return self.certain / self.error


def fit(series: Series, timeline: Timeline, changes: Changes, load_sd: float, peers: int = 0) -> Fit:
    """The first `peers` series are alike enough to vouch for each other's noise."""
    loads = timeline.loads * load_sd
    known = 1 + loads.shape[1]
    design = np.hstack([np.ones((len(loads), 1)), loads, changes.profiles])
    errors = timeline.load_errors * load_sd
    series = replace(series, variance=series.variance + load_noise(series, loads, errors))
    white, surprise = whiten(design[:, None], series, timeline.time_s)
    precision = np.minimum(1 / series.variance, 2 / surprise).T  # the most that each bin can weigh
    nuisance, tested = white[..., :known], white[..., known:]  # the last of `tested` is the data
    products = nuisance.transpose(0, 2, 1) @ white
    # The load columns have unit priors, the intercept has none.
    priors = np.diag([1e-9] + [1.0] * (known - 1))
    covariance = np.asarray(np.linalg.inv(products[..., :known] + priors), dtype=np.float64)
    coefficients = covariance @ products[..., known:]
    residuals = tested - nuisance @ coefficients
    effect, variance = _slopes(tested, residuals)
    baseline = coefficients[:, 0, -1:] - effect * coefficients[:, 0, :-1]

    each = np.arange(len(white))
    best = (effect / np.sqrt(variance)).argmax(axis=1)
    best_effect = effect[each, best][:, None]
    curve = (coefficients[..., -1] - best_effect * coefficients[each, :, best])[:, 1:]
    unexplained = residuals[..., -1] - best_effect * residuals[each, :, best]
    inflation = _inflation(unexplained, nuisance, covariance, timeline.time_s, peers)

    # A closed loop sends less as the server slows, which a free curve would take for "low load hurts".
    # Load can only hurt, so where it fell as the change came, the plain fit errs on the safe side.
    means = ratio(products[:, 0, known:], products[:, 0, :1])
    centred = tested - nuisance[..., :1] * means[:, None]
    plain_effect, plain_variance = _slopes(centred, centred)
    rise = np.maximum(nuisance[..., 1:].transpose(0, 2, 1) @ centred[..., :-1], 0) * plain_variance[:, None]
    load_variance = (rise**2).sum(axis=1)
    plain_variance = plain_variance + load_variance
    plain = plain_variance * _CONFOUNDED < variance

    # A rate is measured with error. While load only climbs, time tells the true load better than the measured
    # rate does, and takes a share of its effect (Fuller, Measurement Error Models, section 1.2).
    slopes = coefficients[:, 1:, :-1]
    from_errors = (((errors.T * precision[:, None]) @ errors @ slopes) * slopes).sum(axis=1)
    is_large = (effect >= LARGE_LOSS) | (changes.is_step & (effect >= LARGE_STEP * load_sd))
    stolen = np.minimum(_ERROR_MARGIN * from_errors * variance, 1) * ~is_large
    certain = effect - stolen * np.clip(plain_effect, 0, _LOAD_SDS * np.sqrt(load_variance))

    return Fit(
        effect=np.where(plain, plain_effect, effect),
        certain=np.where(plain, plain_effect, certain),
        error=np.sqrt(np.where(plain, plain_variance, variance) * inflation[:, None]),
        baseline=np.where(plain, means[:, -1:] - plain_effect * means[:, :-1], baseline),
        inflation=inflation,
        load_curve=np.where(plain[each, best][:, None], 0, curve @ loads.T),
        load_cost=curve @ np.ptp(loads, axis=0),
    )


def load_noise(series: Series, loads: Floats, errors: Floats) -> Floats:
    """The variance that a mismeasured rate adds where the load curve is steep (Orear, 1982)."""
    design = np.hstack([np.full((len(loads), 1), 1e3), loads])
    weighted = design.T / (series.variance + series.slow_variance).T[:, None]
    slopes = np.linalg.solve(weighted @ design + np.eye(design.shape[1]), weighted @ series.loss.T[..., None])
    # Load only hurts, and within its prior: a collapse must not pass for a cliff in the curve.
    noise: Floats = (errors @ slopes[:, 1:, 0].clip(0, 1).T) ** 2
    return noise


def whiten(design: Floats, series: Series, time_s: Floats) -> tuple[Floats, Floats]:
    """Series by bins by columns, with the data as the last column; and the variance of each bin's surprise.

    `design` is bins by series by columns.
    """
    bins, count = series.loss.shape
    white = np.empty((bins, count, design.shape[-1] + 1))
    white[..., :-1] = design
    white[..., -1] = series.loss
    white /= series.wander_seen[..., None]
    kept = np.exp(-np.diff(time_s, append=time_s[-1])[:, None] / series.memory_s)
    renewed = (1 - kept**2) * series.slow_variance
    surprise = series.variance / series.wander_seen**2
    expected, doubt = np.zeros(white.shape[1:]), series.slow_variance
    for innovation, total, keep, renewal in zip(white, surprise, kept, renewed, strict=True):
        total += doubt
        gain = doubt / total
        innovation -= expected
        expected += gain[:, None] * innovation
        expected *= keep[:, None]
        doubt = (doubt - gain * doubt) * keep**2 + renewal
    white /= np.sqrt(surprise)[..., None]
    return np.ascontiguousarray(white.transpose(1, 0, 2)), surprise * series.wander_seen**2


def _slopes(columns: Floats, residuals: Floats) -> tuple[Floats, Floats]:
    """The last column on each other one alone, after the nuisance (Frisch and Waugh, 1933)."""
    information = np.maximum(np.einsum("sbc,sbc->sc", columns, residuals)[:, :-1], 1e-6)
    return (residuals[:, None, :, -1] @ columns)[:, 0, :-1] / information, 1 / information


def _inflation(residuals: Floats, nuisance: Floats, covariance: Floats, time_s: Floats, peers: int) -> Floats:
    """The worse of the misfit between neighbouring bins and between tenths of the run."""
    level = nuisance[..., 0]
    leverage = ((nuisance @ covariance) * nuisance).sum(axis=(1, 2))
    fast = _excess((residuals**2).sum(axis=1), (level != 0).sum(axis=1) - leverage, peers)

    block = ((time_s - time_s[0]) / (np.ptp(time_s) + 1e-6) * _BLOCKS).astype(np.intp)
    blocks = (block == np.arange(_BLOCKS)[:, None]) * level[:, None]
    blocks = ratio(blocks, np.sqrt((blocks**2).sum(axis=2, keepdims=True)))
    shared = blocks @ nuisance
    freedom = (blocks**2).sum(axis=(1, 2)) - ((shared @ covariance) * shared).sum(axis=(1, 2))
    slow = _excess(((blocks @ residuals[..., None]) ** 2).sum(axis=(1, 2)), freedom, peers)
    return np.maximum(fast, slow)


def _excess(squares: Floats, freedom: Floats, peers: int) -> Floats:
    freedom = np.maximum(freedom - _SEARCH_FREEDOM, 1)
    own = squares / freedom
    usual, peer_freedom = 1.0, 0.0
    if peers:
        # One peer with a real fault of an odd shape must not blind the others.
        cap = 3 * np.sort(own[:peers])[(peers - 1) // 2]
        peer_freedom = freedom[:peers].sum()
        usual = (np.minimum(own[:peers], cap) * freedom[:peers]).sum() / peer_freedom
    weight = _PEER_FREEDOM if peers else 1.0
    measured = np.maximum((squares + weight * usual) / (freedom + weight), usual)
    freedom = freedom + peer_freedom
    beyond_chance = np.maximum(measured - 1 - np.sqrt(1 / np.maximum(freedom, 20)), 0)
    excess: Floats = 1 + beyond_chance * (1 + _DOUBT / freedom)
    return excess
