"""Untidy traffic must pass, and must not hide a real loss."""

from dataclasses import replace

import numpy as np
import pytest

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import MIXED_TRAFFIC, Scrape
from benchmarks.detector_mess import Mess, MovingMix, Scraped, hot_types_lose
from benchmarks.detector_traffic import EPOCH, HOUR, judge
from tests.analysis.soaks import found, verdict_of

AL, HITS, STEP_TIME = "acceptance_length", "cache_hit_rate", "time_per_output_token"
SHORT = Mess(hours=2, rate=2, types=6)
ONLY_ACCEPTANCE = ("cached_tokens", "ttft_s", "latency_s")
ONLY_LATENCY = ("cached_tokens", "accepted_tokens")
ONLY_HITS = ("spec_steps", "accepted_tokens", "ttft_s", "latency_s")


def columns(without, seed=0, **changes):
    return {
        name: each for name, each in replace(SHORT, **changes).columns(seed).items() if name not in without
    }


def signals(verdict):
    return {finding.signal for finding in verdict.findings}


def thinned(made, is_busy):
    """Half the rate, except where `is_busy` of the hour says so."""
    kept = is_busy((made["timestamp"] - EPOCH) / HOUR) | (np.arange(len(made["timestamp"])) % 2 == 0)
    return {name: column[kept] for name, column in made.items()}


@pytest.mark.parametrize(
    "mess", [{"sessions": True}, {"wander": 0.02, "rate": 6}], ids=["sessions", "wander"]
)
def test_noise_is_learned_and_a_loss_still_shows_through_it(mess):
    assert {judge(columns(ONLY_ACCEPTANCE, seed, **mess)).verdict for seed in range(3)} == {"pass"}
    assert signals(judge(columns(ONLY_ACCEPTANCE, acceptance=hot_types_lose(0.2, 1), **mess))) == {AL}


def test_a_batch_job_excuses_a_slowdown_as_far_as_its_tokens_go():
    assert judge(columns(ONLY_LATENCY, batch_job=True)).verdict == "pass"
    slowed = columns(ONLY_LATENCY, batch_job=True, step_time=lambda a: 1 + (a.hours > 0.5))
    assert signals(judge(slowed)) == {STEP_TIME}


@pytest.mark.parametrize(
    ("mess", "note"),
    [
        ({"edit_tokens": 800}, "type-00: prompts have been 1"),
        ({"edit_tokens": -3000}, "shorter"),
        ({"growing_context": True}, "type-01: prompts"),
    ],
)
def test_a_type_whose_prompts_change_gets_a_new_baseline(mess, note):
    verdict = judge(columns(("ttft_s", "latency_s"), rate=4, **mess))
    assert verdict.verdict == "pass"
    assert any(note in each and "new baseline" in each for each in verdict.notes)


def test_an_edited_type_is_judged_afterwards():
    made = columns(ONLY_ACCEPTANCE, acceptance=lambda a: 1 - (a.kind == 0) * (a.hours // 0.7) * 0.08)
    made["prompt_tokens"] += 800 * (made["timestamp"] > EPOCH + 0.7 * HOUR)
    verdict = judge(made)
    assert (AL, "type-00", "step") in found(verdict)
    assert verdict.findings[0].alerted_at_s > 1.4 * HOUR


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize(("factor", "signal"), [("acceptance", AL), ("hit_chance", HITS)])
def test_no_change_of_prompts_excuses_a_collapse(factor, signal, typed):
    without = ("ttft_s", "latency_s", *(() if typed else ["prompt_type"]))
    made = columns(without, hours=0.5, **{factor: lambda a: 1.0 * (a.hours < 0.3)})
    made["prompt_tokens"] *= 1 + 3 * (made["timestamp"] > EPOCH + 0.3 * HOUR)
    assert signals(judge(made)) == {signal}


def test_a_mix_that_moves_under_metrics_is_a_note_unless_drafts_collapse_with_it():
    verdict = MovingMix(hours=1).verdict(0)
    assert verdict.verdict == "pass"
    assert any("the mix has moved" in note for note in verdict.notes)
    assert signals(MovingMix(hours=1, acceptance_after=0.05).verdict(0)) == {AL}


def test_thin_traffic_may_follow_the_day_but_not_slow_at_a_steady_rate():
    assert judge(columns(ONLY_LATENCY, hours=30, rate=0.015, daily_cycle=True)).verdict == "pass"
    # On this seed the rate rises by a quarter, through chance.
    slowing = columns(ONLY_LATENCY, 6, hours=12, rate=0.02, types=3, step_time=lambda a: 1 + 0.05 * a.hours)
    assert signals(judge(slowing)) == {STEP_TIME}


def test_a_hot_type_has_a_bound_though_it_stopped_or_seldom_drafts():
    made = columns(("ttft_s", "latency_s"), hours=1, rate=8, types=12)
    seconds, names = made["timestamp"] - EPOCH, made["prompt_type"]
    made["spec_steps"][(names == "type-01") & (np.arange(len(names)) % 10 > 0)] = np.nan
    kept = (names != "type-00") | (seconds < 0.4 * HOUR)
    verdict = judge({name: column[kept] for name, column in made.items()})
    bounds = {(c.signal, c.prompt_type): c.smallest_change for c in verdict.coverage if c.prompt_type}
    assert bounds.keys() >= {(AL, "type-00"), (AL, "type-01"), (HITS, "type-00")}
    assert all(bound and bound < 0.5 for bound in bounds.values()), bounds


def watched(hours, rate, length, tokens):
    """A watch of counters. Each argument but the first is a function of the hour."""
    hour = np.arange(0, hours, 1 / 60)
    requests = 60 * rate(hour) * np.ones(len(hour))
    output = requests * tokens(hour)
    steps = output / length(hour) * np.random.default_rng(0).normal(1, 0.015, len(hour))
    rises = {"finished_requests": requests, "prompt_tokens": 2000 * requests, "output_tokens": output}
    rises |= {"spec_steps": steps, "accepted_tokens": output - steps}
    scrapes = [
        Scrape(observed_at=EPOCH + HOUR * at, **dict(zip(rises, totals, strict=True)))
        for at, totals in zip(hour.tolist(), np.cumsum(list(rises.values()), axis=1).T.tolist(), strict=True)
    ]
    return verdict_of(scrapes, Policy(resolve_alerts=True))


@pytest.mark.parametrize(
    ("tokens", "outcome"), [(300, "regression"), (220, "regression"), (900, "pass"), (90, "pass")]
)
def test_answers_show_another_mix_only_if_their_tokens_and_steps_both_move(tokens, outcome):
    verdict = watched(
        1.5, lambda _: 3, lambda h: np.where(h < 1, 3, 2.2), lambda h: np.where(h < 1, 300, tokens)
    )
    assert verdict.verdict == outcome
    assert any("the mix has moved" in note for note in verdict.notes) == (outcome == "pass")


@pytest.mark.parametrize("start_h", [3, 9, 16, 20])
@pytest.mark.parametrize(("low", "shrinks"), [(2.2, True), (2.55, False)], ids=["fewer tokens", "more steps"])
def test_an_hour_of_lost_acceptance_alerts_at_any_time_of_day(start_h, low, shrinks):
    def length(hour):
        return np.where((hour > 3) & (hour < 4), low, 3)

    def rate(hour):
        return 3 + 2 * np.sin(2 * np.pi * (start_h + hour) / 24)

    [finding] = watched(4.5, rate, length, lambda h: 100 * length(h) if shrinks else 300).findings
    assert 3 * HOUR < finding.alerted_at_s < 4 * HOUR < finding.resolved_at_s


@pytest.mark.parametrize(
    ("without", "loss"),
    [
        (ONLY_HITS, {"hit_chance": lambda a: 1 - 0.2 * (a.hours > 1)}),
        (ONLY_ACCEPTANCE, {"acceptance": lambda a: 1 - 0.06 * (a.hours > 1)}),
        (ONLY_LATENCY, {"step_time": lambda a: 1 + 4 * (a.hours > 1)}),
    ],
)
def test_a_loss_that_came_with_load_and_never_went_is_unchecked(without, loss):
    verdict = judge(thinned(columns(without, rate=4, **loss), lambda hours: hours > 1))
    assert verdict.verdict == "inconclusive"
    assert "came with more load" in verdict.summary
    assert not any("comes back" in note for note in verdict.notes)


@pytest.mark.parametrize(("kept", "outcome"), [(0.9, "pass"), (0.5, "regression")])
def test_hits_may_dip_at_each_peak_but_not_halve(kept, outcome):
    def is_peak(hours):
        return hours % 0.8 > 0.4

    made = columns(ONLY_HITS, rate=4, hit_chance=lambda a: np.where(is_peak(a.hours), kept, 1))
    verdict = judge(thinned(made, is_peak))
    assert verdict.verdict == outcome
    assert any("comes back at low load" in note for note in verdict.notes) == (outcome == "pass")


def test_a_cold_type_that_slows_is_named():
    made = columns(ONLY_LATENCY, types=40, step_time=lambda a: 1 + (a.kind == 35) * (a.hours > 1))
    assert found(judge(made)) == {(STEP_TIME, "type-35", "step")}


def test_a_slowdown_shows_without_times_to_first_token():
    made = columns(("ttft_s", "accepted_tokens"), hours=1, step_time=lambda a: 1 + (a.hours > 0.5))
    assert signals(judge(made)) == {STEP_TIME}


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize(("kept", "expected"), [(0.7, set()), (0.0, {AL})])
def test_real_prompts_excuse_a_fall_but_no_collapse_even_in_20_seconds(mixed, kept, expected):
    made = columns(
        ONLY_ACCEPTANCE, hours=20 / HOUR, rate=25, acceptance=lambda a: np.where(a.time_s > 11, kept, 1)
    )
    if mixed:
        made["prompt_type"][:] = MIXED_TRAFFIC
    assert signals(judge(made, Detector(Policy(sentinels_only=not mixed)))) == expected


def test_sessions_under_metrics_do_not_hide_a_step():
    """A reading holds many requests, and a lone series is held to its own quiet history."""
    assert Scraped(Mess(sessions=True, hours=3.2)).verdict(0).findings == []
    fallen = Mess(sessions=True, hours=3.2, acceptance=lambda a: 1 - 0.2 * (a.hours > 3))
    assert signals(Scraped(fallen).verdict(0)) == {AL}


@pytest.mark.parametrize("seed", [121, 253], ids=["the first, alone at low load", "a long one that misses"])
def test_one_users_session_raises_nothing(seed):
    columns = Mess(sessions=True, rate=1).columns(seed)
    early = columns["timestamp"] < EPOCH + 1.5 * HOUR
    assert judge({name: column[early] for name, column in columns.items()}).findings == []


def test_answers_of_one_token_are_no_baseline_for_the_time_per_token():
    scrapes = [
        Scrape(
            observed_at=EPOCH + 15 * n,
            finished_requests=30 * n,
            output_tokens=30 * n,
            tpot_count=30 * n,
            tpot_sum_s=0.3 * max(n - 100, 0),
        )
        for n in range(300)
    ]
    detector = Detector(Policy())
    detector.feed(Batch.of(scrapes))
    assert detector.verdict().verdict == "pass"
