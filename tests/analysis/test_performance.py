"""Throughput, latencies and SLOs, against what numpy makes of the same records."""

import numpy as np
import pytest

from alh.analysis.detector import Detector
from alh.analysis.stats.histograms import Histograms
from alh.errors import UsageError
from alh.model.batch import Batch
from alh.model.chunk_gaps import pack_gaps, unpack_gaps
from alh.model.policy import Policy
from alh.model.records import EventKind, Role
from alh.model.slo import Slo
from tests.analysis.soaks import START, verdict_of
from tests.analysis.test_detector import event, requests

TTFTS = np.random.default_rng(0).lognormal(-3, 0.7, 600)


def traffic(count=600, **fields):
    usual = {
        "prompt_type": lambda i: "ab"[i % 2],
        "prompt_tokens": 100,
        "ttft_s": lambda i: TTFTS[i],
        "latency_s": lambda i: TTFTS[i] + 0.39,
    }
    return requests(count, **usual | fields)


def judged(records, *slos):
    return verdict_of(records, Policy(slos=slos, min_requests=10))


def test_figures_are_those_of_the_successful_traffic():
    ok = traffic(due_at=lambda i: START + i * 0.1 - 0.02, chunk_gaps=pack_gaps([0, 0.01, 0.04]))
    others = traffic(50, role=Role.SENTINEL, ttft_s=0.3) + traffic(3, error="HTTP 500", ttft_s=0.3)
    verdict = verdict_of(ok + others)
    performance, span_s = verdict.performance, max(record.observed_at for record in ok) - START
    assert performance.requests_per_s == pytest.approx(600 / span_s)
    assert performance.output_tokens_per_s == pytest.approx(600 * 40 / span_s)
    assert performance.goodput_rps is None
    assert performance.time_per_output_token_s.p99 == pytest.approx(0.01)
    assert performance.queued_s.mean == pytest.approx(0.02, abs=1e-5)
    assert (performance.chunk_gap_s.count, performance.chunk_gap_s.mean) == (1200, pytest.approx(0.02, 1e-3))
    for times, ttfts in ((performance.ttft_s, TTFTS), (verdict.types["b"].performance.ttft_s, TTFTS[1::2])):
        assert times.mean == pytest.approx(ttfts.mean())
        assert [times.p50, times.p90, times.p99] == pytest.approx(
            np.percentile(ttfts, [50, 90, 99]), rel=0.01
        )


def test_what_the_records_lack_is_null():
    performance = verdict_of(requests(400, output_tokens=None)).performance
    assert performance.latency_s.p50 == pytest.approx(0.05)
    lacking = "ttft_s", "chunk_gap_s", "queued_s", "time_per_output_token_s", "output_tokens_per_s"
    assert [getattr(performance, name) for name in lacking] == [None] * 5
    assert verdict_of([event(EventKind.NOTICE)]).performance is None


def test_a_stop_in_the_run_counts_towards_no_rate():
    later = requests(100, timestamp=lambda i: START + 1000 + i * 0.1)
    starts = [event(EventKind.TRAFFIC_STARTED, at_s=at_s) for at_s in (-0.1, 999.9)]
    assert verdict_of(requests(100) + later + starts).performance.duration_s == pytest.approx(2 * 9.95)


def test_batching_changes_no_figure():
    records, detector = sorted(traffic(), key=lambda record: record.observed_at), Detector(Policy())
    for start in range(0, len(records), 70):
        detector.feed(Batch.of(records[start : start + 70]))
        detector.verdict()
    assert detector.verdict().performance == verdict_of(records).performance


def test_a_type_that_takes_another_ones_place_does_not_inherit_its_times():
    crowd = requests(2100, every_s=0.001, prompt_type=lambda i: f"t{i}", latency_s=0.001)
    newcomer = requests(5, timestamp=START + 100, prompt_type="new", latency_s=2.0)
    verdict = verdict_of(crowd + newcomer)
    assert verdict.types["new"].performance.latency_s.mean == 2.0
    assert verdict.performance.latency_s.count == 2105


def test_histograms_stop_growing():
    histograms, rng = Histograms(), np.random.default_rng(0)
    for _ in range(10):
        histograms.add(np.zeros(30_000, int), rng.uniform(0.01, 1, 30_000))
    assert histograms.figures(1, [50])[0] == pytest.approx([300_000, 0.505, 0.505], rel=0.01)
    assert sum(each.nbytes for each in vars(histograms).values() if hasattr(each, "nbytes")) < 20_000


def test_gaps_survive_packing_and_a_foreign_cell_has_none():
    gaps_s, owners = unpack_gaps([pack_gaps([5, 5, 5.25]), None, "é", "abcd", pack_gaps([0, 1e6])])
    assert (gaps_s.tolist(), owners.tolist()) == ([0, 0.25, 65_504], [0, 0, 4])


def test_an_slo_gates_and_gives_the_goodput():
    met, missed = judged(traffic(), "ttft_p50=100ms"), judged(traffic(), "ttft_p99=100ms", "e2el_mean=1s")
    assert (met.verdict, missed.verdict) == ("pass", "regression")
    [finding] = missed.findings
    assert finding.signal == "slo" and "ttft_p99" in finding.message and "latency" not in finding.message
    good = (TTFTS <= 0.1).mean()
    assert missed.performance.goodput_rps == pytest.approx(good * missed.performance.requests_per_s)
    by_type = sum(summary.performance.goodput_rps for summary in missed.types.values())
    assert by_type == pytest.approx(missed.performance.goodput_rps)


def test_a_request_is_held_to_a_gap_slo_by_its_own_gaps():
    gaps = [pack_gaps([0, 0.01, 0.02, 0.03]), pack_gaps([0, 0.01, 0.02, 0.3])]
    records = traffic(chunk_gaps=lambda i: gaps[i % 4 == 0])
    for slo, good in (("chunk_gap_p99=50ms", 0.75), ("chunk_gap_p50=50ms", 1)):
        performance = judged(records, slo).performance
        assert performance.goodput_rps == pytest.approx(good * performance.requests_per_s)


def test_an_slo_that_cannot_be_judged_is_no_pass():
    few, absent = judged(traffic(50), "ttft_p99=10s"), judged(traffic(), "chunk_gap_p99=10s")
    assert few.verdict == absent.verdict == "inconclusive"
    assert "needs 100 samples and has 50" in few.summary
    assert absent.performance.goodput_rps is None
    assert judged(traffic(50), "ttft_p99=1ms").verdict == "regression"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("speed_p99=1s", "no known figure.*ttft, time_per_output_token"),
        ("ttft=1s", "no known figure"),
        ("ttft_p100=1s", "no known figure"),
        ("ttft_p99", "with a unit"),
        ("ttft_p99=500", "with a unit"),
        ("ttft_p99=0ms", "above 0"),
        ("ttft_p99=-1s", "above 0"),
    ],
)
def test_a_bad_slo_says_what_is_wrong(text, words):
    with pytest.raises(UsageError, match=words):
        Slo.parse(text)
