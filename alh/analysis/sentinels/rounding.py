"""How well a server repeats its logprobs and its text at each load, measured on the run's own sentinels."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from alh.analysis.sentinels.loads import UNKNOWN_LOAD
from alh.model.token_trace import GROSS_NATS

UNMEASURED_NATS = 1.0
_LEAST_NATS = 0.3  # bfloat16 holds a logit of 16 to 32 in steps of 0.125, so two steps are no evidence
_LEAST_DRIFTS, _MOST_DRIFTS = 24, 300  # it stops learning, or a slow decay would pass for noise
_USUAL_QUANTILE = 0.75  # damage to one hot type of five does not reach it
_TIMES_USUAL = 5
_REPEATED_SHARE = 0.9


class Rounding:
    """Learned from the logprobs before any fork, which a wrong pick of a token leaves as they were."""

    def __init__(self) -> None:
        self._drifts: defaultdict[int, list[float]] = defaultdict(list)
        self._usual_nats: dict[int, float] = {}

    def add(self, load: int, drift_nats: float) -> None:
        if len(drifts := self._drifts[load]) < _MOST_DRIFTS:
            drifts.append(drift_nats)
            if len(drifts) >= _LEAST_DRIFTS:
                self._usual_nats[load] = float(np.quantile(drifts, _USUAL_QUANTILE))

    def limit_nats(self, load: int) -> float:
        """That of the noisiest load so far, since what was cached under one load is read under another."""
        is_measured = load in self._usual_nats and load != UNKNOWN_LOAD
        usual = max(self._usual_nats.values(), default=0.0)
        return min(max(_TIMES_USUAL * usual, _LEAST_NATS if is_measured else UNMEASURED_NATS), GROSS_NATS)


@dataclass
class Repeats:
    """Whether answers have the text that they had the last time, at one load. Counted in rounds."""

    good_rounds: int = 0
    bad_rounds: int = 0
    _same: int = 0
    _compared: int = 0

    def add(self, is_same: bool) -> None:
        self._same += is_same
        self._compared += 1

    def end_round(self) -> None:
        if self._compared:
            is_good = self._same >= _REPEATED_SHARE * self._compared
            self.good_rounds += is_good
            self.bad_rounds += not is_good
            self._same = self._compared = 0
