"""Shares one run's false-alarm rate among its tests, however long the run turns out to be.

Each family of tests gets a fixed part (Bonferroni) and spends it over its looks in a series that sums to one:
alpha spending (Lan and DeMets, 1983) without a last look.
"""

from alh.model.policy import Policy

# The parts sum to one.
ACCEPTANCE_TREND = 0.35
OTHER_TREND = 0.05  # each of: hit rate, the two latencies, memory, preemptions
SENTINELS = 0.2
FAILURES = 0.05  # each of: errors, wrong answers
BASELINE_RUN = 0.1
# Besides those, for each of the canary's two tests. They assume a model that misses far more than it was seen to.
STEP_ORACLE = 0.1

_HALF_SPENT_LOOKS = 300  # about eight hours of busy traffic
# A watch stops tightening here, where a look a minute spends about half of the rate each day.
_DAY_LOOKS = 600


def at_scan(policy: Policy, part: float, look: int) -> float:
    """The false-alarm probability that a family may use at its look number `look`, counted from zero."""
    start = _HALF_SPENT_LOOKS + (min(look, _DAY_LOOKS) if policy.resolve_alerts else look)
    return policy.false_alarm_rate * part * _HALF_SPENT_LOOKS / (start * (start + 1))
