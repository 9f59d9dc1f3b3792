"""Mistakes that other load generators have made in public, with streams and requests. Each has a test."""

import asyncio
import json
import zlib
from collections import Counter

import pytest
from aiohttp import web
from msgspec.structs import replace

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Role
from alh.model.verdict import Outcome
from alh.report.panels import overall_panels
from alh.server.access import Access
from alh.soak.scrapes import scrape
from alh.store.run import StoredRun, is_run
from alh.workload.spec import load_spec
from tests.command import ALH, alh
from tests.fake_server import client_of, event, serving
from tests.load.wiring import (
    CAPTURES,
    DONE,
    FINISH,
    PROMPT,
    SMALL,
    TOKEN,
    fitted,
    is_traffic,
    record_of,
    soak_verdict,
)
from tests.report.sample_verdicts import timeline_of, verdict_on
from tests.store.sample_runs import traffic
from tests.waiting import wait_until


@pytest.mark.parametrize(
    "error",
    [
        event(error={"message": "out of memory"}),
        event(object="error", message="out of memory"),
        b'event: error\ndata: {"message": "out of memory"}\n\n',
        b'error: {"message": "out of memory"}\n\n',
    ],
)
@pytest.mark.parametrize("before", [TOKEN, TOKEN + FINISH], ids=["mid-stream", "after the finish"])
async def test_an_error_event_inside_a_200_stream_is_a_failure(before, error):
    record = await record_of(before, error, FINISH, DONE)
    assert (record.error, record.output_tokens) == ("error in the stream: out of memory", None)


async def test_a_real_engine_that_dies_inside_a_200_stream_is_a_failure():
    record = await record_of((CAPTURES / "0.32.0-engine-dies.sse").read_bytes())
    assert record.error.startswith("error in the stream: EngineCore encountered an issue")


async def test_the_exit_code_is_not_0_when_every_request_failed(tmp_path):
    async with serving(healthy_requests=3, then="refuse") as server:
        options = "--url", server.url, "--workload", SMALL, "--duration", "1s", "--rate", 50
        ended = await asyncio.to_thread(alh, "soak", *options, "--out", tmp_path, "--json")
    requests = json.loads(ended.stdout)["requests"]
    assert (ended.returncode, requests["ok"]) == (1, 0)
    assert requests["failed"] == requests["sent"] > 0


async def test_no_request_is_queued_in_the_client_unseen():
    """aiohttp's default pool would hold back all but 100."""
    async with serving(healthy_requests=0) as server, client_of(server, []) as client:
        sending = asyncio.gather(*(client.send(PROMPT, Role.TRAFFIC) for _ in range(150)))
        await server.wait_for(150)
        assert client.in_flight == 150
        sending.cancel()
        await asyncio.wait([sending])


async def test_time_queued_in_the_client_is_part_of_the_reported_latency():
    async with serving() as server, client_of(server, []) as client:
        record = await client.send(PROMPT, Role.TRAFFIC, due_at=client.clock.now() - 30)
    [stored] = traffic(1)
    late = replace(stored, due_at=stored.timestamp - (record.timestamp - record.due_at), ttft_s=record.ttft_s)
    panels = overall_panels(timeline_of([late]), verdict_on(["a"], []))
    [median] = [p.lines[0].series.values for p in panels if p.title == "Time to first token"]
    assert median == pytest.approx(30 + record.ttft_s, rel=0.05)


@pytest.mark.parametrize(("queued_s", "outcome"), [(0, Outcome.PASS), (30, Outcome.INCONCLUSIVE)])
async def test_time_queued_in_the_client_keeps_a_run_from_passing(queued_s, outcome):
    records, detector = [], Detector(Policy(min_requests=5))
    async with serving() as server, client_of(server, records) as client:
        for _ in range(10):
            await client.send(PROMPT, Role.TRAFFIC, due_at=client.clock.now() - queued_s)
    detector.feed(Batch.of(records))
    assert detector.verdict().verdict is outcome


async def test_results_outlive_a_run_that_is_killed(tmp_path):
    def stored():
        return sum(
            int((batch.requests.role == Role.TRAFFIC).sum()) for batch in StoredRun(tmp_path).batches()
        )

    async with serving() as server:
        options = "--url", server.url, "--workload", SMALL, "--hours", "1", "--rate", "50", "--out", tmp_path
        soaking = await asyncio.create_subprocess_exec(*ALH, "soak", *options)
        try:
            await server.wait_for(80)
            seen = await asyncio.to_thread(wait_until, lambda: is_run(tmp_path) and stored())
        finally:
            soaking.kill()
            await soaking.wait()
    assert stored() >= seen > 0


async def test_a_few_requests_that_hang_do_not_keep_the_run_from_ending(tmp_path):
    seen = Counter()

    async def hang_twice(request, _):
        seen["traffic"] += is_traffic(request)
        if is_traffic(request) and seen["traffic"] <= 2:
            await asyncio.Future()

    async with serving(answer=hang_twice) as server:
        verdict = await soak_verdict(tmp_path, server, policy="  stall_s: 1\n")
    assert verdict.requests.ok == seen["traffic"] - 2 > 0
    assert any("2 requests unanswered" in note for note in verdict.notes)


async def test_an_event_that_is_split_across_reads_is_whole():
    record = await record_of(TOKEN[:3], TOKEN[3:20], TOKEN[20:-1], TOKEN[-1:] + FINISH[:9], FINISH[9:])
    assert (record.error, record.text_crc) == (None, zlib.crc32(b"word"))


async def test_a_utf8_character_that_is_split_across_reads_is_whole():
    stream = 'data: {"choices": [{"text": "é世🙂"}]}\n\n'.encode()
    record = await record_of(*(bytes([byte]) for byte in stream), FINISH)
    assert (record.error, record.text_crc) == (None, zlib.crc32("é世🙂".encode()))


async def test_data_needs_no_space_after_its_colon():
    record = await record_of((TOKEN + FINISH + DONE).replace(b"data: ", b"data:"))
    assert (record.error, record.text_crc) == (None, zlib.crc32(b"word"))


async def test_event_lines_and_comments_are_not_data():
    record = await record_of(b": ping\n\nevent: ping\n\nevent: message\nid: 1\n" + TOKEN, FINISH)
    assert (record.error, record.text_crc) == (None, zlib.crc32(b"word"))


@pytest.mark.parametrize(("usage", "tokens"), [({"completion_tokens": 9}, 9), (None, None)])
async def test_chunks_are_not_counted_as_tokens(usage, tokens):
    record = await record_of(TOKEN, TOKEN, FINISH, event(choices=[], usage=usage))
    assert (record.error, record.output_tokens) == (None, tokens)


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
async def test_reasoning_deltas_are_output(names):
    record = await record_of(event(choices=[{"delta": dict.fromkeys(names, "hm")}]), FINISH)
    assert record.text_crc == zlib.crc32(b"hm")
    assert 0 < record.ttft_s <= record.latency_s


@pytest.mark.parametrize(
    ("delta", "is_token"),
    [({"role": "assistant", "content": ""}, False), ({"tool_calls": [{"index": 0}]}, True)],
)
async def test_a_tool_call_is_a_first_token_and_a_role_is_not(delta, is_token):
    assert ((await record_of(event(choices=[{"delta": delta}]), FINISH)).ttft_s is not None) is is_token


async def headers_of_every_call(**target):
    async with serving(metrics=lambda: "") as server, fitted(server, **target) as (_, client):
        await client.send(PROMPT, Role.TRAFFIC)
        await scrape(client, lambda _: None)
    routes = {"/v1/models", "/v1/completions", "/metrics", "/version", "/workers", "/health/liveliness"}
    assert set(server.paths) == routes
    return server.headers


async def test_the_check_that_the_server_is_up_carries_the_key_too(monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "hunter2")
    assert {headers["Authorization"] for headers in await headers_of_every_call()} == {"Bearer hunter2"}


async def test_without_a_key_there_is_no_bearer_none(monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert not any("Authorization" in headers for headers in await headers_of_every_call())


async def test_custom_headers_go_with_every_call():
    sent = await headers_of_every_call(access=Access(headers=("X-Tenant: blue: sky",)))
    assert {headers["X-Tenant"] for headers in sent} == {"blue: sky"}


async def test_acceptance_is_measured_on_language_and_not_on_random_tokens():
    """No draft model can predict random tokens. In language, a word says much about the next."""
    async with serving() as server, fitted(server, spec=load_spec("skewed-30k")) as (fit, client):
        await client.send(next(fit.plan.requests()).write(), Role.TRAFFIC)
    body = server.bodies[-1]
    words = (body.get("prompt") or " ".join(message["content"] for message in body["messages"])).split()
    assert Counter(words).most_common(1)[0][0] == "the"
    in_order, unrelated = (len(set(zip(words, words[gap:], strict=False))) for gap in (1, 101))
    assert in_order < 0.75 * unrelated


async def test_metrics_that_answer_500_leave_the_soak_working(tmp_path):
    async with serving(metrics=lambda: web.Response(status=500)) as server:
        verdict = await soak_verdict(tmp_path, server, policy="")
    assert verdict.requests.ok == verdict.requests.sent > 5
    assert verdict.types["type-00"].acceptance_length == 3
    assert any("could not be read (HTTP 500)" in note for note in verdict.notes)
    assert not [finding for finding in verdict.findings if finding.signal != "output"]
