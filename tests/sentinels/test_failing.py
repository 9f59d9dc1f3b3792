"""A replica whose metrics are up and whose completions fail leaves records of that."""

import time
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from alh.watch.sources.options import SentinelOptions
from benchmarks.watch_replicas import Replica, serving
from tests.fake_server import FakeServer
from tests.sentinels.test_in_a_watch import WORKLOAD, Rotting, rounds, urls_of
from tests.watch.sources.test_replicas import route
from tests.watch.watching import stored, watching

FAILED = "SELECT prompt_type FROM requests WHERE error IS NOT NULL"


@asynccontextmanager
async def url_of(server):
    routes = [web.get("/v1/models", server.models), web.post("/v1/completions", server.complete)]
    async with serving([*routes, route("/metrics", Replica("a", time.time()))]) as address:
        yield address


async def test_failures_from_the_start_end_with_a_success_of_the_same_type_in_a_later_process(tmp_path):
    server = FakeServer(healthy_requests=0, then="refuse")
    options = SentinelOptions(workload=WORKLOAD, tokens_per_hour=10**8)
    async with url_of(server) as url:
        async with watching(tmp_path, urls=(url,), sentinels=options) as watch:
            await watch.until(lambda: len(stored(tmp_path, FAILED)) >= 12, timeout_s=20)
        server.healthy_requests = float("inf")
        async with watching(tmp_path, urls=(url,), sentinels=options) as watch:
            await rounds(watch, tmp_path, 1)
    assert set(stored(tmp_path, FAILED)) == {"(trial)"}
    assert stored(tmp_path, "SELECT error FROM requests WHERE prompt_type = '(trial)'")[-1] is None


async def test_a_type_that_fails_holds_up_no_other_and_gets_its_baseline_later(tmp_path):
    async def fail_the_first_type(request, _):
        return (
            web.Response(status=500) if b"type-00".hex() in request.headers.get("X-Request-Id", "") else None
        )

    (workload := tmp_path / "two.yaml").write_text(Path(WORKLOAD).read_text().replace("hot: 1", "hot: 2"))
    server = FakeServer(answer=fail_the_first_type)
    options = SentinelOptions(workload=str(workload), tokens_per_hour=10**8)
    swept = "SELECT DISTINCT prompt_type FROM requests WHERE sweep > 0"
    async with url_of(server) as url, watching(tmp_path, urls=(url,), sentinels=options) as watch:
        await rounds(watch, tmp_path, 3)
        assert (stored(tmp_path, swept), set(stored(tmp_path, FAILED))) == (["type-01"], {"type-00"})
        server.answer = None
        await watch.until(lambda: "type-00" in stored(tmp_path, swept))


async def test_a_replica_without_metrics_is_up_while_its_sentinels_are_answered(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("policy: {stall_s: 1}")
    server, options = Rotting(), SentinelOptions(workload=WORKLOAD, tokens_per_hour=10**8)
    async with urls_of(server) as urls:
        async with watching(tmp_path, urls=urls, sentinels=options, policy=str(policy)) as watch:
            await rounds(watch, tmp_path, 25)
        assert watch.verdict.findings == []
        async with watching(tmp_path, urls=urls, sentinels=options, policy=str(policy)) as watch:
            await rounds(watch, tmp_path, 1)
            server.healthy_requests, server.then = 0, "refuse"
            await watch.says("ALERT")
            server.healthy_requests = float("inf")
            await watch.says("RESOLVED")
    assert [(f.signal, f.prompt_type) for f in watch.verdict.findings] == [("errors", "type-00")]
