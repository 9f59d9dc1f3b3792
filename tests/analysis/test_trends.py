"""Traffic alone: the shapes that must alert, and the ones that must not."""

from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from alh.analysis.detector import Detector
from alh.logs.request_log import read_log
from alh.model.batch import Batch
from alh.model.policy import MinimumEffects, Policy
from alh.model.verdict import Signal
from benchmarks.detector_traffic import EPOCH, HOUR, Simulation, judge, ramp, wandering
from tests.analysis.soaks import found

AL, HITS = "acceptance_length", "cache_hit_rate"
RECORDING = Path(__file__).parents[3] / "shared/drift/recorded/vllm-0.22.1-patched.csv"
SMALL = Simulation(hours=2, peak_rate=8, load_cycle_h=0.75, types=12)


def columns(only_acceptance=False, **changes):
    made = replace(SMALL, **changes).columns(seed=1)
    slow_to_judge = ("ttft_s", "cached_tokens") if only_acceptance else ()
    return {name: column for name, column in made.items() if name not in slow_to_judge}


def test_hot_types_that_slide_are_named_with_onset_and_rate():
    """vLLM 41838."""
    made = columns(hours=3, acceptance=ramp(3, 0.06, from_h=1))
    verdict = judge(made)
    assert found(verdict) - {(AL, None, "drift")} == {(AL, f"type-0{kind}", "drift") for kind in range(3)}
    f = next(f for f in verdict.findings if f.prompt_type == "type-00")
    assert f.onset_s == pytest.approx(HOUR, abs=1200)
    assert f.baseline == pytest.approx(verdict.types["type-00"].acceptance_length / 0.96, rel=0.015)
    assert f.rate_interval[0] < f.rate_per_hour < f.rate_interval[1] < 0
    assert f.rate_per_hour == pytest.approx(-0.06 * f.baseline, rel=0.5)
    assert any(f.follows_volume for f in verdict.findings)


def test_a_slide_that_speeds_up_on_every_type():
    """SGLang 28771."""
    verdict = judge(columns(True, acceptance=lambda a: 1 - 0.43 * (a.hours / 2) ** 2))
    assert {f.prompt_type for f in verdict.findings if f.shape == "drift"} >= set(verdict.types)
    assert verdict.findings[0].alerted_at_s < HOUR
    assert not any(f.follows_volume for f in verdict.findings)


def test_one_type_stuck_at_one_is_a_step_within_two_ticks_and_not_slowness():
    """vLLM 56734."""
    [f] = judge(columns(acceptance=lambda a: np.where((a.kind == 7) & (a.hours > 1), 0, 1))).findings
    assert (f.signal, f.prompt_type, f.shape) == (AL, "type-07", "step")
    assert HOUR < f.alerted_at_s < HOUR + 210


@pytest.mark.parametrize("drafts_go_on", [True, False])
def test_acceptance_that_stops_everywhere(drafts_go_on):
    """vLLM 52479, and its twin where no drafts are made at all."""
    made = columns(True, hours=0.5, acceptance=lambda a: 1.0 * (a.hours < 0.4))
    made["spec_steps"][made["accepted_tokens"] == 0] *= drafts_go_on
    verdict = judge(made)
    assert found(verdict) >= {(AL, name, "step") for name in verdict.types}


def test_the_only_cold_type_is_reported_once_and_by_name():
    verdict = judge(columns(True, types=2, acceptance=lambda a: 1 - 0.03 * (a.kind == 1) * a.hours))
    assert [f.prompt_type for f in verdict.findings if not f.message.startswith("All")] == ["type-01"]


def test_a_drift_that_each_restart_undoes_adds_up_over_the_restarts():
    sawtooth = lambda a: 1 - 0.035 * (a.kind < 2) * (a.hours % 0.5) / 0.5  # noqa: E731
    made = columns(True, hours=2.5, peak_rate=16, load_cycle_h=None, restart_every_h=0.5, acceptance=sawtooth)
    verdict = judge(made)
    assert any("each restart" in f.message for f in verdict.findings)
    assert {f.prompt_type for f in verdict.findings} <= {None, "type-00", "type-01"}


def test_a_restart_that_cures_a_drift_is_reported():
    verdict = judge(
        columns(True, restart_every_h=1.5, acceptance=lambda a: 1 - 0.1 * (a.kind == 0) * (a.hours % 1.5))
    )
    assert found(verdict) - {(AL, None, "drift")} == {(AL, "type-00", "drift")}
    assert any(n.startswith("type-00: after the restart") and "came back" in n for n in verdict.notes)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"load_cycle_h": 4}, id="load only climbs, and latency with it"),
        pytest.param(
            {"load_cycle_h": 2, "peak_rate": 16, "acceptance": lambda a: 1 - 0.08 * (a.load > 0.8)},
            id="a cliff at a load not seen before",
        ),
        pytest.param({"load_cycle_h": 3, "step_time": lambda a: 1 + 3 * a.load**4}, id="a knee in latency"),
        pytest.param({"drifting_mix": True}, id="the mix moves"),
        pytest.param({"acceptance": wandering(0.012, 900)}, id="more wander than assumed"),
        pytest.param({"restart_every_h": 0.7}, id="restarts"),
        pytest.param({"step_time": lambda a: 1 + (abs(a.hours - 1) < 0.02)}, id="a slow two minutes"),
        pytest.param({"peak_rate": 0.1, "hours": 3}, id="a handful of drafts"),
    ],
)
def test_healthy_traffic_passes(changes):
    verdict = judge(columns(**changes))
    assert (verdict.verdict, verdict.findings) == ("pass", [])


def test_a_dip_at_peak_load_is_a_note():
    verdict = judge(columns(True, acceptance=lambda a: 1 - 0.06 * a.load**2))
    assert verdict.verdict == "pass"
    assert any("at peak load" in note for note in verdict.notes)


def test_a_loss_at_a_new_load_is_unchecked_until_it_outlasts_the_load():
    made = replace(SMALL, peak_rate=30, load_cycle_h=2, acceptance=lambda a: 1 - 0.12 * (a.hours > 0.6))
    columns = {name: made.columns(1)[name] for name in ("timestamp", "spec_steps", "accepted_tokens")}
    climbing = judge(
        {name: column[columns["timestamp"] < EPOCH + 0.8 * HOUR] for name, column in columns.items()}
    )
    assert (climbing.verdict, climbing.ruled_out_loss) == ("inconclusive", None)
    assert "came with more load" in climbing.summary
    assert found(judge(columns)) == {(AL, None, "step")}


def test_a_collapse_in_thin_traffic_does_not_wait_for_a_long_tick():
    made = columns(
        True, hours=48, peak_rate=0.3, load_cycle_h=None, acceptance=lambda a: 1.0 * (a.hours < 47)
    )
    assert 0 < judge(made).findings[0].alerted_at_s - 47 * HOUR < 200


@pytest.mark.parametrize("types", [40, 400])
def test_a_small_cache_that_evicts_is_a_note(types):
    made = columns(hours=0.5, types=types)
    made["prompt_type"] = (
        np.random.default_rng(0).integers(types, size=len(made["timestamp"])).astype(str).astype(object)
    )
    cache = deque(maxlen=4)
    for request, name in enumerate(made["prompt_type"]):
        made["cached_tokens"][request] = made["cacheable_tokens"][request] * (name in cache)
        if name in cache:
            cache.remove(name)
        cache.append(name)
    del made["ttft_s"], made["latency_s"]
    verdict = judge(made)
    assert verdict.verdict == "pass"
    assert any("may be too small" in note for note in verdict.notes)


def test_the_hit_rate_of_a_trace_whose_prompts_repeat_ever_more_or_less_is_no_loss():
    """The ideal hit rate of the Mooncake synthetic trace doubles; here it halves."""
    made = columns(hours=1)
    kept = 1 - (made["timestamp"] - EPOCH) / HOUR / 2
    made["cacheable_tokens"] *= kept
    made["cached_tokens"] *= kept
    del made["prompt_type"], made["ttft_s"]
    assert judge(made).verdict == "pass"


def test_an_idle_hour_is_a_gap():
    made = columns()
    kept = abs(made["timestamp"] - EPOCH - HOUR) > HOUR / 2
    assert judge({name: column[kept] for name, column in made.items()}).verdict == "pass"


def test_the_minimum_effect_is_the_policys():
    made = columns(True, acceptance=ramp(12, 0.04))
    assert judge(made).verdict == "regression"
    assert (
        judge(made, Detector(Policy(minimum_effect=MinimumEffects(acceptance_length=0.15)))).verdict == "pass"
    )


def test_hits_that_stop_are_not_taken_for_a_slower_prefill():
    verdict = judge(columns(hours=1, hit_chance=lambda a: a.hours < 0.5))
    assert found(verdict) - {(HITS, None, "step")} == {(HITS, name, "step") for name in verdict.types}
    assert verdict.findings[0].alerted_at_s < HOUR / 2 + 120


@pytest.mark.parametrize("has_cacheable", [True, False])
def test_a_hit_rate_that_falls_because_prompts_grow_is_no_loss(has_cacheable):
    made = columns(hours=1)
    made["prompt_tokens"] += (made["timestamp"] - EPOCH) * 5
    for name in ("ttft_s", *([] if has_cacheable else ["cacheable_tokens"])):
        del made[name]
    assert judge(made).verdict == "pass"


def test_without_types_a_moving_mix_is_not_a_loss_of_hits():
    made = columns(hours=1, drifting_mix=True)
    assert (
        judge({name: made[name] for name in ("timestamp", "prompt_tokens", "cached_tokens")}).verdict
        == "pass"
    )


def test_slower_steps_alert_once_or_warn_as_the_policy_says():
    made = columns(step_time=lambda a: 1 + 0.15 * a.hours)
    assert found(judge(made)) == {("time_per_output_token", None, "drift")}
    verdict = judge(made, Detector(Policy(warn_only=(Signal.TIME_PER_OUTPUT_TOKEN,))))
    assert verdict.verdict == "pass"
    assert any(note.startswith("Warning only (time_per_output_token)") for note in verdict.notes)


def test_one_type_that_slows_alone_is_named():
    verdict = judge(columns(first_token_time=lambda a: 1 + 0.5 * (a.kind == 1) * (a.hours > 1)))
    assert found(verdict) - {("time_to_first_token", None, "step")} == {
        ("time_to_first_token", "type-01", "step")
    }


def test_a_closed_loop_that_sends_less_as_the_server_slows_does_not_excuse_it():
    made = columns(hours=1, load_cycle_h=None, step_time=lambda a: 1 + a.hours)
    hours = (made["timestamp"] - EPOCH) / HOUR
    made["timestamp"] = EPOCH + HOUR * (hours + hours**2 / 2)
    assert found(judge(made)) == {("time_per_output_token", None, "drift")}


@pytest.mark.skipif(not RECORDING.exists(), reason="the recording is not part of the repository")
def test_real_traffic_on_a_patched_vllm_raises_nothing():
    detector = Detector(Policy())
    detector.feed(Batch(read_log(RECORDING)))
    verdict = detector.verdict()
    assert (verdict.verdict, verdict.requests.ok) == ("pass", 6988)
