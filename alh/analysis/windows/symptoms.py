"""Counts the requests that went plainly wrong, so that a burst of them can end a long tick early.

It raises no alert: it only has an outage judged within a minute, however thin the traffic or old the run.
"""

import numpy as np

from alh.model.batch import Floats, Requests

KINDS = 3
_LEAST_EXCESS = 8  # requests
_Z = 4.0
_KEPT = 0.7  # of what is remembered, at each tick; a lasting fault soon becomes the usual


def running_counts(r: Requests) -> Floats:
    """Row i counts, among the first i requests: failures, dead drafts, and misses of the cache."""
    dead = 4 * r.accepted_tokens <= r.spec_steps
    missed = 4 * r.cached_tokens < np.fmin(r.cacheable_tokens, r.prompt_tokens)
    counts = np.zeros((len(r) + 1, KINDS))
    np.cumsum(np.column_stack([~r.ok, dead, missed]), axis=0, out=counts[1:])
    return counts


class UsualSymptoms:
    def __init__(self) -> None:
        self._counts = np.zeros(KINDS)
        self._requests = 0.0

    def add(self, counts: Floats, requests: int) -> None:
        self._counts = _KEPT * self._counts + counts
        self._requests = _KEPT * self._requests + requests

    def are_exceeded_by(self, counts: Floats, requests: int) -> bool:
        scale = requests / max(self._requests, 1)
        return any(
            count - usual * scale >= max(_LEAST_EXCESS, _Z * (usual * scale * (1 + scale)) ** 0.5)
            for count, usual in zip(counts.tolist(), self._counts.tolist(), strict=True)
        )
