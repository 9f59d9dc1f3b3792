from collections import Counter
from itertools import count

import pytest
from aiohttp import web

from alh.model.records import Role
from alh.sentinels import sender as sending
from alh.soak.sentinels import SoakSentinels
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec
from tests.fake_server import client_of, serving
from tests.load.wiring import SMALL
from tests.workload.traces.samples import chat, jsonl, plan_of


async def wants_twins():
    return ["type-03"]


async def baseline_and_close(cache_tokens):
    records = []
    async with serving() as server, client_of(server, records) as client:
        sentinels = SoakSentinels(client, GeneratedPlan(load_spec("canary"), 0), cache_tokens, wants_twins)
        await sentinels.take_baseline()
        await sentinels.close()
    return list(
        zip(records, server.bodies, strict=True)
    ), f"{sentinels.baseline_notes()} {sentinels.cost_note()}"


async def test_a_twin_is_the_same_prompt_under_a_salt_never_used_before():
    sent, _ = await baseline_and_close(cache_tokens=10**6)

    def bodies(role, name, sweep):
        return [body for r, body in sent if (r.role, r.prompt_type, r.sweep) == (role, name, sweep)]

    aged, twins = bodies(Role.SENTINEL, "type-03", 1), bodies(Role.TWIN, "type-03", 1)
    assert len({body["prompt"] for body in aged}) == 12
    assert bodies(Role.SENTINEL, "type-03", 0) == aged * 2
    [salt] = {body.pop("cache_salt") for body in twins}
    assert twins == aged
    assert salt != bodies(Role.TWIN, "type-00", 0)[0]["cache_salt"]


async def test_a_twin_that_would_evict_the_evidence_is_not_sent():
    sent, note = await baseline_and_close(cache_tokens=10_000)
    assert Counter(record.role for record, _ in sent) == {Role.SENTINEL: 55 * 4 + 3 * 5 * 12}
    assert "over 5% of the cache" in note and "Some twins were not sent" in note


async def test_sentinels_and_twins_stay_on_one_data_parallel_engine():
    async with serving() as server, client_of(server, []) as client:
        await SoakSentinels(
            client, GeneratedPlan(load_spec("canary"), 0), 10**6, list, rank=0
        ).take_baseline()
    assert {headers["X-data-parallel-rank"] for headers in server.headers} == {"0"}


async def test_a_refused_prompt_costs_only_its_own_sentinel(tmp_path):
    async def refuse(_, body):
        return web.Response(status=400) if "odd" in body["messages"][0]["content"] else None

    rows = [("odd one", "a"), ("two", "a"), ("three", "a"), ("odd four", "b")]
    plan, records = plan_of(jsonl(tmp_path, [chat(text, category=name) for text, name in rows])), []
    async with serving(answer=refuse) as server, client_of(server, records) as client:
        sentinels = SoakSentinels(client, plan, 10**6, list)
        await sentinels.take_baseline()
    assert {(r.role, r.prompt_id) for r in records if not r.error} == {
        (role, number) for role in (Role.SENTINEL, Role.TWIN) for number in (1, 2)
    }
    [note] = sentinels.baseline_notes()
    assert "1, such as b (prompt refused (HTTP 400))" in note


async def answers_of_a_hot_type(failing, monkeypatch):
    """The sweep and the prompt of each, where these of the sentinels, counted from 0, get a 503."""
    numbers, records = count(), []

    async def fail(request, _):
        is_sentinel = ".sentinel." in request.headers["X-Request-Id"]
        return web.Response(status=503) if is_sentinel and next(numbers) in failing else None

    async def no_twins():
        return []

    monkeypatch.setattr(sending, "_FIRST_PAUSE_S", 0)
    async with serving(answer=fail) as server, client_of(server, records) as client:
        sentinels = SoakSentinels(client, GeneratedPlan(load_spec(str(SMALL)), 0), 10**6, no_twins)
        await sentinels.take_baseline()
        await sentinels._take_late_baselines([], float("inf"))
        await sentinels.close()
    ours = [r for r in records if (r.role, r.prompt_type, r.error) == (Role.SENTINEL, "type-00", None)]
    return [(record.sweep, record.prompt_id) for record in ours]


@pytest.mark.parametrize(
    ("failing", "baseline"),
    [
        ({5}, [0, 1, 2, 3, 0, 1, 2, 3]),
        (range(5, 10), [0, 2, 3, 1]),
        (range(5, 13), [0, 1, 2, 3]),
        ({21}, [0, 1, 2, 3, 0, 1, 2, 3]),
    ],
    ids=["once", "one prompt at every try", "until the traffic", "in the last look"],
)
async def test_a_failed_sentinel_leaves_the_baseline_and_later_readings_whole(failing, baseline, monkeypatch):
    answers = await answers_of_a_hot_type(failing, monkeypatch)
    assert answers == [(0, number) for number in baseline] + [(1, number) for number in range(4)]
