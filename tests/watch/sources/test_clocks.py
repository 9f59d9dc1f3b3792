"""Clocks that jump, in a log and on alh's own host, hide no later fault and raise no alarm."""

import random
import time

import pytest
from msgspec.structs import replace

from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from benchmarks.watch_replicas import DAY_S, Replica, recording, serving
from tests.store.sample_runs import START, traffic
from tests.watch.sources.test_log import append, rows
from tests.watch.sources.test_replicas import route
from tests.watch.watching import stored, verdict_of, watching

COUNT, SECONDS, FAULT_S = 3000, 7200, 5400
# How wrong the clock is in each row.
CLOCKS = {
    "a few ahead": lambda row: DAY_S * (1000 <= row < 1003),
    "many ahead": lambda row: DAY_S * (900 <= row < 1700),
    "the first ahead": lambda row: DAY_S * (row < 3),
    "many from 1970": lambda row: -START * (900 <= row < 1700),
    "ahead for good": lambda row: 3600 * (row > 1200),
    "back for good": lambda row: -DAY_S * (row > 1200),
    "a little back for good": lambda row: -300 * (row > 1500),
    "one writer ahead": lambda row: 9 * 3600 * (row % 7 == 3),
    "one writer behind": lambda row: -3600 * (row % 3 == 1),
}


def written(clock, accepted, ends_at):
    log = rows(COUNT, accepted=lambda _, at: accepted if at > FAULT_S else 26, seconds=SECONDS)
    shift_s = ends_at - SECONDS - START
    return [row | {"timestamp": row["timestamp"] + shift_s + clock(i)} for i, row in enumerate(log)]


@pytest.mark.parametrize(
    ("name", "age_s"),
    [*((name, 0) for name in CLOCKS), ("a few ahead", 9 * DAY_S), ("many ahead", 9 * DAY_S)],
)
async def test_a_loss_is_found_in_time_across_restarts_and_replays_alike(tmp_path, name, age_s):
    log, lines = tmp_path / "log.jsonl", written(CLOCKS[name], 18, time.time() - age_s)
    for part in (lines[:1003], lines[1003:2200]):
        append(log, *part)
        verdict = await verdict_of(tmp_path, log=log)
        assert verdict.findings == []
    assert verdict.verdict == "pass"
    append(log, *lines[2200:2700])
    verdict = await verdict_of(tmp_path, log=log)
    assert {finding.signal for finding in verdict.findings} == {"acceptance_length"}
    assert verdict.findings == analyze([tmp_path], None, None, ReportFiles()).findings


async def test_a_log_in_no_order_is_judged_by_its_times(tmp_path):
    lines = written(lambda _: 0, 18, time.time())
    random.Random(0).shuffle(lines)
    append(log := tmp_path / "log.jsonl", *lines)
    followed, whole = await verdict_of(tmp_path, log=log), analyze([log], None, None, ReportFiles())
    assert followed.findings == whole.findings != []


async def test_an_idle_night_keeps_its_length(tmp_path):
    times = [START, START + 1, START + 8 * 3600, START + 9 * 3600]
    append(log := tmp_path / "log.jsonl", *({"timestamp": at} for at in times))
    await verdict_of(tmp_path, log=log)
    assert stored(tmp_path, "SELECT timestamp FROM requests") == times


async def test_a_folder_whose_newest_row_lies_in_the_future_goes_on_judging(tmp_path):
    log, lines = tmp_path / "log.jsonl", written(lambda _: 0, 18, time.time())
    append(log, *lines[:1500])
    await verdict_of(tmp_path, log=log)
    async with recording(tmp_path, source="--log") as recorder:
        recorder.add(replace(traffic(1)[0], timestamp=time.time() + DAY_S))
        await recorder.flush()
    append(log, *lines[1500:])
    assert (await verdict_of(tmp_path, log=log)).findings[0].signal == "acceptance_length"


async def test_a_host_whose_clock_was_put_back_goes_on_after_its_newest_record(tmp_path):
    replica = Replica("a", time.time())
    async with recording(tmp_path) as recorder:
        recorder.add(replace(replica.scrape(time.time()), observed_at=time.time() + DAY_S))
        await recorder.flush()
    query = "SELECT observed_at FROM scrapes ORDER BY rowid"
    async with serving([route("/metrics", replica)]) as url, watching(tmp_path, urls=(url,)) as watch:
        await watch.until(lambda: len(stored(tmp_path, query)) > 3)
    assert stored(tmp_path, query) == sorted(stored(tmp_path, query))


@pytest.mark.parametrize("name", [name for name in CLOCKS if "1970" not in name])
@pytest.mark.parametrize("accepted", [26, 18], ids=["healthy", "loss"])
def test_a_whole_log_with_wrong_times_passes_only_if_it_is_healthy(tmp_path, name, accepted):
    append(log := tmp_path / "log.jsonl", *written(CLOCKS[name], accepted, START))
    assert (analyze([log], None, None, ReportFiles()).verdict == "pass") == (accepted == 26)


def test_a_loss_that_began_as_the_clock_went_back_is_not_taken_for_a_gain(tmp_path):
    lines = written(lambda row: -DAY_S * (row > COUNT * FAULT_S / SECONDS), 18, START)
    append(log := tmp_path / "log.jsonl", *lines)
    verdict = analyze([log], None, None, ReportFiles())
    assert (verdict.verdict, "If a clock jumped" in verdict.summary) == ("inconclusive", True)
