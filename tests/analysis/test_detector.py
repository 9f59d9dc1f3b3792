"""The detector's contract, and the verdicts that need no trend."""

import pickle
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from msgspec import structs

from alh.analysis.detector import Detector
from alh.analysis.windows.table import MAX_KEYS
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Pulse, RequestRecord, Role, Scrape
from benchmarks.detector_traffic import EPOCH, Simulation, batches, judge, ramp
from benchmarks.watch_replicas import Replica
from tests.analysis.soaks import START, DamagedCache, Server, Soak, found, verdict_of

SHORT = Simulation(hours=0.1, peak_rate=10, load_cycle_h=None, types=10)


def requests(count, every_s=0.1, **fields):
    """A field may be a function of the request's number."""
    fields = {"latency_s": 0.05, "spec_steps": 13, "accepted_tokens": 26, "output_tokens": 40} | fields
    return [
        RequestRecord(
            **{"timestamp": START + i * every_s} | {k: v(i) if callable(v) else v for k, v in fields.items()}
        )
        for i in range(count)
    ]


def event(kind, message="", at_s=1000):
    return Event(observed_at=START + at_s, kind=kind, message=message)


@pytest.mark.parametrize("size", [7, 400, 100_000])
def test_a_replay_gives_the_live_findings_at_the_same_times(size):
    live = Soak(DamagedCache())
    replay, alerts = Detector(Policy(), is_soak=True), []
    for start in range(0, len(live.records), size):
        alerts += replay.feed(Batch.of(live.records[start : start + size]))
    assert alerts == live.alerts != []
    assert replay.verdict() == live.verdict


def test_neither_batching_nor_asking_for_verdicts_changes_a_trend():
    made = replace(SHORT, hours=0.5, acceptance=ramp(2, 0.5), restart_every_h=0.4).columns(0)
    asked = Detector(Policy())
    for number, batch in enumerate(batches(made, 97)):
        asked.feed(batch)
        if number % 20 == 0:
            asked.verdict()
    assert asked.verdict().findings
    assert asked.verdict() == judge(made)


def test_asking_for_a_fleets_verdict_changes_nothing_though_it_shares_the_quiet_trends():
    replicas = [Replica(f"replica-{index}", 1.8e9) for index in range(10)]
    asked, left_alone, accepted = Detector(Policy()), Detector(Policy()), None
    for minute in range(1, 40):
        scrapes = [replica.scrape(1.8e9 + 60 * minute) for replica in replicas]
        if minute >= 25:  # from here its drafts are all rejected
            accepted = accepted or scrapes[0].accepted_tokens
            scrapes[0] = structs.replace(scrapes[0], accepted_tokens=accepted)
        for detector in (asked, left_alone):
            detector.feed(Batch.of(scrapes))
        asked.verdict()
    assert {finding.source for finding in asked.verdict().findings} == {"replica-0"}
    assert asked.verdict() == left_alone.verdict()


def test_an_alert_uses_no_later_record():
    made = replace(SHORT, hours=0.5, acceptance=ramp(1, 0.5)).columns(0)
    first = judge(made).findings[0]
    known = made["timestamp"] + made["latency_s"] <= made["timestamp"][0] + first.alerted_at_s + 1
    assert judge({name: column[known] for name, column in made.items()}).findings[0] == first


def test_counts_are_pooled_and_cover_traffic_only():
    records = requests(
        2, spec_steps=lambda i: (10, 30)[i], accepted_tokens=30, prompt_tokens=100, cached_tokens=25
    )
    records += (
        requests(1, error="HTTP 500")
        + requests(5, role=Role.WARMUP)
        + requests(9, role=Role.PROBE, error="x")
    )
    verdict = verdict_of(records)
    assert msgspec.to_builtins(verdict.requests) == {"sent": 3, "ok": 2, "failed": 1, "unsent": 0}
    summary = verdict.types["all"]
    assert (summary.requests, summary.acceptance_length, summary.cache_hit_rate) == (3, 2.5, 0.25)


@pytest.mark.parametrize(("count", "outcome"), [(0, "inconclusive"), (299, "inconclusive"), (300, "pass")])
def test_too_few_requests_are_inconclusive(count, outcome):
    assert verdict_of(requests(count)).verdict == outcome


def test_a_run_in_which_every_request_fails_never_passes():
    records = requests(400, error="HTTP 500: boom")
    [finding] = verdict_of(records).findings
    assert (finding.signal, finding.shape, finding.current) == ("errors", "level", 1.0)
    assert finding.message.endswith("The last: HTTP 500")
    assert verdict_of(records, Policy(warn_only=(finding.signal,))).verdict == "inconclusive"


def test_errors_that_begin_are_a_step_and_a_stray_one_is_a_note():
    verdict = verdict_of(requests(3000, error=lambda i: "reset" if i > 2000 and i % 5 == 0 else None))
    assert found(verdict) == {("errors", None, "step")}
    assert verdict.findings[0].onset_s == pytest.approx(200, abs=15)
    stray = verdict_of(requests(3000, error=lambda i: "503 reset" if i % 1000 == 0 else None))
    assert (stray.verdict, stray.notes) == ("pass", ["3 of 3,000 requests failed. The last: HTTP 503"])


def test_a_rare_type_that_always_fails_is_named():
    records = requests(
        3000, prompt_type=lambda i: "b" if i % 200 else "a", error=lambda i: None if i % 200 else "500"
    )
    assert found(verdict_of(records)) == {("errors", "a", "level")}


def test_wrong_answers_are_judged_against_the_runs_own_early_rate():
    assert verdict_of(requests(3000, answer_correct=lambda i: i % 20 != 0)).verdict == "pass"
    assert found(verdict_of(requests(60, answer_correct=False))) == {("output", None, "level")}
    worse = requests(3000, answer_correct=lambda i: i % (100 if i < 2000 else 8) != 0)
    assert found(verdict_of(worse)) == {("output", None, "step")}


def test_a_load_generator_that_fell_behind_is_inconclusive():
    late = verdict_of(requests(400, due_at=lambda i: START + i * 0.05))
    dropped = verdict_of([*requests(400), *[RequestRecord(timestamp=START + 50, role=Role.UNSENT)] * 100])
    assert late.verdict == dropped.verdict == "inconclusive"
    assert "20% of the requests" in dropped.summary
    assert (dropped.requests.sent, dropped.requests.unsent) == (400, 100)


@pytest.mark.parametrize(
    ("in_flight", "outcome"),
    [([10, 80, 160, 0], "inconclusive"), ([10, 40, 30, 0], "pass"), ([160, 160, 160, 0], "pass")],
    ids=["a queue that grows", "a queue that comes and goes", "many clients in a closed loop"],
)
def test_a_server_that_cannot_keep_up_does_not_pass(in_flight, outcome):
    pulses = [Pulse(observed_at=START + 1 + at, in_flight=n, silent_s=0) for at, n in enumerate(in_flight)]
    started = Event(observed_at=START, kind=EventKind.TRAFFIC_STARTED)
    assert verdict_of([started, *requests(400), *pulses]).verdict == outcome


def test_an_interrupted_run_never_passes():
    verdict = verdict_of([*requests(400), event(EventKind.INTERRUPTED)])
    assert (verdict.verdict, verdict.ruled_out_loss) == ("inconclusive", None)
    assert "interrupted; until then there was no regression in 400 requests" in verdict.summary
    assert "no traffic was answered" in verdict_of([event(EventKind.INTERRUPTED)]).summary


def test_a_policy_can_demand_a_tighter_bound():
    records = Soak(Server()).records
    assert verdict_of(records, Policy(must_rule_out=0.05)).verdict == "pass"
    assert verdict_of(records, Policy(must_rule_out=0.01)).verdict == "inconclusive"


def test_a_server_without_speculation_is_judged_on_the_rest_and_says_so():
    verdict = verdict_of(requests(400, spec_steps=0, accepted_tokens=0, ttft_s=0.01))
    assert (verdict.verdict, verdict.types["all"].acceptance_length, verdict.ruled_out_loss) == (
        "pass",
        None,
        None,
    )
    assert "not judged" in verdict.summary


def test_estimated_counts_are_marked_and_unusable_ones_are_void():
    records = requests(900, counts_estimated=True, accepted_tokens=lambda i: 26 if i < 500 else 5)
    assert verdict_of(records).verdict == "regression"
    assert any("estimate" in note for note in verdict_of(records).notes)
    void = verdict_of([*records, event(EventKind.COUNTS_UNUSABLE, "chunks merge")])
    assert (void.verdict, void.types["all"].acceptance_length) == ("inconclusive", None)
    assert "chunks merge" in void.notes


@pytest.mark.parametrize("healthy_type", [False, True])
@pytest.mark.parametrize(
    ("verify_steps", "outcome"), [(38_000, "regression"), (1500, "inconclusive"), (None, "inconclusive")]
)
def test_a_low_estimate_alerts_only_where_steps_have_drafts(verify_steps, outcome, healthy_type):
    """A drafter that is always wrong; n-gram, which seldom drafts; and a server with no counters."""
    records = requests(400, prompt_type="low", counts_estimated=True, spec_steps=38, accepted_tokens=1)
    if healthy_type:
        records += requests(400, prompt_type="well", counts_estimated=True)
    if verify_steps:  # with other clients' requests
        totals = {"spec_steps": verify_steps, "accepted_tokens": 1000, "output_tokens": 40_000}
        records += [Scrape(observed_at=START + at, **{k: at * v for k, v in totals.items()}) for at in (0, 1)]
    records.append(Pulse(observed_at=START, in_flight=1, silent_s=0.0))
    detector = Detector(Policy(), is_soak=True)
    alerts = detector.feed(Batch.of(sorted(records, key=lambda record: record.observed_at)))
    assert (detector.verdict().verdict, bool(alerts)) == (outcome, outcome == "regression")


@pytest.mark.parametrize(
    ("kind", "signal"),
    [
        (EventKind.ENGINE_EXITED, "errors"),
        (EventKind.KV_DAMAGED, "acceptance_length"),
        (EventKind.PREFIX_HITS_FAILED, "cache_hit_rate"),
    ],
)
def test_events_that_are_findings(kind, signal):
    verdict = verdict_of([*requests(400), event(kind, "why"), event(EventKind.NOTICE, "mind this")])
    assert [(f.signal, f.message, f.alerted_at_s) for f in verdict.findings] == [(signal, "why", 1000)]
    assert verdict.notes == ["mind this"]


def test_drafts_that_are_never_accepted_are_wrong_from_the_start():
    assert found(verdict_of(requests(400, spec_steps=38, accepted_tokens=1))) == {
        ("acceptance_length", None, "level")
    }


def test_acceptance_that_is_poor_only_on_hits_shows_in_a_plain_log():
    """vLLM 47930."""
    hit = lambda i: i % 10 != 0  # noqa: E731
    records = requests(
        400,
        prompt_tokens=900,
        cached_tokens=lambda i: 800 * hit(i),
        accepted_tokens=lambda i: 26 - 22 * hit(i),
    )
    [finding] = verdict_of(records).findings
    assert (finding.shape, finding.baseline) == ("level", 3.0)


@pytest.mark.parametrize(
    ("cacheable", "cached", "outcome"),
    [
        pytest.param(4700, 0, "regression", id="vLLM 32802: no hits from the start"),
        pytest.param(4700, 1600, "pass", id="blocks of 1,600, and EAGLE drops one"),
        pytest.param(4700, lambda i: 4672 * (i >= 40), "pass", id="a hybrid model misses a prefix twice"),
        pytest.param(4700, None, "pass", id="hits are not reported"),
        pytest.param(0, 0, "pass", id="caching is off on purpose"),
    ],
)
def test_hits_are_judged_against_what_was_cacheable(cacheable, cached, outcome):
    records = requests(
        400,
        prompt_type=lambda i: f"t{i % 20}",
        prompt_tokens=5000,
        cacheable_tokens=cacheable,
        cached_tokens=cached,
    )
    verdict = verdict_of(records)
    assert verdict.verdict == outcome
    assert found(verdict) <= {("cache_hit_rate", None, "level")}


def test_a_stall_shows_in_a_plain_log_but_a_pause_or_a_long_answer_is_none():
    def after_a_gap(**fields):
        return verdict_of([*requests(400), *requests(1, timestamp=START + 200, **fields)])

    assert found(after_a_gap(latency_s=90.0)) == {("stall", None, "step")}
    assert after_a_gap().verdict == after_a_gap(latency_s=90.0, output_tokens=70_000).verdict == "pass"


def test_memory_stays_bounded_and_a_late_hot_type_is_still_followed():
    made = replace(
        SHORT, hours=0.6, peak_rate=8, acceptance=lambda a: np.where((a.kind == 0) & (a.hours > 0.5), 0, 1)
    ).columns(0)
    one_off = (made["prompt_type"] != "type-00") | (made["timestamp"] < EPOCH + 900)
    made["prompt_type"][one_off] = [f"session {i}" for i in range(one_off.sum())]
    detector, sizes = Detector(Policy()), []
    for batch in batches(
        {name: made[name] for name in ("timestamp", "prompt_type", "spec_steps", "accepted_tokens")}, 6000
    ):
        detector.feed(batch)
        sizes.append(len(pickle.dumps(detector)))
    verdict = detector.verdict()
    assert sizes[-1] < 1.2 * sizes[0]
    assert (len(verdict.types), verdict.requests.sent) == (MAX_KEYS, len(one_off))
    assert found(verdict) == {("acceptance_length", "type-00", "step")}


def test_memory_does_not_grow_over_thirty_days():
    made = Simulation(hours=30 * 24, peak_rate=0.004, load_cycle_h=None, types=6, restart_every_h=50).columns(
        0
    )
    detector, sizes = Detector(Policy(resolve_alerts=True)), []
    for batch in batches(made, 2000):
        detector.feed(batch)
        sizes.append(len(pickle.dumps(detector)))
    assert sizes[-1] < 1.2 * sizes[0]
    assert detector.verdict().verdict == "pass"


@pytest.mark.filterwarnings("error")
def test_absurd_numbers_neither_crash_nor_reach_the_verdict():
    made = SHORT.columns(0)
    rng = np.random.default_rng(0)
    for name in (
        "prompt_tokens",
        "cached_tokens",
        "cacheable_tokens",
        "output_tokens",
        "spec_steps",
        "accepted_tokens",
        "ttft_s",
    ):
        spoilt = rng.random(len(made[name])) < 0.02
        made[name][spoilt] = rng.choice([np.nan, 0, -1], spoilt.sum())
    verdict = judge(made)
    assert verdict.verdict == "pass"
    assert all(2.5 < summary.acceptance_length < 3.5 for summary in verdict.types.values())
