"""The signals in an engine's metrics, and those that go missing from them."""

import pytest

from alh.model.policy import Policy
from alh.model.records import Pulse, RequestRecord
from tests.analysis.replicas import IDLE, after, alerts, gaps, replica
from tests.analysis.soaks import START, verdict_of

WATCH = Policy(resolve_alerts=True)
GIB = 2**30


def watched(minutes, script, every_s=15):
    return verdict_of(replica(minutes, script, every_s=every_s), WATCH)


def during(start, end, changes):
    return lambda minute: changes if start < minute < end else {}


@pytest.mark.parametrize("drafted", [0, 0.4])
def test_drafts_that_stop_are_a_loss_that_resolves(drafted):
    verdict = watched(40, during(15, 25, {"drafted": drafted}))
    assert alerts(verdict) == [("acceptance_length", "a", True)]
    assert verdict.findings[0].resolved_at_s > 25 * 60


def test_an_engine_that_is_set_to_speculate_and_never_does_is_a_finding():
    [finding] = watched(10, lambda _: {"drafted": 0}).findings
    assert (finding.signal, finding.shape, finding.current) == ("acceptance_length", "level", 1)


@pytest.mark.parametrize(
    "script",
    [
        lambda _: {"spec_steps": None, "accepted_tokens": None},
        lambda minute: {"drafted": 0.05 * (minute % 1 > 0)},
        lambda minute: {"requests": 1, "drafted": not 5 < minute < 7},
    ],
    ids=["no speculation", "n-gram, which seldom drafts", "a few requests with no draft"],
)
def test_an_engine_that_need_not_draft_passes(script):
    assert watched(20, script).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "signal"), [("spec_steps", "acceptance_length"), ("cache_hit_tokens", "cache_hit_rate")]
)
def test_a_counter_that_vanishes_never_passes(name, signal):
    verdict = watched(20, after(10, {name: None}))
    assert (verdict.verdict, gaps(verdict)) == ("inconclusive", {(signal, "a")})


@pytest.mark.parametrize("script", [lambda _: {"hits": 0}, lambda minute: {"hits": 0.2 * (minute < 10)}])
def test_a_cache_that_never_hits_or_a_weak_one_that_stops_does_not_pass(script):
    verdict = watched(20, script)
    assert (verdict.verdict != "pass", gaps(verdict)) == (True, {("cache_hit_rate", "a")})


@pytest.mark.parametrize(("own", "external"), [(0.1, 0.55), (0.8, 0.12)])
def test_hits_that_an_external_tier_loses_are_a_finding(own, external):
    verdict = watched(60, lambda minute: {"hits": own, "external": external * (minute < 30)})
    assert alerts(verdict) == [("cache_hit_rate", "a external cache", False)]


def test_a_cache_that_warms_up_takes_hits_from_the_external_tier():
    verdict = watched(60, lambda m: {"hits": min(m / 30, 0.85), "external": 0.9 - min(m / 30, 0.85)})
    assert verdict.verdict == "pass"


@pytest.mark.parametrize(
    "failing", [{"failed": 0.12}, {"http": 4}, {"requests": 0, "running": 0, "http": 30}]
)
def test_failures_in_the_metrics_page_and_resolve(failing):
    assert alerts(watched(60, during(20, 22.5, failing))) == [("errors", "a", True)]


def test_a_stray_failure_in_the_metrics_is_no_page():
    assert watched(60, lambda minute: {"http": int(minute % 10 == 5)}).verdict == "pass"


def test_kv_usage_that_climbs_at_like_load_is_a_leak():
    assert alerts(watched(300, lambda m: {"kv_cache_usage": 0.2 + m / 500}, 60)) == [
        ("kv_cache_usage", "a", False)
    ]


def test_kv_usage_that_follows_the_load_is_none():
    def day(minute):
        return {"requests": round(60 + minute), "kv_cache_usage": (60 + minute) / 450}

    assert not watched(300, day, 60).findings


@pytest.mark.parametrize(("minutes", "expected"), [(2, []), (5, [("kv_cache_usage", "a", True)])])
def test_blocks_that_an_idle_engine_holds_for_minutes_are_a_leak(minutes, expected):
    def script(minute):
        return {} if minute < 10 else IDLE | {"kv_cache_usage": 0.4 * (minute < 10 + minutes)}

    assert alerts(watched(20, script)) == expected


def test_a_pods_memory_shows_a_leak_that_the_api_process_does_not():
    def memory(pod):
        verdict = watched(
            300, lambda m: {"memory_bytes": GIB, "pod_memory_bytes": pod and GIB * (6 + m / 200)}, 60
        )
        return alerts(verdict), next(c.detail for c in verdict.coverage if c.signal == "memory")

    assert memory(pod=True) == ([("memory", "a", False)], "Of the pod's working set.")
    assert memory(pod=None)[0] == []
    assert "API process only" in memory(pod=None)[1]


@pytest.mark.parametrize(
    ("minutes", "waiting", "usage", "expected"),
    [
        (3, 0, lambda m: 0.2, []),
        (8, 5, lambda m: m / 30, []),
        (3, 5, lambda m: 0.2, [("stall", "a", True)]),
        (8, 0, lambda m: 0.2, [("stall", "a", True)]),
    ],
    ids=["a lone prefill", "a prefill that takes blocks", "a hang", "a lone request that hangs"],
)
def test_one_long_prefill_is_no_stall(minutes, waiting, usage, expected):
    def script(m):
        frozen = {"requests": 0, "running": 1, "waiting": waiting, "kv_cache_usage": usage(m)}
        return frozen if 10 < m < 10 + minutes else {}

    assert alerts(watched(30, script)) == expected


def soaked(scrapes, **fields):
    traffic = [RequestRecord(timestamp=START + i / 2, prompt_tokens=4000, **fields) for i in range(2400)]
    return verdict_of([Pulse(observed_at=START, in_flight=1, silent_s=0), *traffic, *scrapes])


def test_a_soak_whose_responses_count_no_hits_is_judged_by_the_counters():
    fields = {"cacheable_tokens": 3300, "spec_steps": 33, "accepted_tokens": 67}
    assert soaked(replica(20, source="", every_s=5), **fields).verdict == "pass"
    dying = replica(20, after(10, {"hits": 0.1}), source="", every_s=5)
    assert alerts(soaked(dying, **fields)) == [("cache_hit_rate", None, False)]


def test_counters_that_disagree_with_the_responses_are_a_note():
    fields = {"cacheable_tokens": 0, "cached_tokens": 0, "spec_steps": 50, "accepted_tokens": 50}
    verdict = soaked(replica(20, source=""), **fields)
    assert verdict.verdict == "pass"
    assert "hit rate of 80%, and its responses 0%" in verdict.notes[0]
    assert "acceptance length of 3.00, and its responses 2.00" in verdict.notes[1]
