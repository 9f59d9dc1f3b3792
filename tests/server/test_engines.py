"""Engines other than vLLM. llama.cpp's stream is a real one's; the others follow their engine's protocol."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from alh.errors import UsageError
from alh.model.records import Role
from alh.probes.context import ProbeContext
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import Status
from alh.server.clock import Clock
from alh.server.dialects import Vllm
from alh.server.dialects.sglang import Sglang
from alh.server.discovery import find_model
from alh.server.endpoint import Endpoint, open_session
from alh.server.transport import Transport
from alh.watch.heal import reset_cache
from benchmarks import watch_replicas
from tests.fake_server import event, serving, streaming
from tests.load.wiring import CAPTURES, DONE, FINISH, PROMPT, TOKEN, fitted

USAGE = event(choices=[], usage={"prompt_tokens": 30, "completion_tokens": 50})


async def recorded(**settings):
    async with serving(**settings) as server, fitted(server) as (fit, client):
        return await client.send(PROMPT, Role.TRAFFIC), server, fit


def counts(record):
    return record.spec_steps, record.accepted_tokens, record.acceptance_histogram, record.counts_estimated


@pytest.mark.parametrize(
    "shaped", [lambda details: details, lambda details: [details]], ids=["object", "list"]
)
async def test_sglang_is_asked_for_its_counts(shaped):
    details = {
        "spec_verify_ct": 20,
        "spec_num_correct_drafts": 30,
        "spec_correct_drafts_histogram": [5, 0, 15],
    }

    async def answer(request, body):
        extension = event(choices=[], sglext={"spec_tokens_details": shaped(details)})
        asked = [extension] if body.get("return_spec_tokens_details") else []
        return await streaming(TOKEN, FINISH, *asked, USAGE, DONE)(request, body)

    assert counts((await recorded(answer=answer))[0]) == (20, 30, (5, 0, 15), False)


@pytest.mark.parametrize(
    ("choice", "page", "expected"),
    [
        ({"avg_decoded_tokens_per_iter": 2.5}, "", (20, 30, None)),
        ({"avg_decoded_tokens_per_iter": 1.0}, "", (None, None, None)),
        (
            {"avg_decoded_tokens_per_iter": 1.0},
            'trtllm_spec_decode_drafted_tokens_total{token_position="0"} 9',
            (50, 0, None),
        ),
        (
            {
                "avg_decoded_tokens_per_iter": 2.5,
                "speculative_decoding": {
                    "num_spec_steps": 19,
                    "total_accepted_draft_tokens": 30,
                    "acceptance_histogram": [4, 0, 15],
                },
            },
            "",
            (19, 30, (4, 0, 15)),
        ),
    ],
    ids=["an average", "no speculation", "useless drafts", "exact counts"],
)
async def test_tensorrt_llm_is_read_without_draining_its_metrics(choice, page, expected):
    answer = streaming(TOKEN, event(choices=[{"finish_reason": "length", **choice}]), USAGE, DONE)
    record, server, _ = await recorded(answer=answer, card={"owned_by": "tensorrt_llm"}, metrics=lambda: page)
    assert counts(record) == (*expected, False)
    assert "/prometheus/metrics" in server.paths
    assert "/metrics" not in server.paths


async def test_llama_cpp_gives_its_counts_in_its_timings_and_its_context_in_its_card():
    answer = streaming((CAPTURES / "llama.cpp-completions.sse").read_bytes())
    card = {"owned_by": "llamacpp", "meta": {"n_ctx": 2048}}
    record, server, fit = await recorded(answer=answer, context=None, card=card)
    assert server.headers[-1]["Connection"] == "close"
    assert (*counts(record), record.cached_tokens, record.output_tokens) == (5, 4, None, False, 27, 9)
    assert fit.server.model.max_model_len == 2048


@pytest.mark.parametrize(
    ("refuses", "ignores_eos", "steps"),
    [
        (("return_spec_tokens_details",), True, 3),
        (("ignore_eos",), False, 3),
        (("continuous_usage_stats",), True, None),
        (("ignore_eos", "continuous_usage_stats", "return_spec_tokens_details"), False, None),
    ],
)
async def test_a_strict_server_loses_only_the_fields_that_it_refuses(refuses, ignores_eos, steps):
    record, server, fit = await recorded(refuses=refuses, exact_counts=False)
    assert (record.error, record.output_tokens, record.spec_steps) == (None, 10, steps)
    assert ("ignore_eos" in server.bodies[-1]) is ignores_eos
    assert any("refuses `ignore_eos`" in notice for notice in fit.notices) is not ignores_eos


@pytest.mark.parametrize(("hit", "is_fresh"), [(0, True), (12, False)])
async def test_a_twin_is_no_evidence_on_a_server_that_ignores_its_salt(hit, is_fresh):
    async with serving(cached_tokens=lambda *_: hit) as server, fitted(server) as (_, client):
        twin = await client.send(PROMPT, Role.TWIN, cache_salt="new")
        server.cached_tokens = lambda *_: 12
        assert (await client.send(PROMPT, Role.TWIN, cache_salt="new")).error is None
    assert (twin.error is None, twin.spec_steps is not None) == (is_fresh, is_fresh)


@pytest.mark.parametrize("field", ["max_input_tokens", "context_window"])
async def test_a_gateways_name_for_the_context_is_read(field):
    assert (await recorded(context=None, card={field: 2048}))[2].server.model.max_model_len == 2048


@asynccontextmanager
async def transport_to(*routes):
    async with watch_replicas.serving(routes) as address, open_session() as session:
        yield Transport(session, Endpoint.parse(address), Clock())


async def test_a_server_that_lists_no_models_is_taken_at_the_users_word():
    async with transport_to() as transport:
        assert (await find_model(transport, "mine")).id == "mine"
        with pytest.raises(UsageError, match="give --model"):
            await find_model(transport, None)


SGLANG_PAGE = "sglang:prompt_tokens_total 5\n" + "".join(
    f'sglang:{name}{{dp_rank="{rank}"}} {value}\n'
    for name, value in (("num_running_reqs", 2), ("max_total_num_tokens", 9000))
    for rank in (0, 1)
)


async def test_sglangs_ranks_are_caches_of_one_engine_and_the_advice_is_its_own():
    _, _, fit = await recorded(metrics=lambda: SGLANG_PAGE)
    [scrape] = fit.survey.metrics.scrapes
    assert (scrape.running, fit.survey.caches, fit.survey.cache_tokens) == (4, 2, 9000)
    assert any("--enable-cache-report" in notice for notice in fit.notices)
    assert not any("vLLM" in notice for notice in fit.notices)


async def test_a_dead_cache_fails_on_an_engine_with_no_cache_config():
    settings = {"metrics": lambda: SGLANG_PAGE, "cached_tokens": lambda *_: 0, "context": 1024}
    async with serving(**settings) as server, fitted(server) as parts:
        assert (await PrefixHits(ProbeContext(*parts)).run()).status is Status.FAIL


@pytest.mark.parametrize(
    ("label", "tokens"), [('num_gpu_blocks="400"', 3200), ('kv_cache_size_tokens="99"', 99)]
)
async def test_vllm_counts_the_blocks_of_all_ranks_together_and_the_tokens_of_one(label, tokens):
    page = f'vllm:cache_config_info{{block_size="16",{label}}} 1\n'
    page += "".join(f'vllm:prompt_tokens_total{{engine="{rank}"}} 1\n' for rank in (0, 1))
    assert (await recorded(metrics=lambda: page))[2].survey.cache_tokens == tokens


@pytest.mark.parametrize(
    ("dialect", "external_hits", "refusal", "route"),
    [
        (Vllm(), 0, 500, "/reset_prefix_cache?reset_running_requests=true"),
        (Vllm(), 7, 500, "/reset_prefix_cache?reset_running_requests=true&reset_external=true"),
        (Sglang(), 0, 400, "/flush_cache?timeout=30"),
    ],
)
async def test_a_reset_goes_by_the_engines_route_and_is_tried_again(
    dialect, external_hits, refusal, route, monkeypatch
):
    monkeypatch.setattr("alh.watch.heal._RETRY_S", 0)
    asked = []

    async def reset(request):
        asked.append(request.path_qs)
        done = "Cache flushed." if isinstance(dialect, Sglang) else '{"success": true}'
        return web.Response(status=refusal) if len(asked) == 1 else web.Response(text=done)

    async def metrics(_):
        return web.Response(text=f"vllm:external_prefix_cache_hits_total {external_hits}\n")

    async with transport_to(web.post("/{route}", reset), web.get("/metrics", metrics)) as transport:
        assert await reset_cache(transport, dialect) is None
    assert asked == [route] * 2


@pytest.mark.parametrize(
    ("version", "is_async", "busy_looks", "requeues"),
    [
        ("0.25.0", True, 1000, ["true"]),
        ("0.22.1", False, 1000, ["true"]),
        ("0.22.1", True, 3, ["false"]),
        ("0.22.1", None, 1000, []),
    ],
)
async def test_a_fragile_vllm_is_reset_only_when_idle(version, is_async, busy_looks, requeues, monkeypatch):
    monkeypatch.setattr("alh.watch.heal._RETRY_S", 0)
    asked, running = [], iter([4] * busy_looks)

    async def answer(request):
        route = request.match_info["route"]
        if route == "reset_prefix_cache":
            asked.append(request.query["reset_running_requests"])
        if route == "metrics":
            page = f"vllm:spec_decode_num_drafts_total 1\nvllm:num_requests_running {next(running, 0)}\n"
            return web.Response(text=page)
        config = {"scheduler_config": {"async_scheduling": is_async}}
        return web.json_response({"version": version, "vllm_config": config})

    async with transport_to(web.route("*", "/{route}", answer)) as transport:
        problem = await reset_cache(transport, Vllm())
    assert asked == requeues
    assert ("never idle" in (problem or "")) == (not requeues)
