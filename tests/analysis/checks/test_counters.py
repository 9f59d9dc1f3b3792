"""What scrapes and pulses show."""

import math
from random import Random

import pytest
from msgspec.structs import replace

from alh.model.policy import Policy
from alh.model.records import Pulse, RequestRecord, Scrape
from tests.analysis.soaks import START, found, verdict_of

GIB = 2**30


def scrapes(
    count, source="", engine="0", length=lambda i: 3.0, preempted=lambda i: 0, busy=lambda i: True, **fixed
):
    rng, made = Random(0), []
    steps = accepted = finished = preemptions = 0
    for i in range(count):
        requests = rng.randint(140, 160) * busy(i)
        finished += requests
        steps += 13 * requests
        accepted += 13 * requests * (length(i) - 1) * rng.gauss(1, 0.02)
        preemptions += preempted(i)
        counters = {"spec_steps": steps, "accepted_tokens": accepted, "output_tokens": 40 * finished}
        counters |= {"finished_requests": finished, "preemptions": preemptions, "running": 4}
        made.append(Scrape(observed_at=START + 15 * i, source=source, engine=engine, **(counters | fixed)))
    return made


def memory_pulses(gib_at_hour):
    rng = Random(0)
    return [
        Pulse(
            observed_at=START + s,
            in_flight=4,
            silent_s=0,
            engine_memory_bytes=int(GIB * (gib_at_hour(s / 3600) + rng.gauss(0, 0.01))),
        )
        for s in range(0, 12 * 3600, 120)
    ]


def traffic(**fields):
    return [
        RequestRecord(timestamp=START + i, prompt_tokens=900, cacheable_tokens=850, **fields)
        for i in range(400)
    ]


@pytest.mark.parametrize(("count", "outcome"), [(30, "inconclusive"), (31, "pass")])
def test_scrapes_alone_need_thirty_active_ones(count, outcome):
    assert verdict_of(scrapes(count)).verdict == outcome


def test_an_idle_server_has_not_stalled():
    assert verdict_of(scrapes(60, busy=lambda i: False, running=0)).verdict == "inconclusive"


def test_one_rank_that_holds_requests_with_frozen_counters_has_stalled():
    """vLLM 39863, vllm-ascend 13964."""
    [finding] = verdict_of(scrapes(40, "pod") + scrapes(40, "pod", "1", busy=lambda i: i <= 10)).findings
    assert (finding.signal, finding.source, finding.onset_s, finding.alerted_at_s) == (
        "stall",
        "pod engine 1",
        150,
        210,
    )


def test_a_stall_in_the_pulses_alerts_when_the_policy_says():
    pulses = [Pulse(observed_at=START + s, in_flight=2, silent_s=s) for s in range(50)]
    assert not verdict_of(pulses).findings
    assert [f.alerted_at_s for f in verdict_of(pulses, Policy(stall_s=20)).findings] == [20]


def test_counters_that_begin_again_are_a_restart_and_no_loss():
    before = scrapes(40)
    after = [replace(scrape, observed_at=scrape.observed_at + 600) for scrape in before]
    verdict = verdict_of(before + after)
    assert verdict.verdict == "pass"
    assert any("restarted" in note for note in verdict.notes)


def test_drafts_that_rise_while_accepted_tokens_stay_flat_name_the_replica():
    """vLLM 52479."""
    [finding] = verdict_of(scrapes(90, "a") + scrapes(90, "b", length=lambda i: 3 if i < 60 else 1)).findings
    assert (finding.signal, finding.shape, finding.source) == ("acceptance_length", "step", "b")


def test_a_collapse_shows_in_the_shortest_watch_that_gets_a_verdict():
    quick = [
        replace(scrape, observed_at=START + i / 4)
        for i, scrape in enumerate(scrapes(31, length=lambda i: 3 if i < 20 else 1))
    ]
    assert found(verdict_of(quick)) == {("acceptance_length", None, "step")}


def test_scrapes_that_rest_on_a_handful_of_drafts_raise_nothing():
    rng, records = Random(0), scrapes(100)
    for _ in range(600):
        last = records[-1]
        accepted = sum(rng.randint(0, 4) for _ in range(3))
        rises = {
            "observed_at": 15,
            "spec_steps": 3,
            "accepted_tokens": accepted,
            "output_tokens": accepted + 3,
        }
        records.append(replace(last, **{name: getattr(last, name) + rise for name, rise in rises.items()}))
    assert verdict_of(records).verdict == "pass"


def test_a_slow_leak_alerts():
    """vLLM 44175."""
    [finding] = verdict_of(memory_pulses(lambda hours: 6 + 0.57 * hours / 12)).findings
    assert (finding.signal, finding.shape) == ("memory", "drift")
    assert finding.rate_per_hour == pytest.approx(0.57 / 12 * GIB, rel=0.15)


@pytest.mark.parametrize("gib", [lambda hours: 7 - math.exp(-hours * 6), lambda hours: 6 + (hours > 5)])
def test_memory_that_fills_up_or_jumps_once_is_no_leak(gib):
    assert not verdict_of(memory_pulses(gib)).findings


def test_preemptions_alert_when_they_rise_and_are_a_note_when_steady():
    assert found(verdict_of(scrapes(200, preempted=lambda i: 40 * (i > 120)))) == {
        ("preemptions", None, "step")
    }
    steady = verdict_of(scrapes(200, preempted=lambda i: 40))
    assert steady.verdict == "pass"
    assert any("preempted 7,960 times" in note for note in steady.notes)


def test_a_hit_counter_that_stays_at_zero_while_responses_hit_is_a_note():
    """vllm-ascend 15744."""
    verdict = verdict_of(traffic(cached_tokens=800) + scrapes(27, cache_hit_tokens=0, spec_steps=None))
    assert verdict.verdict == "pass"
    assert any("counter is wrong" in note for note in verdict.notes)


def test_counters_show_a_cache_that_never_hits_where_responses_say_nothing():
    counters = [
        Scrape(observed_at=START + s, cache_queried_tokens=900 * s, cache_hit_tokens=0)
        for s in range(0, 400, 5)
    ]
    assert found(verdict_of(traffic() + counters)) == {("cache_hit_rate", None, "level")}


def test_a_server_that_never_looks_in_its_cache_has_caching_off():
    counters = scrapes(27, cache_queried_tokens=0, cache_hit_tokens=0, spec_steps=None)
    verdict = verdict_of(traffic(cached_tokens=0) + counters)
    assert verdict.verdict == "pass"
    assert any("caching is off" in entry.detail for entry in verdict.coverage)


def test_a_speculating_server_whose_responses_have_no_counts_does_not_pass():
    pulse = Pulse(observed_at=START, in_flight=1, silent_s=0)
    assert verdict_of([*traffic(cached_tokens=800), *scrapes(27), pulse]).verdict == "inconclusive"


def test_past_the_limit_on_engines_the_first_are_still_judged(monkeypatch):
    monkeypatch.setattr("alh.analysis.windows.fleet.MAX_ENGINES", 2)
    verdict = verdict_of([*scrapes(10, "a", length=lambda i: 1.0), *scrapes(10, "b"), *scrapes(10, "c")])
    assert [finding.source for finding in verdict.findings] == ["a"]
    assert any("later ones are not judged" in entry.detail for entry in verdict.coverage)


def test_an_engine_that_left_gives_up_its_place(monkeypatch):
    monkeypatch.setattr("alh.analysis.windows.fleet.MAX_ENGINES", 1)
    later = [replace(s, observed_at=s.observed_at + 4000) for s in scrapes(10, "b", length=lambda i: 1.0)]
    assert [finding.source for finding in verdict_of([*scrapes(10, "a"), *later]).findings] == ["b"]


@pytest.mark.parametrize(
    ("records", "advice"),
    [
        ([Scrape(observed_at=START, error="HTTP 404")], "No metrics could be read; check the address"),
        (scrapes(40, busy=lambda i: False, running=0), "work: 0; a verdict needs 30, so watch for longer"),
        (traffic()[:40], "a verdict needs 300, so run for longer"),
    ],
)
def test_too_little_evidence_comes_with_the_next_step(records, advice):
    assert advice in verdict_of(records).summary
