import pytest

from alh.probes.step_time import StepBaseline, judge

GREEDY = [0.010, 0.011, 0.010]


@pytest.mark.parametrize(
    ("sampled", "status"),
    [([0.012, 0.013, 0.012], "pass"), ([0.030, 0.012, 0.030], "pass"), ([0.016, 0.017, 0.016], "fail")],
    ids=["a light sampler", "noise in some rounds", "a heavy sampler"],
)
def test_the_sampler_may_take_up_to_three_tenths_of_a_step(sampled, status):
    assert judge({"greedy": GREEDY, "sampled": sampled}, None, 0.1).status == status


@pytest.mark.parametrize(("earlier_s", "findings"), [(0.0095, 0), (0.009, 2)])
def test_a_step_may_be_a_little_slower_than_the_baseline(earlier_s, findings):
    baseline = StepBaseline("model", {"greedy": earlier_s, "sampled": earlier_s})
    assert len(judge({"greedy": GREEDY, "sampled": GREEDY}, baseline, 0.1).findings) == findings
