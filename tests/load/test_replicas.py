import asyncio
from collections import defaultdict

import pytest
from msgspec.structs import replace

from alh.errors import NotReadyError, UsageError
from alh.load.client import place_types
from alh.model.records import Event, Role
from alh.model.verdict import Signal
from alh.soak.scrapes import scrape
from alh.workload.spec import load_spec
from tests.fake_server import prefix_cache, serving
from tests.load.wiring import SMALL, fitted, is_traffic, soak_verdict


def roles_by_type(server):
    found = defaultdict(set)
    for headers in server.headers:
        if request_id := headers.get("X-Request-Id"):
            _, role, name, _ = request_id.split(".")
            if name:  # the survey's requests have no type
                found[bytes.fromhex(name).decode()].add(role)
    return found


def test_types_are_balanced_by_their_shares():
    assert place_types({"a": 0.1, "b": 0.5, "c": 0.3, "d": 0.1}, 2) == {
        "b": (0,),
        "c": (1,),
        "a": (1,),
        "d": (1,),
    }


def test_spare_replicas_go_to_the_heaviest_types_that_have_traffic():
    assert place_types({"a": 0.6, "b": 0.4, "c": 0.0}, 4) == {"a": (0, 2), "b": (1, 3), "c": (2,)}


async def test_a_types_requests_of_every_role_stay_on_one_replica(tmp_path):
    async with serving() as one, serving() as two:
        await soak_verdict(tmp_path, one, two)
    first, second = roles_by_type(one), roles_by_type(two)
    del first["(known answers)"], first["prefix-hits"], second["prefix-hits"]
    assert (sorted(first), sorted(second)) == (["type-00", "type-01"], ["type-02", "type-03"])
    assert second["type-02"] >= {"warmup", "sentinel", "traffic"} <= first["type-00"]


async def test_every_replica_gets_load_from_a_single_type_and_from_every_shard():
    spec = load_spec(str(SMALL))
    spec = replace(spec, types=replace(spec.types, count=1, hot=1))
    async with serving() as one, serving() as two, fitted(one, two, spec=spec) as (fit, client):
        await client.send(next(fit.plan.warmups()), Role.WARMUP)
        await client.send(fit.plan.sentinels(0)[0], Role.SENTINEL)
        records = [await client.send(fit.plan.traffic(number), Role.TRAFFIC) for number in range(0, 80, 4)]
    assert roles_by_type(one) == {"type-00": {"warmup", "sentinel", "traffic"}}
    assert roles_by_type(two) == {"type-00": {"warmup", "traffic"}}
    assert all(record.cacheable_tokens for record in records)


async def test_a_cache_that_never_hits_is_found_on_any_replica(tmp_path):
    def page():
        return 'vllm:cache_config_info{block_size="16"} 1\nvllm:prompt_tokens_total 0\n'

    async with (
        serving(metrics=page, cached_tokens=prefix_cache()) as healthy,
        serving(metrics=page, cached_tokens=lambda *_: 0) as broken,
    ):
        verdict = await soak_verdict(tmp_path, healthy, broken)
    [finding] = verdict.findings
    assert f"at {broken.url.removeprefix('http://')} misses" in finding.message
    assert verdict.requests.sent == 0


async def test_a_hung_replica_is_a_stall_though_another_answers(tmp_path):
    async def hang(request, _):
        if is_traffic(request):
            await asyncio.Future()

    async with serving() as healthy, serving(answer=hang) as hung:
        verdict = await soak_verdict(tmp_path, healthy, hung, policy="  stall_s: 1\n", duration_s=2.5)
    [stall] = [finding for finding in verdict.findings if finding.signal is Signal.STALL]
    assert hung.url.removeprefix("http://") in stall.message
    assert verdict.requests.ok > 50


async def test_a_dead_replica_is_named_by_its_requests_and_once_by_its_scrapes():
    records = []
    async with (
        serving(metrics=lambda: "vllm:num_requests_running 0") as healthy,
        serving(healthy_requests=3, then="refuse") as dead,
        fitted(healthy, dead) as (fit, client),
    ):
        errors = [(await client.send(fit.plan.sentinels(index)[0], Role.TRAFFIC)).error for index in (0, 2)]
        for _ in range(2):
            await scrape(client, records.append)
    assert errors == [None, f"HTTP 503: no capacity for None (at {dead.url.removeprefix('http://')})"]
    notices = [record.message for record in records if isinstance(record, Event)]
    assert notices == [f"{dead.url}/metrics could not be read (HTTP 404)."]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"card": {"id": "other"}}, "does not serve 'fake'"),
        ({"exact_counts": False}, "only one of .* gives counts of accepted tokens"),
        ({"cached_tokens": lambda *_: 0}, "only one of .* reports cached tokens"),
    ],
)
async def test_replicas_that_are_not_alike_are_refused(settings, message):
    async with serving() as one, serving(**settings) as two:
        with pytest.raises(UsageError, match=message):
            await fitted(one, two).__aenter__()


async def test_a_replica_that_is_given_twice_or_fails_from_the_start_is_named():
    async with serving() as one, serving(healthy_requests=0, then="refuse") as two:
        with pytest.raises(UsageError, match=f"--url {one.url} is given twice"):
            await fitted(one, one).__aenter__()
        with pytest.raises(NotReadyError, match=two.url):
            await fitted(one, two).__aenter__()
