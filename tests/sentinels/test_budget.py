import pytest

from alh.sentinels.budget import EARLY_S, SweepBudget, TwinAllowance


@pytest.mark.parametrize(("tokens_per_s", "sweep_tokens"), [(45_000, 12_000), (3_000, 9_000), (100, 9_000)])
def test_sweeps_stay_under_five_percent_after_half_an_hour(tokens_per_s, sweep_tokens):
    budget, spent, sweeps = SweepBudget(), 0, 0
    for second in range(12 * 3600):
        if budget.allows(sweep_tokens, second, tokens_per_s * second, spent):
            spent += sweep_tokens
            sweeps += second >= EARLY_S
        assert (budget.late_share(tokens_per_s * second, spent) or 0) < 0.05
    assert sweeps > 10


def test_twins_never_hold_more_than_five_percent_of_the_cache():
    allowance = TwinAllowance(cache_tokens=100_000)
    allowance.add(4_000, computed_tokens=10_000)
    assert allowance.allows(1_000, computed_tokens=11_000)
    assert not allowance.allows(1_001, computed_tokens=109_999)
    assert allowance.allows(5_000, computed_tokens=110_000), "by now the first twin has been evicted"
    assert allowance.peak_share == 0.04
