"""Which of the plan's requests are sent, and when."""

import asyncio
from itertools import islice

import pytest
from msgspec.structs import replace

from alh.errors import UsageError
from alh.model.records import Event, EventKind, Pulse, Role, Shard
from alh.probes.caches import Warming
from alh.soak.expected_hits import ExpectedHits
from alh.soak.progress import SoakProgress
from alh.soak.traffic import Traffic, check_divisible
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import Arrivals, load_spec
from tests.fake_server import client_of, serving
from tests.soak.soaking import SMALL
from tests.waiting import until

LOOPS = pytest.mark.parametrize("arrivals", [{"rate": 500}, {"clients": 5}], ids=["open", "closed"])


class FinitePlan(GeneratedPlan):
    def requests(self, route=None):
        return islice(super().requests(), 60)


def plan_with(kind=FinitePlan, **arrivals):
    return kind(replace(load_spec(str(SMALL)), arrivals=Arrivals(**arrivals)), seed=1)


async def send(client, plan, shard=None, progress=None, duration_s=600):
    progress = progress or SoakProgress()
    traffic = Traffic(client, plan, shard or Shard(), progress, ExpectedHits(client, plan, 10**6, Warming()))
    await traffic.skip_what_was_sent()
    starts_at = client.clock.now() - progress.traffic_s
    await traffic.send(starts_at, starts_at + duration_s)
    return traffic


@LOOPS
async def test_a_finite_plan_is_sent_once_and_ends_the_traffic_early(arrivals):
    records, plan = [], plan_with(**arrivals)
    async with serving() as server, client_of(server, records) as client:
        assert (await send(client, plan)).ran_out
    assert sorted(body["prompt"] for body in server.bodies) == sorted(p.write().text for p in plan.requests())
    assert sorted(record.prompt_id for record in records) == list(range(60))
    assert all(record.due_at <= record.timestamp + 0.002 for record in records)


@pytest.mark.parametrize(
    ("arrivals", "shares"), [({"rate": 500}, [15, 15, 15, 15]), ({"clients": 5}, [24, 12, 12, 12])]
)
async def test_shards_divide_the_plan_between_them(arrivals, shares):
    slices = [[] for _ in shares]
    async with serving() as server:
        for index, records in enumerate(slices):
            async with client_of(server, records) as client:
                await send(client, plan_with(**arrivals), Shard(index, 4))
    assert list(map(len, slices)) == shares
    assert sorted(record.prompt_id for records in slices for record in records) == list(range(60))


def test_a_shard_with_no_client_is_refused():
    with pytest.raises(UsageError, match="4 shards cannot share 3 clients"):
        check_divisible(plan_with(clients=3).spec, Shard(0, 4))


@pytest.mark.parametrize(("shard", "bound"), [(Shard(), 6), (Shard(1, 2), 3)])
async def test_an_open_loop_keeps_to_its_bound_and_records_what_it_drops(shard, bound):
    records, plan = [], plan_with(GeneratedPlan, rate=1000, max_in_flight=6)
    async with serving(healthy_requests=0) as server, client_of(server, records) as client:
        sending = asyncio.create_task(send(client, plan, shard))
        await server.wait_for(bound)
        await until(lambda: len(records) >= 50)
        assert (len(server.bodies), client.in_flight) == (bound, bound)
        sending.cancel()
    assert {record.role for record in records} == {Role.UNSENT}


@LOOPS
async def test_what_was_in_flight_is_sent_again_even_with_no_time_left(arrivals):
    records, progress, plan = [], SoakProgress(), plan_with(**arrivals)
    progress.take(Event(observed_at=0, kind=EventKind.TRAFFIC_STARTED))
    progress.take(Pulse(observed_at=100, in_flight=4, silent_s=0))
    for number in set(range(58)) - {3, 41}:
        progress.settle(number)
    async with serving() as server, client_of(server, records) as client:
        await send(client, plan, progress=progress, duration_s=100)
    assert sorted(record.prompt_id for record in records) == [3, 41, 58, 59]


def test_the_plans_time_stands_still_while_nothing_runs():
    progress = SoakProgress()
    for at, kind in [
        (5, None),
        (10, EventKind.TRAFFIC_STARTED),
        (13, None),  # and then a kill
        (500, EventKind.RESUMED),
        (501, None),
        (510, EventKind.TRAFFIC_STARTED),
        (514, EventKind.ENGINE_EXITED),
        (600, None),
    ]:
        progress.take(
            Event(observed_at=at, kind=kind) if kind else Pulse(observed_at=at, in_flight=0, silent_s=0)
        )
    assert (progress.traffic_s, progress.crashes, progress.finished) == (7, 1, False)
