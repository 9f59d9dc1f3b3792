from msgspec.structs import replace

from alh.model.records import Event, EventKind, Pulse, Shard
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from tests.store.sample_runs import START, store, traffic


def shard_of_a_trace(folder, index, until_s):
    """Its hits stop after 400 s."""
    requests = [
        replace(record, expected_hit_tokens=800, cached_tokens=800 * (record.timestamp < START + 400))
        for record in traffic(3 * until_s, seconds=until_s)
    ]
    pulses = [Pulse(observed_at=START + second, in_flight=1, silent_s=0) for second in range(1, until_s)]
    start = Event(observed_at=START, kind=EventKind.TRAFFIC_STARTED)
    end = [Event(observed_at=START + 800, kind=EventKind.TRAFFIC_ENDED)] * (until_s == 800)
    return store(
        folder, [start, *requests, *pulses, *end], shard=Shard(index, 2), workload={"trace": {"path": "t"}}
    )


def test_hits_are_still_judged_after_a_shard_has_died(tmp_path):
    """Each shard expects hits only on what it sent itself, so the other's death excuses no miss."""
    folders = [shard_of_a_trace(tmp_path / "0", 0, 800), shard_of_a_trace(tmp_path / "1", 1, 400)]
    verdict = analyze(folders, None, None, ReportFiles())
    assert {finding.signal for finding in verdict.findings} == {"cache_hit_rate"}
