"""How noisy healthy traffic is, as the types' own history tells it.

Types wander, and requests come in sessions that resemble each other. A few models of each, at many scales, are
weighed by their likelihood over the busiest types. A change then counts only as far as it stands out under
every model, each at the price of its misfit (a profile likelihood; Pawitan, In All Likelihood, section 3.4).
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from alh.analysis.stats.least_squares import Changes, fit, load_noise, whiten
from alh.analysis.stats.measures import Measure
from alh.analysis.stats.series import MEMORY_S, Series
from alh.analysis.windows.history import Timeline
from alh.analysis.windows.table import Ints, ratio
from alh.model.batch import Floats

# Wander, in multiples of the measure's least; the variance that sessions add in the long run, in multiples of
# the sampling variance; the memory of both, in seconds; and the model's price in chi-square before any data.
_WANDER, _SESSIONS, _MEMORY_S, _PRIOR = np.array(
    [
        (1, 0, MEMORY_S, 2),
        (1.5, 0, MEMORY_S, 1),
        (2.2, 0, 2000, 0),
        (3.2, 0, 2000, 2),
        (5, 0, 2000, 5),
        (8, 0, MEMORY_S, 9),
        (2.2, 0, 4800, 4),
        (4, 0, 4800, 7),
        (8, 0, 4800, 11),
        # No shorter memory: it would fit the many short sessions, and miss the rare long ones that mislead.
        (1, 2, 600, 5),
        (1, 6, 600, 3),
        (1, 12, 600, 2),
        (1, 32, 600, 4),
        (2.2, 4, MEMORY_S, 4),
    ]
).T
_SCALES = np.geomspace(1, 32, 21)  # of a model's whole variance
_SCALE_PRIOR = 2.0  # in chi-square, for each unit of log scale
_CHANGE_PRICE = 8.0  # in chi-square: any type may hold a real change, which is no noise
_PLAIN_Z = 8.0  # a change this clear is worth placing exactly
_SPARED_Z = 2.0  # a type this far short of a shared loss is taken not to have it
_ODD_TYPES = 0.02  # the share that are noisy in a way of their own
_FEW_PEERS = 4  # too few to tell the load's curve from their wander
_PLAUSIBLE = 60.0  # in chi-square; no alert needs more
# Sessions differ greatly in size, so a stretch that holds few of them has heavy tails: Student's, with
# degrees of freedom that grow with its independent requests. Set on simulated sessions.
_LEAST_FREEDOM = 5.0
_REQUESTS_A_FREEDOM = 50.0


class NoiseModels:
    def __init__(
        self,
        peers: Series,
        timeline: Timeline,
        changes: Changes,
        measure: Measure,
        load_curve: Floats,
        shared: Floats,
    ) -> None:
        """`peers` are single types, and `load_curve` is what load costs all traffic in each bin.

        `shared` is peers by changes: what they seem to lose together, though too faintly to show in each.
        """
        self._timeline, self._changes, self._measure = timeline, changes, measure
        peers, own = _without_changes(peers, timeline, changes, measure, shared)
        # A floor under the variance would hide that misses come in runs.
        peers = replace(peers, variance=peers.variance * peers.measured_share)
        fits = -self._deviances(peers, own, load_curve) / 2  # models by scales by peers
        prior = _PRIOR[:, None] + _SCALE_PRIOR * np.log(_SCALES)
        if len(peers.level) > 1:  # a lone series is odd beside nothing, so its own history has the last word
            weights = np.exp(-prior / 2)[..., None]
            own_way = logsumexp(fits, axis=(0, 1), b=weights / weights.sum())
            fits = np.logaddexp(fits, own_way + np.log(_ODD_TYPES))
        prices = prior - 2 * fits.sum(axis=2)
        self._prices = prices - prices.min()

    def least_z(self, series: Series) -> Floats:
        """For each candidate change of one series, its z under the model that excuses it most cheaply."""
        models = np.flatnonzero(self._prices.min(axis=1) < _PLAUSIBLE)
        noisy = self._under(series, models)
        likeliest = _SCALES[self._prices[models].argmin(axis=1)]
        noisy = replace(
            noisy, variance=noisy.variance * likeliest, slow_variance=noisy.slow_variance * likeliest
        )
        fitted = fit(noisy, self._timeline, self._changes, self._measure.load_sd)
        variance = np.maximum(
            _SCALES / (likeliest * fitted.inflation)[:, None], 1
        )  # two measures of one excess
        squares = np.maximum(fitted.z, 0)[:, None] ** 2 / variance[..., None]

        changed = self._changes.profiles > 0.5
        requests = np.minimum(series.count.T @ changed, series.count.T @ ~changed)
        # How many requests count as one. Sessions add little to a stretch that is shorter than they are.
        seconds = np.minimum(self._timeline.arrivals_s @ changed, self._timeline.arrivals_s @ ~changed)
        spans = np.maximum(seconds, 1) / _MEMORY_S[models, None]
        alike = _SCALES[:, None] * (1 + _SESSIONS[models, None] * (1 + np.expm1(-spans) / spans))[:, None]
        freedom = (_LEAST_FREEDOM + (requests / alike / _REQUESTS_A_FREEDOM) ** 1.5) / (
            1.001 - 1 / alike
        ) ** 2
        squares = freedom * np.log1p(squares / freedom)
        z: Floats = np.sqrt((squares + self._prices[models, :, None]).min(axis=(0, 1)))
        return z

    def _under(self, series: Series, models: Ints) -> Series:
        """Every series under the first of `models`, then under the second, and so on."""
        count = len(series.level)
        model = np.repeat(models, count)
        series = series.take(np.tile(np.arange(count), len(models)))
        widths_s, memory_s = self._timeline.arrivals_s[:, None], _MEMORY_S[model]
        of_a_second = ratio(widths_s.sum(), (1 / series.variance).sum(axis=0))  # the sampling variance
        slow = _WANDER[model] ** 2 * series.slow_variance + _SESSIONS[model] * of_a_second / (2 * memory_s)
        # A wide bin averages wander away, though never below the least that is assumed.
        widths = widths_s / memory_s
        left = np.maximum(2 * (widths + np.expm1(-widths)) / widths**2, ratio(series.slow_variance, slow))
        return replace(series, slow_variance=slow, memory_s=memory_s, wander_seen=np.sqrt(left))

    def _deviances(self, peers: Series, own: Floats, load_curve: Floats) -> Floats:
        """Twice the negative restricted log likelihood, as models by scales by peers.

        `own` is bins by peers: the change that each may hold.
        """
        timeline, load_sd = self._timeline, self._measure.load_sd
        count, loads = len(peers.level), timeline.loads * load_sd
        peers = replace(
            peers, variance=peers.variance + load_noise(peers, loads, timeline.load_errors * load_sd)
        )
        if count >= _FEW_PEERS:
            peers, loads = replace(peers, loss=peers.loss - load_curve[:, None]), load_curve[:, None]
        design = np.ones((len(loads), count, loads.shape[1] + 2))
        design[..., 1:-1], design[..., -1] = loads[:, None], own
        noisy = self._under(peers, np.arange(len(_PRIOR)))
        white, surprise = whiten(np.tile(design, (1, len(_PRIOR), 1)), noisy, timeline.time_s)

        products = white.transpose(0, 2, 1) @ white
        products += np.diag([1e-9] + [1.0] * loads.shape[1] + [1e-3, 1e-3])
        # The factor's last row is what the change explains of the data, and then what nothing does.
        factor = np.linalg.cholesky(products * (1 + 1e-9 * np.eye(products.shape[-1])))
        change, rest = factor[:, -1, -2], factor[:, -1, -1]
        seen = np.isfinite(surprise)
        volume = np.log(np.where(seen, surprise, 1)).sum(axis=0)
        volume += 2 * np.log(factor.diagonal(axis1=1, axis2=2)[:, :-2]).sum(axis=1)
        scales = _SCALES[:, None]
        changed = np.where(change > 0, _CHANGE_PRICE, np.inf)
        misfit = rest**2 / scales - 2 * np.logaddexp(-(change**2) / scales / 2, -changed / 2)
        deviances: Floats = volume + np.maximum(seen.sum(axis=0) - 1, 0) * np.log(scales) + misfit
        return deviances.reshape(len(_SCALES), len(_PRIOR), count).swapaxes(0, 1)


def _without_changes(
    peers: Series, timeline: Timeline, changes: Changes, measure: Measure, shared: Floats
) -> tuple[Series, Floats]:
    """The peers less what they lose together, and the profile of the change that each may hold alone."""
    fitted = fit(peers, timeline, changes, measure.load_sd)
    own = changes.profiles[:, fitted.z.argmax(axis=1)]
    spared = fitted.effect < np.minimum(shared / 2, shared - _SPARED_Z * fitted.error)
    plain = fitted.z.max(axis=1) * np.sqrt(fitted.inflation) >= _PLAIN_Z
    loss = peers.loss - changes.profiles @ np.where(spared | plain[:, None], 0, shared).T
    variance = peers.variance.copy()
    if len(rows := np.flatnonzero(plain)):
        # A sharp change that is placed a little wrong would be taken for noise.
        fine = Changes.starting_at(np.arange(1, len(loss)), timeline, changes.with_resets, (1.0, 0.5))
        best = fit(peers.take(rows), timeline, fine, measure.load_sd).z.argmax(axis=1)
        own[:, rows] = fine.profiles[:, best]
        variance[fine.first_bin[best], rows] = np.inf
    return replace(peers, loss=loss, variance=variance), own
