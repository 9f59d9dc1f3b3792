"""Chooses the next load of a sweep that was given none.

Closed loops come first: they find the most that the server can serve in seconds, and never build a backlog. No
rate above that is tried, since a short step cannot tell a slight overload from chance. Open loops then go down from
there until one meets the SLOs, and bisect.
"""

import math
from collections.abc import Sequence

from alh.experiments.sweep.step import Step

_MORE_CLIENTS = 4
_LEAST_GAIN = 1.15  # in throughput, for more clients to be worth trying
_HEADROOM = 0.97  # at its very limit a server's queue wanders without bound
_FIRST_FALL = 0.9
_RESOLUTION = 1.035
_LIGHTEST = 0.1  # of one client's throughput; below it requests hardly ever meet


def next_clients(scouts: Sequence[Step], most: int) -> int | None:
    if not scouts:
        return 1
    *earlier, last = scouts
    has_gained = last.served_rps > _LEAST_GAIN * max((each.served_rps for each in earlier), default=0)
    clients = (last.clients or 0) * _MORE_CLIENTS
    return clients if has_gained and not last.client_limit and clients <= most else None


def next_rate(scouts: Sequence[Step], steps: Sequence[Step]) -> float | None:
    met = [step.rate_rps or 0.0 for step in steps if step.meets_slos]
    missed = [step.rate_rps or 0.0 for step in steps if not step.meets_slos]
    if not missed:
        return None if met else _rounded(_HEADROOM * max(scout.served_rps for scout in scouts))
    if met:
        return _rounded(math.sqrt(max(met) * min(missed))) if min(missed) > _RESOLUTION * max(met) else None
    lightest = _rounded(_LIGHTEST * scouts[0].served_rps)
    fall = _FIRST_FALL ** (2 ** (len(missed) - 1))
    return max(_rounded(min(missed) * fall), lightest) if min(missed) > lightest else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
