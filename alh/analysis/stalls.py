"""A stall: requests wait, and no token comes for any of them."""

import numpy as np
from msgspec.structs import replace

from alh.analysis.journal import Journal, subject
from alh.analysis.policy import Policy
from alh.analysis.ticks import Tick
from alh.analysis.verdict import Evidence, Finding, Shape, Signal
from alh.durations import format_duration

_LEAST_REQUESTS = 20
_SLOW_ANSWER = 5  # times the usual time for a token; up to this, a long answer explains a long wait


def stall(now_s: float, silent_s: float, evidence: Evidence, source: str | None = None) -> Finding:
    return Finding(
        signal=Signal.STALL,
        prompt_type=None,
        shape=Shape.STEP,
        alerted_at_s=now_s,
        baseline=None,
        current=silent_s,
        message=f"{source or 'The engine'}: requests waited for {format_duration(silent_s)} with no token.",
        evidence=evidence,
        onset_s=max(now_s - silent_s, 0.0),
        source=source,
    )


class LoggedStalls:
    """For a request log, which has no pulses: a long wait during which no request finished."""

    def __init__(self, policy: Policy, journal: Journal, origin: float) -> None:
        self._stall_s = policy.stall_s
        self._journal = journal
        self._origin = origin
        self._last_success_at = -np.inf
        self._requests = 0
        self._seconds = self._tokens = 0.0

    def add(self, tick: Tick) -> None:
        r, timed = tick.requests, tick.ok & (tick.requests.latency_s > 0)
        ended_at, tokens = r.observed_at, np.fmax(r.output_tokens, 1)
        successes = np.maximum.accumulate(
            np.append(self._last_success_at, np.where(tick.ok, ended_at, -np.inf))
        )
        waited_s = ended_at - np.maximum(r.timestamp, successes[:-1])
        earlier = self._journal.get((Signal.STALL, None, None, None))
        if earlier and earlier.evidence is Evidence.TRAFFIC and tick.ok.any():
            self._journal.resolve(subject(earlier), tick.end_s)
        if self._requests >= _LEAST_REQUESTS and waited_s.max() >= self._stall_s:
            usual_s = self._seconds / self._tokens * np.fmax(tokens, self._tokens / self._requests)
            if (stalled := (waited_s >= self._stall_s) & (waited_s > _SLOW_ANSWER * usual_s)).any():
                first = stalled.argmax()
                found = stall(float(ended_at[first]) - self._origin, float(waited_s[first]), Evidence.TRAFFIC)
                self._journal.report(replace(found, alerted_at_s=tick.end_s))
        self._last_success_at = successes[-1]
        self._requests += int(timed.sum())
        self._seconds += r.latency_s[timed].sum()
        self._tokens += tokens[timed].sum()
