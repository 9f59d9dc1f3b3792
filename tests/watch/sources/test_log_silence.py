"""A followed log that goes missing or silent, on a clock that the test sets."""

import pytest

from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from alh.watch.sources.log import LogReader
from benchmarks.watch_replicas import DAY_S, recording
from tests.store.sample_runs import START
from tests.watch.sources.test_log import append
from tests.watch.watching import SetClock, supply, watching


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


def rows(count, every_s, start_s=0):
    return [{"timestamp": START + start_s + i * every_s} for i in range(count)]


async def follow(log, seconds):
    """One process, which looks at the log twenty times. Returns all that has been said of it."""
    clock = SetClock()
    async with recording(log.parent) as recorder:
        source = LogReader(log, recorder, clock, stall_s=60)
        for _ in range(21):
            while await source.read():
                await recorder.flush()
            await recorder.flush()
            clock.at += seconds / 20
    return supply(log.parent)


async def test_an_abrupt_stop_is_doubted_then_dry_once_across_restarts_and_ends(log):
    append(log, *rows(600, 1))
    assert await follow(log, 50) == []
    assert await follow(log, 200) == ["quiet"]
    assert await follow(log, 60) == ["quiet", "dry"]
    assert await follow(log, 600) == ["quiet", "dry"]
    append(log, *rows(5, 1, start_s=1500))
    assert await follow(log, 10) == ["quiet", "dry", "back"]


async def test_a_night_like_the_last_is_no_outage(log):
    append(log, *rows(600, 1), *rows(600, 1, start_s=8 * 3600))
    assert await follow(log, 12 * 3600) == []
    assert await follow(log, 5 * 3600) == ["dry"]


async def test_an_old_outage_is_forgotten(log):
    append(
        log, *rows(1, 1), *rows(400, 3600, start_s=5 * DAY_S), *rows(600, 1, start_s=5 * DAY_S + 400 * 3600)
    )
    assert await follow(log, 3 * 3600) == ["dry"]


async def test_a_thin_log_is_dry_only_after_a_day(log):
    append(log, *rows(200, 50))
    assert await follow(log, 900) == []
    assert await follow(log, DAY_S - 1000) == ["quiet"]
    assert await follow(log, 200) == ["quiet", "dry"]


@pytest.mark.parametrize("is_there", [False, True], ids=["missing", "unreadable"])
async def test_a_file_that_cannot_be_read_from_the_start_is_dry_until_it_can(log, is_there):
    if is_there:
        log.mkdir()
    assert await follow(log, 50) == []
    assert await follow(log, 20) == ["dry"]
    assert await follow(log, 1) == ["dry"]
    if is_there:
        log.rmdir()
    log.touch()
    assert await follow(log, 1) == ["dry", "back"]


async def test_a_missing_log_pages_once_and_resolves_when_rows_come(tmp_path, log):
    (policy := tmp_path / "policy.yaml").write_text("policy: {stall_s: 1}")
    async with watching(tmp_path, log=log, policy=str(policy)) as watch:
        await watch.says("ALERT")
    async with watching(tmp_path, log=log, policy=str(policy)) as watch:
        await watch.says("still open")
        append(log, *rows(3, 1))
        await watch.says("RESOLVED")
    assert "ALERT" not in watch.said
    assert [finding.signal for finding in watch.verdict.findings] == ["availability"]
    assert watch.verdict.findings == analyze([tmp_path], None, None, ReportFiles()).findings
