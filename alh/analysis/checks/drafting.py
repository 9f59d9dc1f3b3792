"""Drafting that has stopped, or that never worked, which no trend can show. The limits are far from any health."""

from collections.abc import Iterator

import numpy as np

from alh.analysis.stats.measures import LEAST_STEPS, USELESS_LENGTH, describe_useless
from alh.analysis.windows.fleet import Interval
from alh.analysis.windows.table import ratio
from alh.analysis.windows.tally import Sum, Tally
from alh.model.counters import Rises, decoded_tokens

_LEAST_REQUESTS = 20  # one long request may be past the drafter's context
_LEAST_TOKENS = 2000  # n-gram drafting may find no match in fewer
_LEAST_MISSING_DRAFTS = 100  # at the engine's own earlier rate of them
_HIT_TO_MISS = 0.5  # accepted tokens a step on cached prefixes, over the same types' on uncached ones
_VERIFIED_SHARE = 0.75  # of the tokens decoded; a short answer's last step may have no draft


def steps_have_drafts(rises: Rises) -> bool:
    """With n-gram drafting, most have none."""
    if not (rises.keys() >= {"spec_steps", "accepted_tokens"} and rises.get("output_tokens")):
        return False
    return rises["spec_steps"] + rises["accepted_tokens"] >= _VERIFIED_SHARE * decoded_tokens(rises)


class Drafting:
    """How much of one engine's decoding has drafts. Its own acceptance length leaves out the steps with none."""

    def __init__(self, now_s: float) -> None:
        self.drafted_at_s = now_s
        self.steps = self.undrafted_tokens = 0.0  # in all; since the last draft
        self._accepted = self._decoded = self._undrafted_requests = 0.0
        self._window_verified = self._window_decoded = self._window_requests = 0.0
        self._always_drafted: bool | None = None

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self._accepted / self.steps if self.steps else None

    @property
    def has_stopped(self) -> bool:
        if self.undrafted_tokens < _LEAST_TOKENS or self._undrafted_requests < _LEAST_REQUESTS:
            return False
        return not self.steps or self.undrafted_tokens * self.steps >= _LEAST_MISSING_DRAFTS * self._decoded

    def add(self, interval: Interval, now_s: float) -> float | None:
        """Returns the interval's verify steps, with those that should have had a draft and had none."""
        steps, accepted = interval.rises.get("spec_steps"), interval.rises.get("accepted_tokens", 0)
        if steps is None:
            return None
        decoded = max(decoded_tokens(interval.rises), 0)
        if steps:
            self.steps, self._accepted = self.steps + steps, self._accepted + accepted
            self._decoded += decoded + self.undrafted_tokens
            self.drafted_at_s, self.undrafted_tokens, self._undrafted_requests = now_s, 0.0, 0.0
        else:
            self.undrafted_tokens += decoded
            self._undrafted_requests += interval.requests
        # SGLang and llama.cpp count drafts only when a request ends, so theirs lag behind their tokens.
        if interval.after.draft_tokens is None or interval.after.finished_requests is None:
            return steps
        return steps + self._missing_steps(steps + accepted, decoded, interval.requests)

    def _missing_steps(self, verified: float, decoded: float, requests: float) -> float:
        self._window_verified += verified
        self._window_decoded += decoded
        self._window_requests += requests
        if self._window_decoded < _LEAST_TOKENS or self._window_requests < _LEAST_REQUESTS:
            return 0.0
        verified, decoded = self._window_verified, self._window_decoded
        self._window_verified = self._window_decoded = self._window_requests = 0.0
        if self._always_drafted is None:
            self._always_drafted = verified >= 0.9 * decoded
        return decoded - verified if self._always_drafted and verified < _VERIFIED_SHARE * decoded else 0.0


def poor_levels(tally: Tally, untouched: bool) -> Iterator[tuple[str | None, float | None, float, str]]:
    """The type, the value to expect, the value, and a message. `untouched`: the signal has no finding yet."""
    cells, names = tally.types.cells, tally.types.keys
    overall = tally.acceptance_length()
    if overall is None or tally[Sum.STEPS] < LEAST_STEPS or tally[Sum.DRAFTED] < _LEAST_REQUESTS:
        return
    if overall < USELESS_LENGTH and untouched:
        yield None, None, overall, f"All traffic: {describe_useless(overall)}"
    lengths = 1 + ratio(cells[Sum.ACCEPTED], cells[Sum.STEPS])
    judged = (cells[Sum.STEPS] >= LEAST_STEPS) & (cells[Sum.DRAFTED] >= _LEAST_REQUESTS)
    for column in np.flatnonzero(judged & (lengths < USELESS_LENGTH) & (overall >= USELESS_LENGTH)):
        yield names[column], None, lengths[column], f"{names[column]}: {describe_useless(lengths[column])}"

    # Only types with both hits and misses, each weighted alike on the two sides.
    weights = np.minimum(cells[Sum.HIT_REQUESTS], cells[Sum.MISS_REQUESTS])
    if untouched and weights.sum() >= _LEAST_REQUESTS:
        on_hits = np.average(ratio(cells[Sum.HIT_ACCEPTED], cells[Sum.HIT_STEPS]), weights=weights)
        on_misses = np.average(ratio(cells[Sum.MISS_ACCEPTED], cells[Sum.MISS_STEPS]), weights=weights)
        if on_hits < _HIT_TO_MISS * on_misses and on_misses - on_hits > 0.5:
            message = (
                f"All traffic: acceptance length is {1 + on_hits:.2f} on cached prefixes and "
                f"{1 + on_misses:.2f} on the same types uncached, so drafting from the cache is broken."
            )
            yield None, 1 + on_misses, 1 + on_hits, message
