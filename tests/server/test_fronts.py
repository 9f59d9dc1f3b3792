"""Routers, gateways and decode nodes. Every worker that they list is a server of the test's own, on loopback."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from alh.errors import UsageError
from alh.model.records import EventKind, Role
from alh.model.verdict import CoverageState, Signal
from alh.probes.context import ProbeContext
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import CannotCheckError
from alh.server.access import Access
from benchmarks import watch_replicas
from tests.fake_server import FakeServer, prefix_cache, serving
from tests.load.wiring import PROMPT, fitted, soak_verdict
from tests.watch.watching import stored, watching

LOOPBACK = Access(allowed_workers=("127.0.0.0/8",))
ENGINE_PAGE = "vllm:generation_tokens_total 5\nvllm:spec_decode_num_drafts_total 1\n"


def router_page(*workers):
    gauges = ("num_requests_running", "healthy_pods_total")
    return "".join(f'vllm:{gauge}{{server="{url}"}} 1.0\n' for gauge in gauges for url in workers)


def answering(path, body):
    async def answer(_):
        value = body() if callable(body) else body
        return web.Response(text=value) if path == "/metrics" else web.json_response(value)

    return web.get(path, answer)


def production_stack(*workers):
    return [answering("/metrics", router_page(*workers)), answering("/version", {"version": "0.1.11"})]


def vllm_router(*workers):
    return [answering("/workers", {"workers": [{"url": f"{url}@0"} for url in workers]})]


def litellm(*workers):
    listed = [{"model_name": "fake", "litellm_params": {"api_base": f"{url}/v1"}} for url in workers]
    other = {"model_name": "other", "litellm_params": {"model": "hosted"}}
    return [
        answering("/health/liveliness", "I'm alive!"),
        answering("/model/info", {"data": [*listed, other]}),
    ]


@asynccontextmanager
async def front(routes, kind=FakeServer, **settings):
    server = kind(**settings)
    engine = [web.get("/v1/models", server.models)]
    engine += [web.post(path, server.complete) for path in ("/v1/completions", "/v1/chat/completions")]
    async with watch_replicas.serving([*routes, *engine]) as address:
        server.url = f"http://{address}"
        yield server


def states(verdict, signal):
    return {(entry.state, entry.gates) for entry in verdict.coverage if entry.signal is signal}


@pytest.mark.parametrize("kind", [production_stack, vllm_router, litellm])
async def test_workers_are_shown_and_only_the_allowed_are_contacted_with_no_key(kind, monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "hunter2-hunter2")
    async with serving(metrics=lambda: ENGINE_PAGE) as worker, front(kind(worker.url)) as server:
        async with fitted(server, access=Access(allowed_workers=("127.0.0.2", "*.svc"))) as (fit, _):
            assert worker.url in dict(fit.blind_spots())[EventKind.FRONT]
            assert (worker.paths, fit.survey.version) == ([], None)
        async with fitted(server, access=LOOPBACK) as (fit, _):
            assert EventKind.FRONT not in dict(fit.blind_spots())
        assert set(worker.paths) == {"/metrics"}
        assert not any("Authorization" in headers for headers in worker.headers)


@pytest.mark.parametrize(("workers", "version"), [(1, "0.32.0"), (2, None)])
async def test_a_router_that_hands_on_an_engines_page_is_still_known(workers, version):
    routes = [answering("/metrics", ENGINE_PAGE), answering("/version", {"version": "0.32.0"})]
    routes += vllm_router(*(f"http://worker-{number}" for number in range(workers)))
    async with front(routes) as server, fitted(server) as (fit, _):
        assert (len(fit.server.front.workers), fit.survey.version) == (workers, version)


async def test_a_listed_url_with_a_secret_is_left_out():
    routes = vllm_router("http://me:hunter2@127.0.0.1:1", "http://127.0.0.1:1?key=hunter2", "not a url")
    async with front(routes) as server, fitted(server) as (fit, _):
        assert fit.server.front.workers == ()


@pytest.mark.parametrize(
    ("pattern", "url", "is_allowed"),
    [
        ("10.2.0.0/16", "http://10.2.3.4:8000", True),
        ("10.2.0.0/16", "http://10.3.3.4:8000", False),
        ("10.2.0.0/16", "http://10.2.example.com", False),
        ("fd00::/8", "http://[fd00::1]:8000", True),
        ("*.LLM.svc", "http://pod-1.llm.svc:8000", True),
        ("*.llm.svc", "http://example.com/.llm.svc", False),
    ],
)
def test_what_a_pattern_allows(pattern, url, is_allowed):
    assert Access(allowed_workers=(pattern,)).allows_worker(url) is is_allowed


@pytest.mark.parametrize("pattern", ["10.*", "*", "host:8000", "http://host", ""])
def test_a_pattern_that_would_surprise_is_refused(pattern):
    with pytest.raises(UsageError, match="--allow-workers"):
        Access(allowed_workers=(pattern,))


@pytest.mark.parametrize("page", [router_page("http://a"), "vllm:num_requests_running 1\n"])
async def test_gauges_alone_do_not_show_that_an_engine_has_no_speculation(page):
    async with serving(metrics=lambda: page, exact_counts=False) as server, fitted(server) as (_, client):
        record = await client.send(PROMPT, Role.TRAFFIC)
    assert (record.spec_steps, record.accepted_tokens, record.counts_estimated) == (3, 6, True)


class NoChunkUsage(FakeServer):
    def stream(self, text, body):
        return super().stream(text, body | {"stream_options": {}})


async def test_behind_litellm_steps_are_counted_from_chunks_of_text():
    async with front(litellm(), NoChunkUsage, exact_counts=False) as server, fitted(server) as (_, client):
        record = await client.send(PROMPT, Role.TRAFFIC)
    assert (record.spec_steps, record.accepted_tokens, record.counts_estimated) == (3, 6, True)


async def test_a_soak_passes_on_what_responses_show_and_not_on_what_is_hidden(tmp_path):
    async def soak(name, **settings):
        (tmp_path / name).mkdir()
        async with front(production_stack("http://127.0.0.1:1"), **settings) as server:
            return await soak_verdict(tmp_path / name, server)

    shown = await soak("shown", cached_tokens=prefix_cache(prompts=200))
    assert shown.verdict == "pass"
    assert states(shown, Signal.PREEMPTIONS) == {(CoverageState.UNCHECKED, False)}
    hidden = await soak("hidden", exact_counts=False, refuses=("continuous_usage_stats",))
    assert (hidden.verdict, "http://127.0.0.1:1" in hidden.summary) == ("inconclusive", True)
    for signal in (Signal.ACCEPTANCE_LENGTH, Signal.CACHE_HIT_RATE):
        assert states(hidden, signal) == {(CoverageState.UNCHECKED, True)}


async def test_a_decode_nodes_cached_tokens_are_no_hits_and_its_lost_twins_are_announced():
    records = []
    async with (
        serving(cached_tokens=lambda _, text: 2 * text.count(" ") + 6) as server,
        fitted(server, records=records) as (fit, client),
    ):
        with pytest.raises(CannotCheckError, match="decode node"):
            await PrefixHits(ProbeContext(fit, client)).run()
        assert (await client.send(PROMPT, Role.TRAFFIC)).cached_tokens is None
        for salt in "ab":
            await client.send(PROMPT, Role.TWIN, cache_salt=salt)
    assert EventKind.HITS_HIDDEN in dict(fit.blind_spots())
    assert sum("twins are discarded" in getattr(record, "message", "") for record in records) == 1


async def test_a_cache_that_an_earlier_run_warmed_is_no_decode_node():
    async with serving(cached_tokens=prefix_cache(prompts=50)) as server:
        for _ in range(2):
            async with fitted(server) as (fit, _):
                assert not fit.survey.hits_new_prompts


def busy_worker(name):
    replica, page = watch_replicas.Replica(name, time.time() - 60), watch_replicas.Page()
    return answering("/metrics", lambda: page.of(replica.scrape(time.time())))


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("policy: {min_active_scrapes: 2}")
    return str(path)


def scrapes_of(folder, source):
    return len(stored(folder, f"SELECT 1 FROM scrapes WHERE source = '{source}' AND error IS NULL"))


async def test_a_watch_of_a_router_is_unchecked_until_it_may_read_the_workers(tmp_path, policy):
    async with (
        watch_replicas.serving([busy_worker("a")]) as worker,
        watch_replicas.serving(production_stack(f"http://{worker}")) as router,
    ):
        async with watching(tmp_path, urls=(router,), policy=policy) as watch:
            await watch.until(lambda: scrapes_of(tmp_path, router) > 2)
        assert (watch.verdict.verdict, scrapes_of(tmp_path, worker)) == ("inconclusive", 0)
        assert worker in watch.verdict.summary
        async with watching(tmp_path, urls=(router,), policy=policy, access=LOOPBACK) as watch:
            await watch.until(lambda: scrapes_of(tmp_path, worker) > 4)
    assert watch.verdict.verdict == "pass"


async def test_workers_come_and_go_as_dns_lists_them(monkeypatch, tmp_path, policy):
    hosts, loop, app = ["127.0.0.1", "127.0.0.2"], asyncio.get_running_loop(), web.Application()
    resolve = loop.getaddrinfo

    async def getaddrinfo(host, port, **options):
        found = [await resolve(each, port, type=socket.SOCK_STREAM) for each in hosts]
        return [each for each, *_ in found] if host == "localhost" else await resolve(host, port, **options)

    monkeypatch.setattr(loop, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("alh.watch.sources.replicas._LOOK_S", 0)
    app.add_routes([busy_worker("a")])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    for host in ("127.0.0.2", "127.0.0.3"):
        await web.TCPSite(runner, host, port).start()
    async with watching(tmp_path, urls=(f"localhost:{port}",), policy=policy, access=LOOPBACK) as watch:
        await watch.until(lambda: scrapes_of(tmp_path, f"127.0.0.2:{port}"))
        hosts[1] = "127.0.0.3"
        await watch.until(lambda: scrapes_of(tmp_path, f"127.0.0.3:{port}"))
        before = scrapes_of(tmp_path, f"127.0.0.2:{port}")
        await watch.until(lambda: scrapes_of(tmp_path, f"127.0.0.3:{port}") > 12)
    await runner.cleanup()
    assert scrapes_of(tmp_path, f"127.0.0.2:{port}") == before
