"""The benchmark's own arithmetic, which the documented figures rest on."""

import math

import numpy as np
from scipy.stats import kendalltau

from alh.model.verdict import Finding, Shape, Signal
from benchmarks.detector import CASES, RULES, Fault, Score, report, report_messes, score_findings
from benchmarks.detector_rivals import Windows


def windows(lengths):
    """One type, with a request in the second half of every ten minutes."""
    count = len(lengths)
    return Windows(
        600.0 * np.arange(count) + 599, np.zeros(count, int), np.ones(count), np.array(lengths) - 1
    )


def test_the_threshold_rule_alerts_at_the_end_of_the_first_low_half_hour():
    assert windows([3.0] * 3 + [2.86] * 3 + [2.84] * 6).threshold_rule() == [5400]
    assert windows([3.0] * 12).threshold_rule() == [math.inf]


def test_mann_kendall_agrees_with_scipy():
    lengths = 3 - 0.005 * np.arange(60) + np.random.default_rng(0).normal(0, 0.05, 60)
    chances = {
        n: kendalltau(range(n), lengths[:n], alternative="less", method="asymptotic").pvalue
        for n in range(8, 61)
    }
    expected = min(n for n, chance in chances.items() if chance < 0.001)
    assert abs(windows(lengths).mann_kendall(0.001)[0] / 600 - expected) <= 1


def test_a_finding_on_a_healthy_type_or_before_the_onset_is_false():
    def scored(*alerts):
        usual = {"signal": Signal.ACCEPTANCE_LENGTH, "shape": Shape.DRIFT, "baseline": 3, "current": 2}
        findings = [
            Finding(prompt_type=name, alerted_at_s=at_s, message="", **usual) for name, at_s in alerts
        ]
        return score_findings(findings, Fault(types=1, within_min=1, onset_h=1))

    assert scored((None, 3660), ("type-00", 3720)) == Score(False, 1, 2)
    assert scored(("type-01", 3660)) == scored(("type-00", 60)) == Score(True)


def test_missed_targets_are_reported():
    def missed(score):
        return report({case: [dict.fromkeys(RULES, Score(False)) | {"alh": score}] for case in CASES})

    assert missed(Score(False, 1, 1)) == []
    assert len(missed(Score(True, 1, 1))) == 1
    assert len(missed(Score(False, 2.5, 2.5))) == 1
    assert missed(Score(False, 1))


def test_messy_traffic_must_be_quiet_and_pass_and_show_its_losses():
    def missed(healthy, planted):
        return len(report_messes({"a": [healthy] * 2}, {"a": [planted]}, [Score(False, passed=True)] * 8))

    assert missed(Score(False, passed=True), Score(False, 5)) == 0
    assert missed(Score(False, passed=True), Score(False)) == 1
    assert missed(Score(False), Score(False, 5)) == 1
    assert missed(Score(True), Score(False, 5)) == 2
