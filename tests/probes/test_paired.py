import numpy as np

from alh.model.records import RequestRecord
from alh.probes.cache_rot import compare


def pairs(aged_steps, fresh_steps):
    def record(steps):
        return RequestRecord(timestamp=0, spec_steps=int(steps), accepted_tokens=39 - int(steps))

    return [(record(aged), record(fresh)) for aged, fresh in zip(aged_steps, fresh_steps, strict=True)]


def test_identical_sides_rule_out_a_small_loss_but_not_every_loss():
    comparison = compare(pairs([13] * 16, [13] * 16))
    assert (comparison.aged, comparison.loss, comparison.p_value) == (3, 0, 1)
    assert 0.01 < comparison.loss_at_most < 0.02


def test_twelve_pairs_that_all_fell_are_one_chance_in_4096():
    comparison = compare(pairs([14] * 12 + [13] * 4, [13] * 16))
    assert comparison.p_value == 1 / 4096
    assert round(comparison.loss, 3) == 0.055


def test_a_noisy_healthy_server_is_flagged_no_more_often_than_the_level():
    rng = np.random.default_rng(0)
    p_values = [compare(pairs(*rng.integers(10, 17, (2, 10)))).p_value for _ in range(200)]
    assert np.mean(np.array(p_values) <= 0.05) <= 0.08
