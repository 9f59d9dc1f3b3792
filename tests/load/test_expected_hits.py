"""However a plan is divided, resumed or overloaded, a healthy cache serves every hit that alh expects."""

from itertools import islice

import pytest
from msgspec import convert
from msgspec.structs import replace

from alh.load.expected_hits import ExpectedHits
from alh.load.progress import Progress
from alh.load.traffic import Traffic, warm_up
from alh.records import Role, Shard
from alh.workload.spec import Arrivals, Spec
from tests.fake_server import prefix_cache, serving
from tests.load.wiring import fitted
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


def healthy(metrics=CACHE + "vllm:num_requests_running 0\n"):
    return serving(context=32768, cached_tokens=prefix_cache(prompts=100), metrics=lambda: metrics)


async def send(fit, client, shard=None, expected=None, lost=lambda _: False):
    """The shard's part of the first 24 requests, one at a time."""
    expected = expected or ExpectedHits(client, fit.plan, cache_tokens=1)
    traffic = Traffic(client, fit.plan, shard or Shard(), Progress(), expected)
    await warm_up(client, fit.plan)
    records = []
    for planned in islice(traffic._requests, 24):
        prompt = expected.write(planned)
        if not lost(planned):
            records.append(await client.send(prompt, Role.TRAFFIC, lane=planned.lane))
    return records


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
@pytest.mark.parametrize("cause", ["drop", "restart"])
async def test_requests_that_the_cache_never_saw(tmp_path, kind, cause):
    async with healthy() as server, fitted(server, spec=spec_of(kind, tmp_path)) as (fit, client):
        expected = ExpectedHits(client, fit.plan, cache_tokens=6000)

        def lost(planned):
            if planned.number < 9:
                expected.forget(planned) if cause == "drop" else expected.forget_all()
            return planned.number < 9

        records = await send(fit, client, expected=expected, lost=lost)
    assert (shortfalls(records), expectations(records) >= 5) == ([], True)


async def test_no_hit_of_a_trace_is_sure_where_the_server_chooses_the_cache(tmp_path):
    ranks = CACHE + "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in (0, 1))
    async with healthy(ranks) as server, fitted(server, spec=spec_of("trace", tmp_path)) as (fit, client):
        assert expectations(await send(fit, client)) == 0
    assert any("hits are not judged" in notice for notice in fit.notices)


async def test_an_overloaded_open_loop(tmp_path):
    spec = replace(spec_of("conversations", tmp_path), arrivals=Arrivals(rate=3000, max_in_flight=1))
    records = []
    async with healthy() as server, fitted(server, spec=spec, records=records) as (fit, client):
        await warm_up(client, fit.plan)
        traffic = Traffic(client, fit.plan, Shard(), Progress(), ExpectedHits(client, fit.plan, 1))
        await traffic.send(now := client.clock.now(), now + 0.2)
    assert any(record.role is Role.UNSENT for record in records)
    assert shortfalls(record for record in records if record.role is Role.TRAFFIC) == []
