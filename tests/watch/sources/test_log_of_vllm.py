"""A followed log that is vLLM's own, or whose columns need naming."""

import json
import os

import pytest

from alh.logs.names import Names
from alh.watch.sources.log import LogReader
from benchmarks.watch_replicas import recording
from tests.logs.vllm_lines import STARTED, intervals, line, stats
from tests.store.sample_runs import START
from tests.watch.watching import SetClock, supply


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


def append(log, entries):
    with log.open("a") as file:
        file.writelines(f"{line(at, text)}\n" for at, text in entries)
    os.utime(log, (START + 9000, START + 9000))


async def follow(log, seconds=0, columns=()):
    """One process, which reads all that there is, and looks again after a while."""
    clock = SetClock()
    async with recording(log.parent) as recorder:
        reader = LogReader(log, recorder, clock, 60, Names.of_options(columns))
        for _ in range(2):
            while await reader.read():
                await recorder.flush()
            await recorder.flush()
            clock.at += seconds
        return recorder.verdict()


async def test_its_sums_outlast_a_restart_of_the_watch_between_two_lines_of_an_interval(log):
    healthy = intervals([3.0, 3.02] * 20)
    append(log, [(START - 60, STARTED), *healthy[:-1]])
    assert (await follow(log)).verdict == "pass"
    append(log, [healthy[-1], *intervals([1.2, 1.22] * 20, START + 400)])
    verdict = await follow(log)
    assert [finding.signal for finding in verdict.findings] == ["acceptance_length"]
    assert verdict.engines["engine"].acceptance_length == pytest.approx(2.11)


@pytest.mark.parametrize(("running", "said", "outcome"), [(0, [], "pass"), (3, ["dry"], "regression")])
async def test_silence_is_an_outage_only_if_the_engine_had_work(log, running, said, outcome):
    append(log, [*intervals([3.0] * 40), (START + 400, stats(0, running))])
    assert (await follow(log, 400)).verdict == outcome
    assert supply(log.parent) == said


async def test_a_column_that_is_not_read_forbids_a_pass_until_it_is_named(log):
    def add_rows(start_s):
        rows = (
            {"time": START + start_s + i / 10, "latency_ms": 500, "upstream_status": 200} for i in range(320)
        )
        with log.open("a") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)

    add_rows(0)
    assert "`upstream_status` could not be used" in (await follow(log)).summary
    add_rows(32)
    assert (await follow(log, columns=["status=upstream_status"])).verdict == "pass"
