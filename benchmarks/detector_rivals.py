"""The two rules that people write first, to hold the detector against. Both watch each type's acceptance length.

Each returns, for every type, the second at which it first alerts: infinite where it never does.
"""

import numpy as np
from scipy.special import ndtri

from alh.analysis.windows.table import Ints, ratio
from alh.model.batch import Bools, Floats

_THRESHOLD_WINDOW_S = 1800.0
_THRESHOLD = 0.05
_TREND_WINDOW_S = 600.0
_LEAST_WINDOWS = 8  # for the normal approximation


class Windows:
    """A run's requests, ready to be pooled by type and time."""

    def __init__(self, time_s: Floats, kind: Ints, steps: Floats, accepted: Floats) -> None:
        self._time_s, self._kind, self._steps, self._accepted = time_s, kind, steps, accepted

    def threshold_rule(self) -> Floats:
        """A half hour that is 5% below the first."""
        lengths = self._lengths(_THRESHOLD_WINDOW_S)
        return _first(lengths < (1 - _THRESHOLD) * lengths[:, :1], _THRESHOLD_WINDOW_S)

    def mann_kendall(self, chance: float) -> Floats:
        """A one-sided test for a downward trend, after every window (Mann, 1945)."""
        lengths = self._lengths(_TREND_WINDOW_S)
        later_is_lower = np.nan_to_num(np.sign(lengths[:, :, None] - lengths[:, None, :]))
        score = np.triu(later_is_lower).sum(axis=1).cumsum(axis=1)
        n = np.isfinite(lengths).cumsum(axis=1)
        z = ratio(score - 1, np.sqrt(n * (n - 1) * (2 * n + 5) / 18))
        return _first((n >= _LEAST_WINDOWS) & (z > -ndtri(chance)), _TREND_WINDOW_S)

    def _lengths(self, window_s: float) -> Floats:
        """Types by windows. A last window that is less than half full is left out."""
        types, windows = self._kind.max() + 1, round(self._time_s.max() / window_s)
        cells = self._kind * (windows + 1) + (self._time_s // window_s).astype(np.intp)
        steps, accepted = (
            np.bincount(cells, counts, types * (windows + 1)).reshape(types, -1)[:, :windows]
            for counts in (self._steps, self._accepted)
        )
        return 1 + ratio(accepted, steps, np.nan)


def _first(alerts: Bools, window_s: float) -> Floats:
    return np.where(alerts.any(axis=1), (alerts.argmax(axis=1) + 1) * window_s, np.inf)
