"""Alerts that resolve, as a watch needs them."""

import numpy as np
from msgspec.structs import replace

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Role, Scrape
from benchmarks.detector_traffic import Simulation, judge
from tests.analysis.checks.test_counters import scrapes
from tests.analysis.soaks import START, Server, Soak, verdict_of
from tests.analysis.test_detector import requests

WATCH = Policy(resolve_alerts=True)


def spells(verdict):
    """Each finding's alert and resolution, in minutes."""
    return [(f.alerted_at_s / 60, f.resolved_at_s and f.resolved_at_s / 60) for f in verdict.findings]


def assert_follows(verdict, *edges, within):
    assert np.allclose(
        np.array(spells(verdict), float) - within / 2, np.array(edges, float), 0, within / 2, True
    )


def test_a_type_alerts_resolves_and_alerts_again():
    def twice(a):
        return np.where((a.kind == 0) & ((abs(a.hours - 0.5) < 0.1) | (a.hours > 0.9)), 0.6, 1)

    made = Simulation(hours=1, peak_rate=5, load_cycle_h=None, types=6, acceptance=twice).columns(0)
    del made["ttft_s"], made["cached_tokens"]
    assert_follows(judge(made, Detector(WATCH)), (24, 36), (54, None), within=4)
    assert_follows(judge(made), (24, None), within=4)


def test_a_replica_alerts_resolves_and_alerts_again():
    verdict = verdict_of(scrapes(240, "a", length=lambda i: 2 if 80 < i <= 120 or i > 200 else 3), WATCH)
    assert_follows(verdict, (20, 30), (50, None), within=4)
    assert "mix" in verdict.findings[0].message


def test_errors_resolve():
    records = requests(3000, every_s=0.5, error=lambda i: "503" if 1200 < i < 1440 else None)
    assert_follows(verdict_of(records, WATCH), (10, 12), within=3)


def test_each_stall_is_its_own_and_ends_with_progress_or_with_the_replica():
    back = scrapes(300, "back", busy=lambda i: not 8 < i <= 20)
    gone = scrapes(20, "gone", busy=lambda i: i <= 12)
    assert_follows(verdict_of(back + gone, WATCH), (3, 5), (4, 64.5), within=1.5)


def test_a_drafter_that_was_dead_from_the_start_resolves_once():
    verdict = verdict_of(scrapes(60, "a", length=lambda i: 1 if i <= 20 else 3), WATCH)
    assert_follows(verdict, (0, 5), within=2)


def test_healed_sentinels_resolve():
    class Healed(Server):
        def steps(self, kind, prompt, role):
            damaged = role is Role.SENTINEL and kind == 0 and 0.2 < self.progress < 0.6
            return super().steps(kind, prompt, role) + damaged

    soak = Soak(Healed(), policy=WATCH)
    [finding] = soak.verdict.findings
    assert finding.cache_damaged and finding.resolved_at_s > finding.alerted_at_s + 30
    assert soak.detector.open_alerts() == []


def test_two_healthy_twins_convict_the_cache_even_when_every_type_fell():
    class AllDamaged(Server):
        def steps(self, kind, prompt, role):
            return super().steps(kind, prompt, role) + (role is Role.SENTINEL and self.loaded)

    assert {f.prompt_type for f in Soak(AllDamaged()).alerts if f.cache_damaged} >= {"type-00", "type-04"}


def test_an_adopted_alert_stays_open_until_its_value_is_back():
    [finding] = verdict_of(scrapes(100, "a", length=lambda i: 2 if i > 80 else 3), WATCH).findings
    later = scrapes(60, "a", length=lambda i: 2 if i < 40 else 3)
    detector = Detector(WATCH)
    detector.adopt([finding])
    assert detector.feed(Batch.of(later[:40])) == []
    assert detector.open_alerts() == [finding]
    detector.feed(Batch.of(later[40:]))
    assert detector.open_alerts() == []


def test_adopting_withdraws_what_only_the_replay_raised():
    records = scrapes(100, "a", length=lambda i: 2 if i > 80 else 3)
    detector = Detector(WATCH)
    [replayed] = detector.feed(Batch.of(records))
    saved = replace(replayed, message="as it was announced")
    detector.adopt([saved])
    assert detector.open_alerts() == [saved]
    detector.adopt([])
    assert detector.open_alerts() == []


def test_a_type_that_began_damaged_takes_its_recovery_for_the_baseline():
    class Relapsing(Server):
        def steps(self, kind, prompt, role):
            usual = super().steps(kind, prompt, role)
            if kind or role is Role.TWIN:
                return usual
            return 38 if self.progress < 0.2 else usual + (self.progress > 0.7)

    first, second = Soak(Relapsing(), seconds=180, policy=WATCH).verdict.findings
    assert (first.shape, second.prompt_type, second.cache_damaged) == ("level", "type-00", True)
    assert first.resolved_at_s < second.alerted_at_s


def test_a_replicas_latency_and_hits_are_followed_through_failed_scrapes():
    records = [
        replace(
            scrape,
            ttft_count=scrape.finished_requests,
            ttft_sum_s=15.0 * i + 30 * max(i - 150, 0),
            cache_queried_tokens=1000.0 * i,
            cache_hit_tokens=800.0 * min(i, 150),
        )
        if i % 7
        else Scrape(observed_at=START + 15 * i, source="a", error="HTTP 500")
        for i, scrape in enumerate(scrapes(240, "a"))
    ]
    found = {(f.signal, f.source, f.shape) for f in verdict_of(records, WATCH).findings}
    assert found == {("cache_hit_rate", "a", "step"), ("time_to_first_token", "a", "step")}
