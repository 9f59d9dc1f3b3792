from dataclasses import replace

import msgspec
import numpy as np
import pytest

from alh.analysis.baseline import Baseline
from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.model.policy import Policy
from alh.model.records import RunInfo
from benchmarks.detector_traffic import EPOCH, Simulation, batches, judge
from tests.analysis.soaks import found

AL = "acceptance_length"
SHORT = Simulation(hours=0.05, peak_rate=15, load_cycle_h=None, types=12)
INFO = RunInfo(
    alh_version="0",
    started_at=EPOCH,
    duration_s=180,
    seed=0,
    workload_name="canary",
    workload={},
    prompts_digest="same",
    workload_digest="same",
    url="",
    model="canary",
)


def versus(before, after, **differences):
    baseline = Baseline.of(batches(before), INFO, msgspec.structs.replace(INFO, **differences))
    return judge(after, Detector(Policy(), baseline))


def test_the_same_build_passes_and_says_what_was_compared():
    verdict = versus(SHORT.columns(0), SHORT.columns(0))
    assert verdict.verdict == "pass"
    assert any("paired by prompt: acceptance length, cache hit rate" in note for note in verdict.notes)


def test_pairing_finds_a_small_loss_that_a_run_alone_cannot():
    worse = replace(SHORT, acceptance=lambda a: 1 - 0.04 * (a.kind == 1)).columns(0)
    assert judge(worse).verdict == "pass"
    [finding] = versus(SHORT.columns(0), worse).findings
    assert (finding.signal, finding.prompt_type, finding.shape) == (AL, "type-01", "level")
    assert finding.current / finding.baseline == pytest.approx(0.96, abs=0.01)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_another_seed_has_other_documents_and_is_no_regression(seed):
    assert versus(SHORT.columns(0), SHORT.columns(seed), prompts_digest="other").verdict == "pass"


def test_a_build_that_is_worse_everywhere_fails_on_another_seed_too():
    worse = replace(SHORT, acceptance=lambda a: 0.85).columns(1)
    assert {f.signal for f in versus(SHORT.columns(0), worse, prompts_digest="other").findings} == {AL}


def test_slower_steps_from_the_first_request():
    """vLLM 40755, in a closed loop: the slower build also gets less load."""
    slower = replace(SHORT, peak_rate=8, step_time=lambda a: 1.8).columns(0)
    assert found(versus(SHORT.columns(0), slower, prompts_digest="other")) == {
        ("time_per_output_token", None, "level")
    }


def test_latency_at_a_load_that_the_baseline_never_saw_is_not_compared():
    busier = replace(SHORT, peak_rate=45, step_time=lambda a: 1.8).columns(0)
    verdict = versus(SHORT.columns(0), busier, prompts_digest="other")
    assert verdict.verdict == "pass"
    assert any("Too little was alike" in note for note in verdict.notes)


def test_a_run_that_lost_its_speculation_does_not_pass():
    plain = SHORT.columns(0)
    plain["spec_steps"][:] = plain["accepted_tokens"][:] = 0
    assert versus(SHORT.columns(0), plain).verdict == "inconclusive"


def test_more_wrong_answers_than_the_baseline():
    before, after = SHORT.columns(0), SHORT.columns(0)
    before["answer_correct"], after["answer_correct"] = (
        1.0 * (before["prompt_id"] % n > 0) for n in (500, 10)
    )
    assert found(versus(before, after)) == {("output", None, "level")}


@pytest.mark.parametrize(
    ("differences", "reason"), [({"model": "x"}, "models"), ({"workload_digest": "x"}, "workloads")]
)
def test_unlike_runs_are_refused(differences, reason):
    with pytest.raises(UsageError, match=f"different {reason}"):
        versus(SHORT.columns(0), SHORT.columns(0), **differences)


def test_records_that_cannot_be_compared_are_refused():
    exact, other = SHORT.columns(0), SHORT.columns(0)
    exact["counts_estimated"] = np.zeros_like(exact["timestamp"])
    with pytest.raises(UsageError, match="estimated acceptance counts with the baseline's exact"):
        versus(exact, other | {"counts_estimated": np.ones_like(other["timestamp"])})
    with pytest.raises(UsageError, match="none of this run's prompt types"):
        versus(exact, other | {"prompt_type": other["prompt_type"] + "x"})
    with pytest.raises(UsageError, match="only 50 successful requests"):
        versus({name: column[:50] for name, column in exact.items()}, other)
