import pytest

from alh.errors import UsageError
from alh.load.counts import ChunkEstimator
from alh.model.records import Role
from alh.server.discovery import find_model
from alh.server.survey import survey
from alh.workload.prompt import Prompt
from tests.fake_server import client_of, serving

PROMPT = Prompt("type\r\n00", 4, " a b c", 10, cacheable_share=0.5, answer=" word" * 4)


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
    ("then", "error"), [("refuse", "HTTP 503: no capacity for Bearer [secret]"), ("hang", "timed out")]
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
