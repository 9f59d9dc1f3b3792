"""Whether an aged cache accepts less than a fresh one, from the same prompts on both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import permutation_test

from alh.model.records import RequestRecord

_RESAMPLES = 50_000
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Comparison:
    aged: float
    fresh: float
    p_value: float
    loss_at_most: float  # an upper confidence bound

    @property
    def loss(self) -> float:
        return 1 - self.aged / self.fresh


def compare(pairs: Sequence[tuple[RequestRecord, RequestRecord]]) -> Comparison:
    """Each pair is (aged, fresh).

    Fisher's sign-flip test, on the residuals of the ratio estimator (Cochran, Sampling Techniques, 6.3). It
    needs no model of the server's noise: on a healthy one, either side of a pair is as likely to be the lower.
    """
    steps = np.array([[record.spec_steps for record in pair] for pair in pairs], dtype=float)
    accepted = np.array([[record.accepted_tokens for record in pair] for pair in pairs], dtype=float)
    aged, fresh = 1 + accepted.sum(axis=0) / steps.sum(axis=0)
    residuals = accepted - steps * accepted.sum() / steps.sum()
    gaps = residuals[:, 1] - residuals[:, 0]
    standard_error = gaps.std(ddof=1) * np.sqrt(len(gaps)) / steps.sum(axis=0).mean() / fresh
    moved = gaps[gaps != 0]
    p_value = 1.0
    if len(moved) > 1:
        p_value = permutation_test(
            (moved,), np.sum, permutation_type="samples", alternative="greater", n_resamples=_RESAMPLES, rng=0
        ).pvalue
    # A loss that no pair happened to show could still cost a step in three of them: the rule of three.
    unseen = 3 / steps[:, 1].sum()
    bound = max(0.0, 1 - aged / fresh) + max(_STANDARD_ERRORS * standard_error, unseen)
    return Comparison(float(aged), float(fresh), float(p_value), float(bound))
