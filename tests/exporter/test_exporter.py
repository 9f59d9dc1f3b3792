"""The exporter's values, worked out by hand."""

import re
import socket
import subprocess
from pathlib import Path

import aiohttp
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from alh.alerts.alert import Alert
from alh.alerts.options import Address
from alh.alerts.receiver import Receiver
from alh.analysis.coverage import checked, fold, unchecked
from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.exporter.findings import MAX_FINDINGS, MAX_GAPS_PER_SIGNAL
from alh.exporter.server import Collector
from alh.exporter.type_labels import MAX_TYPES, OTHER
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Pulse, RequestRecord, Role, Scrape
from alh.model.verdict import RequestCounts, SentinelLevels, Signal, Verdict
from alh.report.panels import sentinel_panel
from tests.alerts.harness import AWKWARD, SECRET, finding, open_inbox, outlets_for
from tests.programs import program
from tests.report.sample_verdicts import timeline_of
from tests.waiting import until

DOCS = Path(__file__).parents[2] / "docs" / "metrics.md"
CHECKED = checked(Signal.ACCEPTANCE_LENGTH, "Fine.", prompt_type="chat", smallest_change=0.03)
GAP = unchecked(Signal.CACHE_HIT_RATE, "Scan.", source=AWKWARD)


def request(prompt_type="chat", **fields):
    return RequestRecord(prompt_type=prompt_type, **{"timestamp": 1000.0} | fields)


def fixed(role, sweep, prompt, accepted):
    counts = {"spec_steps": 10, "accepted_tokens": accepted}
    return request(timestamp=1000.0 + sweep, role=role, sweep=sweep, prompt_id=prompt, **counts)


def collecting(*batches):
    collector = Collector("watch", "prod", [Receiver("slack", None, print)])
    for records in batches:
        collector.observe(Batch.of(records), 0)
    return collector


def text_of(collector):
    return collector.snapshot().encode().decode()


def values(collector, name, by="prompt_type"):
    families = text_string_to_metric_families(text_of(collector))
    return {s.labels.get(by): s.value for family in families for s in family.samples if s.name == name}


def verdict(coverage, *findings):
    counts = RequestCounts(sent=0, ok=0, failed=0)
    outcome = fold(findings, coverage)
    return Verdict(
        verdict=outcome,
        summary="",
        requests=counts,
        types={},
        findings=list(findings),
        notes=[],
        coverage=coverage,
    )


def test_both_sides_of_a_ratio_cover_the_same_requests():
    collector = collecting(
        [
            request(spec_steps=4, accepted_tokens=5, acceptance_histogram=(1, 1, 2), prompt_tokens=100),
            request(spec_steps=6, accepted_tokens=15, prompt_tokens=200, cached_tokens=150),
            request(spec_steps=50, cached_tokens=50),
            request(spec_steps=9, accepted_tokens=9, prompt_tokens=900, error="HTTP 500"),
            request(role=Role.WARMUP, spec_steps=9, accepted_tokens=9),
        ]
    )
    expected = {
        "requests": 4,
        "failed_requests": 1,
        "spec_steps": 10,
        "spec_accepted_tokens": 20,
        "spec_position_steps": 4,
        "prompt_tokens": 300,
        "cache_queried_tokens": 200,
        "cache_hit_tokens": 150,
    }
    assert {name: values(collector, f"alh_{name}_total")["chat"] for name in expected} == expected
    assert values(collector, "alh_spec_position_accepted_tokens_total", "position") == {"0": 3, "1": 2}
    assert values(collector, "alh_cacheable_tokens_total") == {}, "unknown is not zero"


def test_a_time_on_a_buckets_bound_is_in_that_bucket():
    collector = collecting([request(ttft_s=s, latency_s=s + 1, output_tokens=5) for s in (0.1, 0.11, 5000)])
    buckets = values(collector, "alh_time_to_first_token_seconds_bucket", "le")
    assert [buckets[bound] for bound in ("0.07", "0.1", "0.15", "700.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert values(collector, "alh_time_per_output_token_seconds_sum") == {None: pytest.approx(0.75)}


def test_history_sets_the_baseline_and_is_not_counted():
    collector = collecting()
    collector.recall(Batch.of([request(spec_steps=10, accepted_tokens=30)] * 99))
    assert values(collector, "alh_baseline_acceptance_length") == {}
    collector.observe(Batch.of([request(spec_steps=10, accepted_tokens=0)] * 50), 0)
    assert values(collector, "alh_baseline_acceptance_length") == {"chat": pytest.approx(3.97)}
    assert values(collector, "alh_requests_total") == {"chat": 50}


def test_sentinels_and_twins_are_compared_on_all_of_their_prompts():
    readings = [(0, 0, 30), (0, 1, 10), (1, 0, 20), (1, 1, 0)]
    collector, detector = collecting(), Detector(Policy())

    def judge(*records):
        collector.observe(Batch.of(records), 0)
        detector.feed(Batch.of(records))
        collector.findings.show(detector.verdict())

    judge(*(fixed(Role.SENTINEL, *each) for each in readings), fixed(Role.TWIN, 1, 0, 30))
    assert values(collector, "alh_sentinel_baseline_acceptance_length") == {"chat": 3}
    assert values(collector, "alh_sentinel_acceptance_length") == {"chat": 2}
    assert values(collector, "alh_twin_acceptance_length") == {}
    judge(fixed(Role.TWIN, 1, 1, 10))
    assert values(collector, "alh_twin_acceptance_length") == {"chat": 3}


def test_the_exporter_and_the_report_show_the_detectors_baseline():
    """Its first reading gives 4, its last 2, and the detector takes their mean."""
    records = [fixed(Role.SENTINEL, 0, 0, 30), fixed(Role.SENTINEL, 0, 0, 10), fixed(Role.SENTINEL, 1, 0, 20)]
    collector, detector = collecting(records), Detector(Policy())
    detector.feed(Batch.of(records))
    collector.findings.show(judged := detector.verdict())
    assert values(collector, "alh_sentinel_baseline_acceptance_length") == {"chat": 3}
    assert sentinel_panel("chat", timeline_of(records), judged).baseline == 3


def test_a_sentinel_that_gets_an_error_shows_until_one_is_answered():
    collector = collecting([request("chat", role=Role.SENTINEL, error="HTTP 401")])
    assert values(collector, "alh_sentinel_failing") == {"chat": 1}
    collector.observe(Batch.of([fixed(Role.SENTINEL, 1, 0, 30)]), 0)
    assert values(collector, "alh_sentinel_failing") == {"chat": 0}


def test_the_hot_types_have_half_of_the_requests():
    collector = collecting([request(name) for name in "aaabbcdefg"])
    assert {name for name, hot in values(collector, "alh_prompt_type_hot").items() if hot} == {"a", "b"}


def test_a_flood_of_types_is_bounded_and_a_busy_latecomer_still_gets_its_series():
    flood = [request(f"user-{index}") for index in range(15_000)]
    collector = collecting(flood, [request(f"busy-{index}") for index in range(150) for _ in range(100)])
    requests = values(collector, "alh_requests_total")
    assert (len(requests), sum(requests.values())) == (MAX_TYPES + 1, 30_000)
    assert requests["busy-0"] == 100
    collector.observe(Batch.of([request("tomorrow", timestamp=100_000.0)]), 0)
    assert values(collector, "alh_requests_total").keys() == {OTHER, "tomorrow"}


def test_names_stay_text_and_stay_distinct():
    names = [AWKWARD, "a\nb", "a\tb", "\ud800", OTHER, "", "x" * 5000 + "1", "x" * 5000 + "2"]
    labels = values(collecting(map(request, names)), "alh_requests_total").keys()
    assert len(labels - {OTHER, ""}) == len(names)
    assert AWKWARD in labels
    assert max(map(len, labels)) == 120


def test_a_replica_that_cannot_be_read_has_no_values_and_is_no_evidence():
    collector = collecting(
        [Scrape(observed_at=100, source=source, running=3) for source in "ab"],
        [
            Scrape(observed_at=115, source="b", error="timed out"),
            request(role=Role.SENTINEL, error="refused"),
        ],
    )
    assert values(collector, "alh_replica_up", "source") == {"a": 1, "b": 0}
    assert values(collector, "alh_replica_running_requests", "source") == {"a": 3}
    assert values(collector, "alh_last_evidence_timestamp_seconds") == {None: 100}
    collector.observe(Batch.of([Scrape(observed_at=4000, source="c")]), 0)
    assert values(collector, "alh_replica_up", "source") == {"c": 1}, "pods come and go"


def test_the_verdict_follows_open_alerts():
    def shown():
        [name] = [name for name, value in values(collector, "alh_verdict", "verdict").items() if value]
        return name

    collector = collecting()
    assert shown() == "inconclusive"
    collector.findings.show(verdict([CHECKED]))
    collector.findings.show(verdict([CHECKED], finding()))
    assert shown() == "pass", "a finding that awaits evidence has not fired"
    collector.findings.show(verdict([CHECKED, GAP]))
    collector.findings.take(Alert(finding(), 1))
    assert (shown(), values(collector, "alh_finding")) == ("regression", {"chat": 1})
    collector.findings.take(Alert(finding(), 1, resolved_at=1e10))
    collector.findings.show(verdict([CHECKED], finding(resolved_at_s=99)))
    assert (shown(), values(collector, "alh_finding")) == ("pass", {"chat": 0})
    collector.findings.show(verdict([CHECKED, GAP], finding(resolved_at_s=99)))
    assert shown() == "inconclusive", "a recovery earns no pass while there is a gap"


def test_coverage_is_counted_whole_and_its_gaps_are_bounded():
    collector = collecting()
    fleet = [unchecked(Signal.CACHE_HIT_RATE, "Scan.", source=f"pod-{index}") for index in range(1000)]
    collector.findings.show(verdict([*fleet, unchecked(Signal.MEMORY, "Scan.", source="last")]))
    assert 'alh_coverage{run="prod",signal="cache_hit_rate",state="unchecked"} 1000.0' in text_of(collector)
    sources = values(collector, "alh_coverage_gap", "source")
    assert (len(sources), "last" in sources) == (MAX_GAPS_PER_SIGNAL + 1, True)
    collector.findings.show(verdict([CHECKED]))
    assert values(collector, "alh_coverage", "state") == {"checked": 1, "not_applicable": 0, "unchecked": 0}
    assert values(collector, "alh_coverage_gap") == {}
    assert values(collector, "alh_coverage_smallest_change_ratio", "signal") == {"acceptance_length": 0.03}


def test_findings_are_bounded_but_all_are_counted():
    collector = collecting()
    for index in range(2 * MAX_FINDINGS):
        collector.findings.take(Alert(finding(str(index)), 1))
    assert len(values(collector, "alh_finding")) == MAX_FINDINGS
    assert values(collector, "alh_open_findings") == {None: 2 * MAX_FINDINGS}


@pytest.fixture
def every_metric():
    numbers = dict.fromkeys(set(Scrape.__struct_fields__) - {"source", "engine", "error"}, 1.0)
    tokens = {
        name: 8 for name in RequestRecord.__struct_fields__ if name.endswith(("_tokens", "_steps", "_s"))
    }
    collector = collecting(
        [request(AWKWARD, due_at=999.0, acceptance_histogram=(0, 8), **tokens)] * 100,
        [fixed(Role.SENTINEL, 0, 0, 30), fixed(Role.TWIN, 1, 0, 30), Scrape(**numbers)],
        [Pulse(observed_at=1, in_flight=1, silent_s=0, engine_memory_bytes=1)],
    )
    collector.findings.take(Alert(finding(AWKWARD, cache_damaged=True), 1))
    collector.findings.show(replace(verdict([CHECKED, GAP]), sentinels={"chat": SentinelLevels(4, 4, 4)}))
    collector.status.mark_judged()
    return text_of(collector)


def test_promtool_accepts_every_metric(every_metric):
    argv = [program("promtool"), "check", "metrics"]
    done = subprocess.run(argv, input=every_metric, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_docs_list_every_metric_and_the_rules_read_no_other(every_metric):
    names = set(re.findall(r"# TYPE (\w+)", every_metric))
    assert set(re.findall(r"`(alh_\w+)`", DOCS.read_text())) == names
    rules = DOCS.parents[1] / "deploy" / "prometheus" / "rules.yml"
    assert set(re.findall(r"alh_\w+", rules.read_text())) <= names


async def test_it_serves_metrics_that_hold_no_secret():
    notices = []
    async with (
        open_inbox(500) as inbox,
        outlets_for(notices, listen=Address.parse("0"), webhook_url=inbox.url) as outlets,
        aiohttp.ClientSession(raise_for_status=True) as client,
    ):
        outlets.follow([finding()])
        outlets.update(lambda: verdict([CHECKED]))
        await until(lambda: not outlets.has_unsent_messages)
        url = notices[0].split()[-1]
        text = await (await client.get(url)).text()
        assert await (await client.get(url.replace("metrics", "healthz"))).text() == "ok\n"
    assert url.startswith("http://127.0.0.1:")
    assert 'alh_deliveries_total{receiver="webhook",result="failed",run="prod"} 1.0' in text
    assert "alh_last_judged_timestamp_seconds{" in text, "with no record, as in an idle spell"
    assert SECRET not in text


async def test_a_port_that_is_taken_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="already in use"):
        async with outlets_for(listen=Address(*taken.getsockname())):
            pass


def test_unsent_requests_add_up_across_a_relaunch_and_are_neither_traffic_nor_evidence():
    unsent, pulse = (
        RequestRecord(timestamp=2000, role=Role.UNSENT),
        Pulse(observed_at=2001, in_flight=1, silent_s=0),
    )
    collector = collecting([request(), unsent, unsent, pulse], [unsent, pulse])
    assert values(collector, "alh_unsent_requests_total") == {None: 3}
    assert values(collector, "alh_requests_total") == {"chat": 1}
    assert values(collector, "alh_last_evidence_timestamp_seconds") == {None: 1000}
