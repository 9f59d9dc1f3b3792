import asyncio

import pytest
from msgspec.structs import replace

from alh.errors import UsageError
from alh.load.counts import ChunkEstimator
from alh.load.survey import find_model, survey
from alh.load.traffic import send_traffic
from alh.records import Role
from alh.workload.generated import GeneratedPlan
from alh.workload.prompt import Prompt
from alh.workload.spec import Arrivals, load_spec
from tests.fake_server import client_of, serving

PROMPT = Prompt("type\r\n00", 4, " a b c", 10, cacheable_share=0.5, answer=" word" * 4)


def plan_with(**arrivals):
    return GeneratedPlan(replace(load_spec("canary"), arrivals=Arrivals(**arrivals)), seed=1)


@pytest.mark.parametrize("exact", [True, False])
async def test_an_answer_becomes_a_record(exact):
    estimator = None if exact else ChunkEstimator(5)
    async with serving(exact_counts=exact) as server, client_of(server, [], estimator=estimator) as client:
        record = await client.send(PROMPT, Role.TRAFFIC, due_at=12.0)
    assert (record.error, record.due_at, record.prompt_tokens, record.output_tokens) == (None, 12.0, 13, 10)
    assert (record.spec_steps, record.accepted_tokens, record.counts_estimated) == (3, 6, not exact)
    assert record.cached_tokens is None, "a server that never reports hits has not reported a miss"
    assert record.answer_correct
    assert "Authorization" not in server.headers[0]


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ("refuse", "HTTP 503: no capacity for Bearer [secret]"),
        ("die", "error in the stream: EngineCore encountered an issue"),
        ("hang", "timed out"),
    ],
)
async def test_a_failure_is_a_record_too(then, error):
    records, timeout_s = [], 0.05 if then == "hang" else 60
    async with (
        serving(healthy_requests=0, then=then) as server,
        client_of(server, records, "hunter2", timeout_s) as client,
    ):
        await client.send(PROMPT, Role.TRAFFIC)
    assert [(record.error, record.spec_steps) for record in records] == [(error, None)]


async def test_a_survey_finds_tokens_per_word_without_the_templates_share():
    async with serving(key="k") as server, client_of(server, [], "k") as client:
        found = await survey(client.transport, "fake", "chat", " word" * 50)
    assert (found.tokens_per_word, found.speculating, found.gives_exact_counts) == (2, True, True)
    assert (found.version, found.metrics.scrapes[0].error) == (None, "HTTP 404")


@pytest.mark.parametrize(
    ("key", "model", "message"),
    [(None, None, "needs an API key"), ("wrong", None, "refused the API key"), ("k", "other", "it has fake")],
)
async def test_a_wrong_key_or_model_is_named(key, model, message):
    async with serving(key="k") as server, client_of(server, [], key) as client:
        with pytest.raises(UsageError, match=message):
            await find_model(client.transport, model)


async def test_an_open_loop_keeps_sending_to_a_hung_server_up_to_its_bound():
    async with serving(healthy_requests=0) as server, client_of(server, []) as client:
        now = client.clock.now()
        plan = plan_with(rate=100, max_in_flight=5)
        sending = asyncio.create_task(send_traffic(client, plan, now - 1, now + 60))
        await server.wait_for(5)
        while client.unsent < 50:
            await asyncio.sleep(0)
        assert (len(server.bodies), client.transport.in_flight) == (5, 5)
        sending.cancel()


@pytest.mark.parametrize("arrivals", [{"rate": 500}, {"clients": 3}])
async def test_either_loop_sends_the_plans_prompts_and_keeps_when_they_were_due(arrivals):
    records, plan = [], plan_with(**arrivals)
    async with serving() as server, client_of(server, records) as client:
        sending = asyncio.create_task(send_traffic(client, plan, client.clock.now(), client.clock.now() + 60))
        await server.wait_for(30)
        while len(records) < 20:
            await asyncio.sleep(0)
        sending.cancel()
    assert {plan.traffic(record.prompt_id).text for record in records} <= {b["prompt"] for b in server.bodies}
    assert len({record.prompt_id for record in records}) == len(records)
    assert all(record.due_at <= record.timestamp + 0.002 for record in records)
