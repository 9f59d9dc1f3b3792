"""However a plan is divided, resumed or overloaded, a healthy cache serves every hit that alh expects."""

from itertools import cycle, islice

import pytest
from aiohttp import web
from msgspec import convert
from msgspec.structs import replace

from alh.model.records import Role, Shard
from alh.probes.caches import Warming
from alh.soak.expected_hits import ExpectedHits
from alh.soak.progress import SoakProgress
from alh.soak.traffic import Traffic, warm_up
from alh.workload.spec import Arrivals, Conversations, Spec
from tests.fake_server import prefix_cache, serving
from tests.load.wiring import fitted, is_traffic
from tests.workload.traces.samples import jsonl, outline

CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100000"} 1\n'
KINDS = pytest.mark.parametrize("kind", ["trace", "conversations"])


def spec_of(kind, folder):
    """One type, and prompts that each go on from one of the last few."""
    rows = [outline(n, [100 * (n % 3) + block for block in range(1 + n // 3)], output=2) for n in range(24)]
    sections = {
        "trace": {"trace": {"path": str(jsonl(folder, rows)), "block_tokens": 512, "loop": False}},
        "conversations": {
            "types": {"count": 1},
            "tokens": {"hot_type": 100, "fresh": 300, "output": 2},
            "conversations": {"turns": 8, "concurrent": 3},
        },
    }
    return convert({"api": "completions", "arrivals": {"clients": 2}, **sections[kind]}, Spec)


def healthy(cache=None, **settings):
    page = CACHE + "vllm:num_requests_running 0\n"
    return serving(
        context=32768, cached_tokens=cache or prefix_cache(prompts=100), metrics=lambda: page, **settings
    )


async def send(fit, client, shard=None, warming=None, lost=lambda _: False):
    """The answers to the shard's part of the first 24 requests, sent one at a time."""
    expected = ExpectedHits(client, fit.plan, 10**6, warming or Warming())
    traffic = Traffic(client, fit.plan, shard or Shard(), SoakProgress(), expected)
    await warm_up(client, fit.plan)
    records = [await expected.send(p, p.write()) for p in islice(traffic._requests, 24) if not lost(p)]
    return [record for record in records if not record.error]


def shortfalls(records):
    return [r.prompt_id for r in records if r.cached_tokens < 0.8 * r.expected_hit_tokens]


def expectations(records):
    return sum(record.expected_hit_tokens > 400 for record in records)


@KINDS
async def test_replicas_that_share_a_type(tmp_path, kind):
    async with healthy() as one, healthy() as two, fitted(one, two, spec=spec_of(kind, tmp_path)) as parts:
        records = await send(*parts)
    assert (shortfalls(records), expectations(records) >= 10) == ([], True)


@KINDS
async def test_a_shard_whose_partner_is_down(tmp_path, kind):
    async with healthy() as server, fitted(server, spec=spec_of(kind, tmp_path)) as parts:
        records = await send(*parts, Shard(1, 2))
    assert (shortfalls(records), expectations(records) >= 5) == ([], True)


@KINDS
async def test_requests_that_were_dropped_or_sent_before_a_restart(tmp_path, kind):
    async with healthy() as server, fitted(server, spec=spec_of(kind, tmp_path)) as parts:
        records = await send(*parts, lost=lambda planned: planned.number < 9)
    assert (shortfalls(records), expectations(records) >= 5) == ([], True)


@KINDS
async def test_requests_that_a_gateway_shed(tmp_path, kind):
    turns = cycle(range(4))

    async def shed(request, _):
        return web.Response(status=429) if is_traffic(request) and next(turns) == 1 else None

    async with healthy(answer=shed) as server, fitted(server, spec=spec_of(kind, tmp_path)) as parts:
        records = await send(*parts)
    assert (len(records), shortfalls(records), expectations(records) >= 5) == (18, [], True)


@KINDS
async def test_a_model_that_first_hits_on_the_third_request(tmp_path, kind):
    async with healthy(prefix_cache(prompts=100, sends=2)) as server:
        async with fitted(server, spec=spec_of(kind, tmp_path)) as parts:
            hasty = await send(*parts)
        server.cached_tokens = prefix_cache(prompts=100, sends=2)
        async with fitted(server, spec=spec_of(kind, tmp_path)) as parts:
            records = await send(*parts, warming=Warming(sends=2))
    assert shortfalls(hasty)
    assert (shortfalls(records), expectations(records) >= 5) == ([], True)


async def test_an_overloaded_open_loop(tmp_path):
    spec = replace(spec_of("conversations", tmp_path), arrivals=Arrivals(rate=3000, max_in_flight=1))
    records = []
    async with healthy() as server, fitted(server, spec=spec, records=records) as (fit, client):
        await warm_up(client, fit.plan)
        traffic = Traffic(
            client, fit.plan, Shard(), SoakProgress(), ExpectedHits(client, fit.plan, 1, Warming())
        )
        await traffic.send(now := client.clock.now(), now + 0.2)
    assert any(record.role is Role.UNSENT for record in records)
    assert shortfalls(record for record in records if record.role is Role.TRAFFIC) == []


async def test_histories_that_a_cache_of_unknown_size_may_have_evicted(tmp_path):
    spec = replace(spec_of("conversations", tmp_path), conversations=Conversations(turns=8, concurrent=6))
    async with serving(cached_tokens=prefix_cache(prompts=3)) as server, fitted(server, spec=spec) as parts:
        records = await send(*parts)
    assert shortfalls(records) == []
    assert all(record.expected_hit_tokens for record in records)


async def test_replicas_are_held_to_the_smallest_cache():
    small = CACHE.replace("100000", "100")
    async with healthy() as one, healthy() as two:
        two.metrics = lambda: small
        async with fitted(one, two) as (fit, _):
            assert fit.survey.cache_tokens == 1600
