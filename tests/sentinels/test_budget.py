from collections import Counter

import pytest

from alh.model.records import Role
from alh.sentinels.budget import EARLY_S, ShareBudget, TwinAllowance


@pytest.mark.parametrize(("tokens_per_s", "round_tokens"), [(45_000, 12_000), (3_000, 9_000), (100, 9_000)])
def test_rounds_stay_under_five_percent_after_half_an_hour(tokens_per_s, round_tokens):
    budget, rounds = ShareBudget(computed := Counter(), cache_tokens=0), 0
    for second in range(12 * 3600):
        computed[Role.TRAFFIC] = tokens_per_s * second
        if budget.allows_round(round_tokens, second):
            computed[Role.SENTINEL] += round_tokens
            rounds += second >= EARLY_S
        assert (budget.late_share() or 0) < 0.05
    assert rounds > 10


def test_twins_never_hold_more_than_five_percent_of_the_cache():
    allowance = TwinAllowance(cache_tokens=100_000)
    allowance.add(4_000, all_tokens=10_000)
    assert allowance.allows(1_000, all_tokens=11_000)
    assert not allowance.allows(1_001, all_tokens=109_999)
    assert allowance.allows(5_000, all_tokens=110_000), "by now the first twin has been evicted"
    assert allowance.peak_share == 0.04
