"""Absence is evidence: servers that are down, keep crashing, or fail their sentinels."""

import pytest
from msgspec.structs import replace

from alh.model.policy import Policy
from alh.model.records import REFUSED, Event, EventKind, Pulse, RequestRecord, Role
from tests.analysis.replicas import DOWN, IDLE, RESTART, after, alerts, gaps, replica
from tests.analysis.soaks import START, Server, Soak, verdict_of

WATCH = Policy(resolve_alerts=True)


def outage(start, end):
    return lambda minute: DOWN if start <= minute < end else RESTART if minute == end else {}


def sentinels(minutes, fails):
    return [
        RequestRecord(
            timestamp=START + at_s,
            role=Role.SENTINEL,
            prompt_type="bot",
            error="HTTP 500" if fails(at_s) else None,
        )
        for at_s in range(0, minutes * 60, 2)
    ]


def test_an_outage_pages_after_stall_s_and_resolves():
    [finding] = verdict_of(replica(30, outage(10, 20)), WATCH).findings
    assert (finding.signal, finding.source) == ("availability", "a")
    assert (finding.onset_s, finding.alerted_at_s, finding.resolved_at_s) == (600, 660, 1200)


def test_an_outage_stays_open_however_long_it_lasts():
    assert alerts(verdict_of(replica(200, after(10, DOWN)) + replica(200, source="b"), WATCH)) == [
        ("availability", "a", False)
    ]


@pytest.mark.parametrize(
    "script",
    [outage(10, 11), lambda m: IDLE if 10 < m < 25 else {}, lambda m: DOWN if m % 1 == 0.25 else {}],
    ids=["a quick restart", "an idle spell", "scrapes that fail now and then"],
)
def test_what_is_no_outage_passes(script):
    assert verdict_of(replica(30, script), WATCH).verdict == "pass"


def test_a_replica_that_never_answered_is_unchecked_and_then_pages():
    def watched(minutes):
        dead = replica(minutes, lambda _: DOWN, "b", every_s=1)
        return verdict_of(replica(minutes, every_s=1) + dead, WATCH)

    assert (watched(1).verdict, gaps(watched(1))) == ("inconclusive", {("availability", "b")})
    assert alerts(watched(2)) == [("availability", "b", False)]


def test_a_crash_loop_pages_once_and_resolves():
    verdict = verdict_of(replica(60, lambda m: RESTART if 5 < m < 25 and m % 3 == 0 else {}), WATCH)
    assert alerts(verdict) == [("availability", "a", True)]
    assert verdict.findings[0].resolved_at_s > 25 * 60


def test_a_pod_that_leaves_is_a_note_and_its_outage_ends():
    staying = replica(30, source="b")
    rolled = verdict_of(replica(10, after(9.5, DOWN)) + staying, WATCH)
    assert (rolled.verdict, "a is no longer among the replicas." in rolled.notes) == ("pass", True)
    assert alerts(verdict_of(replica(10, after(5, DOWN)) + staying, WATCH)) == [("availability", "a", True)]


@pytest.mark.parametrize("has_start_times", [True, False])
def test_metrics_that_jump_between_workers_are_no_crash_loop(has_start_times):
    def through_a_balancer(index, scrape):
        ahead = {
            name: getattr(scrape, name) + 10**7 * (9 - index % 4) for name in ("output_tokens", "spec_steps")
        }
        return replace(
            scrape, engine_started_at=START - 900 + 60 * (index % 4) if has_start_times else None, **ahead
        )

    scrapes = [through_a_balancer(*pair) for pair in enumerate(replica(20))]
    watched = verdict_of(scrapes, WATCH)
    assert (watched.verdict, ("availability", "a") in gaps(watched)) == ("inconclusive", True)
    assert verdict_of(Soak(Server(), seconds=180).records + scrapes[:12]).verdict == "pass"


@pytest.mark.parametrize("has_start_times", [True, False])
def test_pods_of_very_different_ages_behind_one_address_never_restarted(has_start_times):
    def through_a_gateway(index, scrape):
        age_s = 10 ** (6 - index % 3)
        started_at = START - age_s if has_start_times else None
        return replace(scrape, engine_started_at=started_at, output_tokens=scrape.output_tokens + 1e4 * age_s)

    verdict = verdict_of([through_a_gateway(*pair) for pair in enumerate(replica(5))], WATCH)
    assert (verdict.verdict, ("availability", "a") in gaps(verdict)) == ("inconclusive", True)
    assert not any("restarted" in note for note in verdict.notes)


def test_a_source_that_dries_up_pages_and_resolves():
    def told(*kinds):
        events = [Event(observed_at=START + 900 + i, kind=kind, message="m") for i, kind in enumerate(kinds)]
        return verdict_of(replica(10) + events, WATCH)

    assert told(EventKind.SOURCE_QUIET).verdict == "inconclusive"
    assert told(EventKind.SOURCE_QUIET, EventKind.SOURCE_BACK).verdict == "pass"
    assert alerts(told(EventKind.SOURCE_DRY)) == [("availability", None, False)]
    assert alerts(told(EventKind.SOURCE_DRY, EventKind.SOURCE_BACK)) == [("availability", None, True)]


def test_a_soak_needs_no_metrics_but_names_a_worker_that_is_down():
    soak = Soak(Server(), seconds=180).records
    assert verdict_of(soak + replica(3, lambda _: DOWN, source="")).verdict == "pass"
    assert verdict_of(soak + replica(3, after(0.5, DOWN), source="")).verdict == "inconclusive"
    assert alerts(verdict_of(soak + replica(3, after(0.5, DOWN)))) == [("availability", "a", False)]


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda s: 300 < s < 350, []),
        (lambda s: 300 < s < 400, [("errors", None, True)]),
        (lambda s: s > 300 and s % 10 == 0, [("errors", None, False)]),
    ],
    ids=["through a restart", "for a while", "one in five"],
)
def test_sentinels_that_fail_are_errors(fails, expected):
    assert alerts(verdict_of(replica(10) + sentinels(10, fails), WATCH)) == expected


def test_sentinels_that_have_just_begun_to_fail_are_unchecked():
    assert gaps(verdict_of(replica(10) + sentinels(10, lambda s: s > 590), WATCH)) == {("errors", "bot")}


def test_a_type_whose_sentinels_are_refused_is_unchecked():
    refused = [replace(record, error=REFUSED) for record in sentinels(10, lambda _: True)]
    verdict = verdict_of(replica(10) + refused, WATCH)
    assert (verdict.verdict, gaps(verdict)) == ("inconclusive", {("errors", "bot")})


def test_a_replica_that_is_down_pages_once_though_its_sentinels_fail():
    records = replica(15, after(10, DOWN)) + sentinels(15, lambda s: s > 610)
    assert alerts(verdict_of(records, WATCH)) == [("availability", "a", False)]


def test_a_soaks_sentinels_that_fail_are_errors_however_short_it_is():
    records = [
        replace(r, error="HTTP 500") if getattr(r, "sweep", 0) else r for r in Soak(Server(), 45).records
    ]
    assert {(f.signal, f.evidence) for f in verdict_of(records).findings} == {("errors", "sentinels")}


@pytest.mark.parametrize(
    ("in_flight", "outcome"),
    [
        (lambda s: 2 * s if s < 40 else 80 - 8 * (s - 40), "inconclusive"),
        (lambda s: min(10 * s, 80), "pass"),
        (lambda s: 80 if 30 < s < 34 else 5, "pass"),
    ],
    ids=["grows all through", "fills and stays", "one hiccup"],
)
def test_a_server_that_falls_behind_all_through_does_not_pass(in_flight, outcome):
    pulses = [Pulse(observed_at=START + s, in_flight=in_flight(s), silent_s=0) for s in range(1, 50)]
    traffic = [RequestRecord(timestamp=START + 1 + i / 25) for i in range(1000)]
    started = Event(observed_at=START, kind=EventKind.TRAFFIC_STARTED)
    assert verdict_of([started, *pulses, *traffic]).verdict == outcome
