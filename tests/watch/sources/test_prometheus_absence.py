"""Targets that are down and a Prometheus that gives nothing, against a real one whose clock the test sets."""

import json
import os
import subprocess
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import ClientSession

from alh.server.access import Access
from alh.watch.sources.options import PrometheusOptions
from alh.watch.sources.prometheus import PrometheusReader
from alh.watch.sources.prometheus_api import PrometheusApi, QueryError
from alh.watch.sources.source import Pace
from benchmarks.watch_replicas import DAY_S, recording
from tests.programs import program, prometheus
from tests.watch.watching import SetClock, stored, supply

START = round(time.time()) // 60 * 60 - 3 * 3600
ALL, NEVER = range(60), range(0)
# The job, the minutes in which Prometheus lists the target, and those in which it answers.
TARGETS = {
    "well": ("pure", ALL, ALL),
    "dies": ("pure", ALL, range(30)),
    "never": ("pure", ALL, NEVER),
    "rolled-out": ("pure", range(20), range(20)),
    "rolled-in": ("pure", range(20, 60), range(30, 60)),
    "stuck": ("pure", range(20, 60), NEVER),
    "engine": ("mixed", ALL, ALL),
    "database": ("mixed", ALL, ALL),
    "proxy": ("mixed", ALL, NEVER),
    "gappy": ("gappy", [*range(10), *range(30, 60)], [*range(10), *range(30, 60)]),
}
CONTAINERS = {
    'namespace="prod",container="vllm",job="cadvisor"': 1000,
    'namespace="prod",container="vllm",job="kubelet"': 1000,
    'namespace="prod",container="sidecar"': 200,
    'namespace="prod",container="POD"': 30,
    'namespace="prod"': 1230,
    'namespace="test",container="vllm"': 5000,
}


def samples():
    for name, (job, listed, answers) in TARGETS.items():
        labels = f'job="{job}",instance="{name}",pod="{name}.0",namespace="prod"'
        yield from ((f"up{{{labels}}}", int(minute in answers), minute) for minute in listed)
        for minute in () if name == "database" else answers:
            yield f'vllm:generation_tokens_total{{{labels},model_name="{job}"}}', 100 * minute, minute
            yield f'http_requests_total{{{labels},handler="/v1/completions",status="5xx"}}', minute, minute
    for labels, value in CONTAINERS.items():
        series = f'container_memory_working_set_bytes{{pod="well.0",instance="node",{labels}}}'
        yield from ((series, value, minute) for minute in ALL)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    lines = (f"{series} {value} {START + 60 * minute + 1}\n" for series, value, minute in samples())
    (history := folder / "history.txt").write_text("".join(lines) + "# EOF\n")
    backfill = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", history, folder / "data"]
    subprocess.run(backfill, check=True, capture_output=True)
    with prometheus(folder, None) as url:
        yield url


class SetApi(PrometheusApi):
    minute = None  # None while it is down

    async def now_ms(self):
        if self.minute is None:
            raise QueryError("connection refused")
        return round((START + 60 * self.minute + 30) * 1000)


@asynccontextmanager
async def reading(url, folder, **options):
    """One process. It gives a function that lets time pass, and reads up to a minute of Prometheus's."""
    clock = SetClock(START)
    async with ClientSession() as session, recording(folder) as recorder:
        api = SetApi(session, url, os.environ, Access())
        source = PrometheusReader(
            PrometheusOptions(url=url, **options), api, recorder, Pace(15, None, 60, clock)
        )

        async def read(minute, after_s=None):
            clock.at += 60 * (minute - (api.minute or 0)) if after_s is None else after_s
            api.minute = minute
            while await source.read():
                await recorder.flush()
            await recorder.flush()

        yield read


def first_failures(folder):
    query = "SELECT json_array(source, min(observed_at)) FROM scrapes WHERE error IS NOT NULL GROUP BY source"
    return {name: (at - START) // 60 for name, at in map(json.loads, stored(folder, query))}


async def test_engines_that_are_down_fail_their_scrapes_and_a_rollout_does_not(url, tmp_path):
    async with reading(url, tmp_path, since_s=DAY_S / 8) as read:
        await read(29)
    async with reading(url, tmp_path) as read:
        await read(59)
    assert first_failures(tmp_path) == {"never": 0, "dies": 30, "stuck": 35}
    assert supply(tmp_path) == [], "a minute between scrapes is no silence, nor is the time before the first"


async def test_a_pod_is_joined_to_its_containers_even_where_they_lack_the_matched_label(url, tmp_path):
    async with reading(url, tmp_path, since_s=3000, match=(("model_name", "pure"),)) as read:
        await read(50)
    memory = "SELECT DISTINCT source || ' ' || pod_memory_bytes FROM scrapes WHERE pod_memory_bytes > 0"
    assert stored(tmp_path, memory) == ["well 1200.0"]
    assert stored(tmp_path, "SELECT max(http_server_errors) FROM scrapes") == [49]
    assert first_failures(tmp_path)["dies"] == 30


async def test_a_gap_in_history_is_dry_and_comes_back(url, tmp_path):
    async with reading(url, tmp_path, since_s=3000, match=(("job", "gappy"),)) as read:
        await read(50)
    assert supply(tmp_path) == ["quiet", "dry", "back"]


async def test_no_series_from_the_start_is_dry_once_across_restarts(url, tmp_path):
    for minute, said in ((5, ["quiet"]), (6, ["quiet", "dry"]), (9, ["quiet", "dry"])):
        async with reading(url, tmp_path, match=(("job", "none"),)) as read:
            await read(minute)
        assert supply(tmp_path) == said


async def test_a_prometheus_that_is_down_from_the_start_is_dry_until_it_answers(url, tmp_path):
    async with reading(url, tmp_path, since_s=300) as read:
        await read(None, after_s=0)
        assert supply(tmp_path) == ["quiet"]
        await read(None, after_s=60)
        await read(10)
    assert supply(tmp_path) == ["quiet", "dry", "back"]


async def test_a_clock_that_leaps_ahead_and_is_put_right_is_no_outage_and_hides_none(url, tmp_path):
    async with reading(url, tmp_path, since_s=600) as read:
        await read(10)
        await read(10 + 24 * 60, after_s=15)
        await read(25, after_s=15)
    async with reading(url, tmp_path) as read:
        await read(35)
    assert "dry" not in supply(tmp_path)
    times = stored(tmp_path, "SELECT observed_at FROM scrapes ORDER BY rowid")
    assert times == sorted(times)
    assert stored(tmp_path, "SELECT error FROM scrapes WHERE source = 'dies' ORDER BY rowid")[-1]
