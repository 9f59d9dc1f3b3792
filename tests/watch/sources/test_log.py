"""`--log`."""

import json
import time

import msgspec
import pytest

from alh.errors import UsageError
from alh.plugin.log_file import LogFile
from alh.report.files import ReportFiles
from alh.run.analyze import analyze
from tests.store.sample_runs import START, traffic
from tests.watch.watching import stored, verdict_of, watching

COLUMNS = ("timestamp", "prompt_type", "spec_steps", "accepted_tokens", "latency_s")


def rows(*arguments, **settings):
    return [{name: getattr(record, name) for name in COLUMNS} for record in traffic(*arguments, **settings)]


def append(path, *lines):
    with path.open("a") as file:
        file.writelines((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)


def count(folder):
    return len(stored(folder, "SELECT 1 FROM requests"))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


async def test_the_plugins_log_is_counted_once_through_rotations_and_a_restart(tmp_path, log):
    written = rows(600)
    async with watching(tmp_path, log=log) as watch:
        await watch.says("does not exist yet")
        file = LogFile(log, size_mb=0.01, rank=0)
        for row in written[:300]:
            file.write(row)
        await watch.until(lambda: count(tmp_path) == 300)
    for row in written[300:]:
        file.write(row)
    file.close()
    verdict = await verdict_of(tmp_path, log=log)
    assert log.with_name("requests.5.jsonl").exists()
    assert stored(tmp_path, "SELECT timestamp FROM requests") == [row["timestamp"] for row in written]
    accepted = sum(row["accepted_tokens"] for row in written if row["prompt_type"] == "a")
    assert (verdict.verdict, verdict.types["a"].acceptance_length) == ("pass", 1 + accepted / (300 * 13))


async def test_a_fall_is_found_live_as_analyze_finds_it(tmp_path, log):
    written = rows(accepted=lambda name, time_s: 18 if name == "b" and time_s > 400 else 26)
    append(log, *written[:1000])
    async with watching(tmp_path, log=log) as watch:
        await watch.until(lambda: count(tmp_path) == 1000)
        append(log, *written[1000:])
        await watch.says("ALERT")
        await watch.until(lambda: count(tmp_path) == len(written))
    assert [finding.prompt_type for finding in watch.verdict.findings] == ["b"]
    (policy := tmp_path / "policy.yaml").write_text("policy: {resolve_alerts: true}")
    assert watch.verdict.findings == analyze([log], None, str(policy), ReportFiles()).findings


async def test_bad_lines_are_left_out_and_named(tmp_path, log):
    first, second, third = rows(3)
    append(log, first, '{"timestamp": 17', second, {"timestamp": START, "spec_steps": -1}, third)
    verdict = await verdict_of(tmp_path, log=log)
    assert verdict.requests.sent == 3
    assert any(
        "left out so far: 2" in note and "line 4, column `spec_steps`" in note for note in verdict.notes
    )


@pytest.mark.parametrize(
    ("timestamp", "where"), [(time.time() + 86_400, "future"), (0, "long before")], ids=["future", "past"]
)
async def test_a_lone_row_from_another_time_does_not_move_the_clock(tmp_path, log, timestamp, where):
    append(log, *rows(10))
    await verdict_of(tmp_path, log=log)
    append(log, {"timestamp": timestamp})
    verdict = await verdict_of(tmp_path, log=log)
    assert verdict.requests.sent == 10
    assert any(where in note for note in verdict.notes)


async def test_a_writer_whose_clock_is_ahead_is_believed(tmp_path, log):
    append(log, *({"timestamp": time.time() + 9 * 3600 + i} for i in range(5)))
    assert (await verdict_of(tmp_path, log=log)).requests.sent == 5


async def test_times_that_go_back_are_noted(tmp_path, log):
    written = rows(800, seconds=8000)
    append(log, *written[400:])
    await verdict_of(tmp_path, log=log)
    append(log, *written[:400])
    verdict = await verdict_of(tmp_path, log=log)
    assert (verdict.requests.sent, verdict.findings) == (800, [])
    assert any("went back by 2h13m" in note for note in verdict.notes)


@pytest.mark.parametrize(
    "content",
    [
        b"timestamp,spec_steps,accepted_tokens\n1780000000.5,10,20\n1780000001.5,10,20\n",
        b"\xef\xbb\xbfTimestamp;Spec Steps;Accepted Tokens\r\n1780000000,5;10;20\r\n1780000001,5;10;20\r\n",
        b"Requests by timestamp\r\rspec_steps\taccepted_tokens\ttimestamp\r10\t20\t1780000000\r10\t20\t1780000001\r",
        b"\n".join([msgspec.json.encode({"timestamp": START, "spec_steps": 10, "accepted_tokens": 20})] * 2),
    ],
)
async def test_the_usual_spellings_give_the_same_result(tmp_path, log, content):
    log.write_bytes(content)
    summary = (await verdict_of(tmp_path, log=log)).types["all"]
    assert (summary.requests, summary.acceptance_length) == (2, 3)


@pytest.mark.parametrize("lines_before_restart", [2, 3, 4, 6])
async def test_a_second_header_brings_its_own_columns(tmp_path, log, lines_before_restart):
    lines = [
        "timestamp,spec_steps,accepted_tokens",
        "1780000000,10,20",
        "accepted_tokens,prompt_type,spec_steps,timestamp",
        "20,all,10,1780000001",
        "20,timestamp,10,1780000002",
        "20,all,ten,1780000003",
    ]
    for part in (lines[:lines_before_restart], lines[lines_before_restart:]):
        append(log, *part)
        verdict = await verdict_of(tmp_path, log=log)
    seen = {name: (summary.requests, summary.acceptance_length) for name, summary in verdict.types.items()}
    assert seen == {"all": (2, 3), "timestamp": (1, 3)}
    assert any("so far: 1" in note and "line 6, column `spec_steps`" in note for note in verdict.notes)


async def test_a_misnamed_column_is_pointed_out(tmp_path, log):
    append(log, {"timestamp": START, "promt_type": 50})
    assert any("is it `prompt_type`?" in note for note in (await verdict_of(tmp_path, log=log)).notes)


async def test_half_a_row_is_not_read_as_a_whole_one(tmp_path, log):
    log.write_text("timestamp,spec_steps,accepted_tokens\n1780000000,10,20\n1780000001,10,2")
    verdict = await verdict_of(tmp_path, log=log)
    assert "The last line of the log has no line end yet, so it was not counted." in verdict.notes
    append(log, "0")
    summary = (await verdict_of(tmp_path, log=log)).types["all"]
    assert (summary.requests, summary.acceptance_length) == (2, 3)


async def test_another_kind_of_log_is_refused(tmp_path, log):
    append(log, *["INFO started"] * 60)
    with pytest.raises(UsageError, match=r"not a request log.*line 1"):
        await verdict_of(tmp_path, log=log)


async def test_a_log_that_cannot_be_read_for_a_while_does_not_end_the_watch(tmp_path, log):
    append(log, *rows(1))
    async with watching(tmp_path, log=log) as watch:
        await watch.until(lambda: count(tmp_path) == 1)
        log.unlink()
        log.mkdir()
        await watch.says("keeps trying")
        log.rmdir()
        append(log, *rows(2, names=["c"]))
        await watch.until(lambda: count(tmp_path) == 3)


async def test_many_bad_lines_forbid_a_pass_across_restarts_until_they_are_few(tmp_path, log):
    good = rows(900)
    append(log, *good[:400], *['{"timestamp": "soon"}'] * 30)
    for verdict in (await verdict_of(tmp_path, log=log), await verdict_of(tmp_path, log=log)):
        assert verdict.verdict == "inconclusive"
        assert verdict.summary.startswith("Over 5% of the log's lines were left out")
    assert analyze([tmp_path], None, None, ReportFiles()).verdict == "inconclusive"
    append(log, *good[400:])
    assert (await verdict_of(tmp_path, log=log)).verdict == "pass"


async def test_a_log_whose_format_changed_stops_passing_at_once(tmp_path, log):
    append(log, *rows(2500))
    assert (await verdict_of(tmp_path, log=log)).verdict == "pass"
    append(log, *['{"time": 1}'] * 100)
    assert (await verdict_of(tmp_path, log=log)).summary.startswith("The last 100 lines of the log")
