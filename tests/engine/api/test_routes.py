import asyncio
import json
import math
import threading
from contextlib import asynccontextmanager
from io import BytesIO
from random import Random

import pytest
from aiohttp.test_utils import TestClient, TestServer

from alh.canary.documents import RARE_SHARE, Corpus
from alh.engine.api.routes import MAX_BODY_BYTES
from alh.engine.server import connect
from alh.server.metrics import parse_metrics
from tests.engine.offline import engine_with, token_ids

CORPUS = Corpus(0, 24, [130], RARE_SHARE)
QUESTION, ANSWER = CORPUS.document(0, Random(0), 0).ask(Random(0), 16)
PROMPT = CORPUS.prefix(0) + QUESTION
GREEDY = {"model": "canary", "temperature": 0, "max_tokens": 16}
COMPLETION = ("/v1/completions", GREEDY | {"prompt": PROMPT})
CHAT = ("/v1/chat/completions", GREEDY | {"messages": [{"role": "user", "content": PROMPT}]})
EVERYTHING = {
    "stream": True,
    "return_token_ids": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


@asynccontextmanager
async def serving(engine):
    loop, app = connect(engine, "canary")
    stepping = asyncio.create_task(loop.run())
    async with TestClient(TestServer(app)) as client:
        yield client
    stepping.cancel()
    await asyncio.gather(stepping, return_exceptions=True)


@pytest.fixture
async def client():
    async with serving(engine_with(kv_blocks=64, max_model_len=512)) as client:
        yield client


async def post(client, path, body, **fields):
    response = await client.post(path, json=body | fields)
    assert response.status == 200, await response.text()
    if not fields.get("stream"):
        return await response.json()
    *events, done, rest = (await response.text()).split("\n\n")
    assert (done, rest, response.content_type) == ("data: [DONE]", "", "text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in events]


async def scrape(client):
    return parse_metrics(await (await client.get("/metrics")).text(), 0)


async def test_a_completion_takes_text_or_token_ids(client):
    first = await post(client, *COMPLETION)
    second = await post(client, *COMPLETION, prompt=token_ids(PROMPT), return_token_ids=True)
    assert first["object"] == "text_completion"
    assert first["choices"][0]["text"] == second["choices"][0]["text"] == ANSWER
    assert second["choices"][0]["token_ids"] == token_ids(ANSWER)
    assert second["usage"] == {
        "prompt_tokens": 133,
        "total_tokens": 149,
        "completion_tokens": 16,
        "prompt_tokens_details": {"cached_tokens": 96},
    }


async def test_a_stream_has_a_chunk_for_each_step_and_then_the_counts(client):
    *chunks, last = await post(client, *COMPLETION, **EVERYTHING)
    choices = [chunk["choices"][0] for chunk in chunks]
    counts = last["metrics"]["speculative_decoding"]
    accepted = counts["per_step_accepted"]
    assert "".join(choice["text"] for choice in choices) == ANSWER
    assert [choice["finish_reason"] for choice in choices] == [None] * len(accepted) + ["length"]
    assert [choice["prompt_token_ids"] for choice in choices[:2]] == [token_ids(PROMPT), None]
    assert [len(choice["token_ids"]) for choice in choices[:-1]] == [
        1,
        *(count + 1 for count in accepted[:-1]),
    ]
    assert [chunks[index]["usage"]["completion_tokens"] for index in (0, -1)] == [1, 16]
    assert last["choices"] == []
    assert counts == {
        "mean_acceptance_length": 1 + sum(accepted) / len(accepted),
        "draft_acceptance_rate": sum(accepted) / (5 * len(accepted)),
        "acceptance_histogram": [accepted.count(count) for count in range(6)],
        "num_spec_steps": len(accepted),
        "num_accepted_draft_tokens": sum(accepted),
        "num_draft_tokens": 5 * len(accepted),
        "num_spec_tokens": 5,
        "per_step_accepted": accepted,
        "per_step_drafted": [5] * len(accepted),
    }


async def test_chat_opens_with_an_empty_chunk(client):
    chunks = await post(client, *CHAT, stream=True)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0] == {"role": "assistant", "content": ""}
    assert "".join(delta["content"] for delta in deltas) == ANSWER
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert not any("usage" in chunk for chunk in chunks)
    parts = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
    whole = await post(client, *CHAT, messages=parts)
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": ANSWER}


async def test_several_prompts_and_choices(client):
    whole = await post(client, *COMPLETION, prompt=[PROMPT, PROMPT], n=2)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate([ANSWER] * 4))
    assert whole["usage"]["total_tokens"] == 2 * 133 + 4 * 16 and "metrics" not in whole


async def test_a_stop_text_is_cut_from_the_stream_even_across_tokens(client):
    stop = ANSWER[14:30]
    choices = [chunk["choices"][0] for chunk in await post(client, *COMPLETION, stream=True, stop=stop)]
    assert "".join(choice["text"] for choice in choices) == ANSWER[:14]
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", stop)


async def test_per_request_counts_add_up_to_the_metrics(client):
    await post(client, *COMPLETION)
    (before,) = (await scrape(client)).scrapes
    answers = await asyncio.gather(
        *(
            post(client, *COMPLETION, max_tokens=1 + 4 * index, cache_salt="ab"[: index % 3] or None)
            for index in range(6)
        )
    )
    reading = await scrape(client)
    rows = [
        answer["usage"] | answer["usage"]["prompt_tokens_details"] | answer["metrics"]["speculative_decoding"]
        for answer in answers
    ]
    for counter, field in {
        "spec_steps": "num_spec_steps",
        "draft_tokens": "num_draft_tokens",
        "accepted_tokens": "num_accepted_draft_tokens",
        "cache_queried_tokens": "prompt_tokens",
        "cache_hit_tokens": "cached_tokens",
        "prompt_tokens": "prompt_tokens",
        "output_tokens": "completion_tokens",
    }.items():
        assert (
            getattr(reading.scrapes[0], counter) - getattr(before, counter)
            == sum(row[field] for row in rows)
            > 0
        )
    (after,) = reading.scrapes
    assert (after.finished_requests, after.ttft_count, after.running, after.kv_cache_usage) == (7, 7, 0, 0)
    assert reading.draft_tokens == 5
    assert reading.cache_config.items() >= {"block_size": "32", "num_gpu_blocks": "64"}.items()


async def test_the_small_routes(client):
    (model,) = (await (await client.get("/v1/models")).json())["data"]
    assert (model["id"], model["max_model_len"]) == ("canary", 512)
    assert (await client.get("/health")).status == 200
    assert (await (await client.get("/version")).json())["version"].startswith("alh-")
    assert (await post(client, "/tokenize", {"prompt": QUESTION}))["tokens"] == token_ids(QUESTION)
    named = await client.post(COMPLETION[0], json=COMPLETION[1], headers={"X-Request-Id": "mine"})
    assert (await named.json())["id"] == "cmpl-mine"
    assert await post(client, "/reset_prefix_cache", {}) == {"success": True}
    assert (await post(client, *COMPLETION))["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


async def test_bad_requests_get_vllms_error_shape(client):
    for fields, status, param, words in [
        ({"model": "nope"}, 404, "model", "`nope` does not exist"),
        ({"prompt": ""}, 400, "prompt", "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt", "mixes"),
        ({"prompt": [1, 9999999]}, 400, None, "9999999 is out of vocabulary"),
        ({"prompt": [-1]}, 400, None, "-1 is out of vocabulary"),
        ({"prompt": [1] * 512}, 400, "input_tokens", "maximum context length is 512"),
        ({"prompt": "a" * 100_000}, 400, "input_tokens", "maximum context length is 512"),
        ({"prompt": "\ud800"}, 400, None, "Invalid request body"),
        ({"max_tokens": 0}, 400, None, "max_tokens"),
        ({"temperature": -1}, 400, None, "temperature"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options", "`stream`"),
        ({"seed": 10**4300 - 1, "n": 2, "temperature": 1}, 400, None, "seed"),
        ({"stop_token_ids": list(range(1025))}, 400, None, "stop_token_ids"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty", "does not support"),
        ({"logprobs": 21}, 400, None, "logprobs"),
        ({"include_stop_str_in_output": True}, 400, "include_stop_str_in_output", "does not support"),
    ]:
        response = await client.post(COMPLETION[0], json=COMPLETION[1] | fields)
        error = (await response.json())["error"]
        kind = "NotFoundError" if status == 404 else "BadRequestError"
        assert (response.status, error["code"], error["type"], error["param"]) == (
            status,
            status,
            kind,
            param,
        )
        assert words in error["message"]
    for body, status in [(b"{", 400), (b"[]", 400), (b" " * (MAX_BODY_BYTES + 1), 413)]:
        assert (await (await client.post(COMPLETION[0], data=BytesIO(body))).json())["error"][
            "code"
        ] == status
    harmless = {"presence_penalty": 0.0, "logprobs": False, "user": "me", "seed": 2**63 - 1}
    assert (await post(client, *COMPLETION, **harmless))["choices"][0]["text"] == ANSWER


async def test_hanging_up_aborts_the_request():
    engine = engine_with()
    async with serving(engine) as client:
        response = await client.post(COMPLETION[0], json=COMPLETION[1] | {"stream": True, "max_tokens": 3000})
        await response.content.readline()
        (request,) = engine.scheduler.running
        response.close()
        while (await scrape(client)).scrapes[0].running:
            pass
    assert request.finish_reason == "abort" and engine.scheduler.cache.usage == 0


async def test_a_busy_server_resets_its_cache_only_when_told_to_preempt(client):
    response = await client.post(COMPLETION[0], json=COMPLETION[1] | {"stream": True, "max_tokens": 370})
    await response.content.readline()
    assert await post(client, "/reset_prefix_cache", {}) == {"success": False}
    assert await post(client, "/reset_prefix_cache?reset_running_requests=true", {}) == {"success": True}
    assert (await scrape(client)).scrapes[0].preemptions == 1


async def test_a_dead_engine_fails_open_streams_and_later_requests():
    engine, broken = engine_with(), threading.Event()
    execute = engine.runner.execute
    engine.runner.execute = lambda chunks: 1 / 0 if broken.is_set() else execute(chunks)
    async with serving(engine) as client:
        response = await client.post(COMPLETION[0], json=COMPLETION[1] | {"stream": True, "max_tokens": 3000})
        await response.content.readline()
        broken.set()
        *_, failure, done = (await response.text()).strip().split("\n\n")
        assert json.loads(failure.removeprefix("data: "))["error"]["type"] == "InternalServerError"
        assert done == "data: [DONE]"
        assert (await client.post(COMPLETION[0], json=COMPLETION[1])).status == 500
        assert (await client.get("/health")).status == 503


async def test_logprobs_come_with_each_token_and_do_not_depend_on_the_steps(client):
    whole = (await post(client, *COMPLETION, logprobs=2))["choices"][0]["logprobs"]
    assert "".join(whole["tokens"]) == ANSWER
    assert whole["text_offset"] == [len("".join(whole["tokens"][:at])) for at in range(16)]
    for token, logprob, top in zip(
        whole["tokens"], whole["token_logprobs"], whole["top_logprobs"], strict=True
    ):
        assert len(top) == 2 and top[token] == logprob == max(top.values())
        assert 0.5 < sum(map(math.exp, top.values())) < 1.001
    # One token a request has no draft beside it.
    for at in (0, 5, 15):
        prompt = PROMPT + "".join(whole["tokens"][:at])
        alone = await post(client, *COMPLETION, prompt=prompt, max_tokens=1, logprobs=2)
        assert alone["choices"][0]["logprobs"]["top_logprobs"] == [
            pytest.approx(whole["top_logprobs"][at], abs=1e-3)
        ]


async def test_a_chat_streams_the_logprobs_of_each_step(client):
    _, *chunks, _ = await post(client, *CHAT, **EVERYTHING, logprobs=True, top_logprobs=3)
    for [choice] in (chunk["choices"] for chunk in chunks):
        entries = choice["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == choice["delta"]["content"]
        assert all(
            len(e["top_logprobs"]) == 3 and e["top_logprobs"][0]["token"] == e["token"] for e in entries
        )
    assert (await client.post(CHAT[0], json=CHAT[1] | {"top_logprobs": 3})).status == 400
