"""`--url`, against a mock that serves vLLM's page."""

import asyncio
import time

import pytest
from aiohttp import web

from alh.errors import UsageError
from alh.server.access import Access
from alh.watch.sources.replicas import parse_replicas
from benchmarks.watch_replicas import Page, Replica, serving
from tests.watch.watching import stored, watching


def route(path, replica):
    page = Page()

    async def metrics(_):
        return web.Response(text=page.of(replica.scrape(time.time())))

    return web.get(path, metrics)


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("policy: {stall_s: 1, min_active_scrapes: 3}")
    return str(path)


async def test_only_the_frozen_replica_stalls_and_only_the_absent_are_unavailable(tmp_path, policy):
    async def hang(_):
        await asyncio.Future()

    frozen, idle = Replica("a", time.time(), is_stalled=True), Replica("b", time.time(), is_idle=True)
    routes = [route("/frozen/metrics", frozen), route("/idle/metrics", idle), web.get("/hung/metrics", hang)]
    async with serving(routes) as address:
        urls = (
            f"{address}/hung",
            f"{address}/gone",
            f"{address}/idle/metrics",
            f"http://{address}/frozen/v1/",
        )
        async with watching(tmp_path, urls=urls, policy=policy) as watch:
            await watch.says("(stall")
            await watch.says("/gone has never answered")
            frozen.is_stalled = False
            await watch.says("RESOLVED")
    found = {(finding.signal, finding.source) for finding in watch.verdict.findings}
    # The hung one's scrapes fail only when they time out.
    assert found - {("availability", f"{address}/hung")} == {
        ("stall", f"{address}/frozen"),
        ("availability", f"{address}/gone"),
    }
    assert watch.said.count("/gone/metrics could not be read (HTTP 404)") == 1


async def test_a_restart_is_a_note_and_the_key_is_kept_nowhere(tmp_path, policy, monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "hunter2-hunter2")
    replica, page, keys = Replica("a", time.time() - 60), Page(), []

    async def metrics(request):
        keys.append(request.headers["Authorization"])
        if len(keys) == 5:
            replica.restart(time.time())
            return web.Response(status=500, text=keys[-1])
        return web.Response(text=page.of(replica.scrape(time.time())))

    async with (
        serving([web.get("/metrics", metrics)]) as address,
        watching(tmp_path, urls=(address,), policy=policy) as watch,
    ):
        await watch.until(lambda: len(keys) > 10)
    assert (watch.verdict.verdict, set(keys)) == ("pass", {"Bearer hunter2-hunter2"})
    assert f"{address} restarted: its counters began again." in watch.verdict.notes
    assert b"hunter2" not in watch.said.encode() + (tmp_path / "run.sqlite").read_bytes()


async def test_a_fleet_that_never_answers_is_inconclusive(tmp_path):
    async with serving([]) as address, watching(tmp_path, urls=(address,)) as watch:
        await watch.says("could not be read")
    assert watch.verdict.verdict == "inconclusive"


async def test_tensorrt_llms_queue_of_statistics_is_left_alone(tmp_path):
    drained = []

    async def statistics(_):
        drained.append(True)
        return web.json_response([])

    routes = [route("/prometheus/metrics", Replica("a", time.time())), web.get("/metrics", statistics)]
    async with serving(routes) as address, watching(tmp_path, urls=(address,)) as watch:
        await watch.until(lambda: len(stored(tmp_path, "SELECT 1 FROM scrapes WHERE error IS NULL")) > 2)
    assert not drained


async def test_tensorrt_llm_with_no_metrics_is_told_how_to_give_them_and_is_not_drained(tmp_path):
    async def models(_):
        return web.json_response({"data": [{"id": "m", "owned_by": "tensorrt_llm"}]})

    routes = [web.get("/v1/models", models), route("/metrics", Replica("a", time.time()))]
    async with serving(routes) as address, watching(tmp_path, urls=(address,)) as watch:
        await watch.says("return_perf_metrics")
    assert not stored(tmp_path, "SELECT 1 FROM scrapes WHERE error IS NULL")


def test_one_replica_under_two_spellings_is_refused():
    with pytest.raises(UsageError, match="given twice"):
        parse_replicas(["http://127.0.0.1:8000/v1", "127.0.0.1:8000/metrics"], Access())


async def test_a_known_bad_release_is_noted_once_for_the_fleet(tmp_path, policy):
    async def version(_):
        return web.json_response({"version": "0.22.1"})

    routes = [route(f"/{name}/metrics", Replica(name, time.time())) for name in "ab"]
    async with (
        serving([*routes, web.get("/{name}/version", version)]) as address,
        watching(tmp_path, urls=(f"{address}/a", f"{address}/b"), policy=policy) as watch,
    ):
        await watch.says("known bug")
    assert sum("--patch lookahead" in note for note in watch.verdict.notes) == 1
