"""How well a server repeats its acceptance length, measured on the run's own sentinels."""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np

from alh.model.batch import Floats

_SIZES = np.arange(101) / 100  # of a deviation in log AL
_TILTS = np.geomspace(1, 600, 48)


class Noise:
    """The spread of one prompt's log AL around its baseline.

    Damage only lowers AL, and noise goes both ways. So rises alone measure the noise, and are mirrored.
    """

    def __init__(self, usual_size: float) -> None:
        """Starts as if one deviation of `usual_size` had been seen, so no server is ever taken to be exact."""
        self._readings = 1.1
        self._deviations = np.zeros(len(_SIZES))
        self._deviations[round(100 * usual_size)] = 1.0
        self._deviations[round(200 * usual_size)] = 0.1

    def add(self, deviation: float) -> None:
        self._readings += 1
        if deviation > 0:
            self._deviations[min(round(100 * deviation), 100)] += 2

    def joined(self, others: Iterable["Noise"]) -> "Noise":
        both = deepcopy(self)
        for other in others:
            both._readings += other._readings
            both._deviations += other._deviations
        return both

    def least_fall(self, prompts: int, readings: float, references: float, chance: float) -> float:
        """The fall of the mean log AL that noise exceeds with at most this chance (Chernoff, 1952).

        Each prompt's `readings` are averaged, and so are the `references` that they are compared with.
        """
        cumulant = sum(prompts * count * self._cumulant(_TILTS / count) for count in (readings, references))
        return float(np.min((cumulant - np.log(chance)) / _TILTS)) / prompts

    def _cumulant(self, tilts: Floats) -> Floats:
        shares = self._deviations / max(self._readings, self._deviations.sum())
        cumulant: Floats = np.log1p((np.cosh(np.outer(tilts, _SIZES)) - 1) @ shares)
        return cumulant
