"""What a watch reads from real vLLM, by the plugin's log and by its metrics, against what the harness saw."""

import asyncio
import json
from pathlib import Path

import pytest

from alh.server.clock import Clock
from alh.server.dialects import Vllm
from alh.server.discovery import find_model
from alh.server.endpoint import Endpoint, open_session
from alh.server.survey import complete, trial_request
from alh.server.transport import Transport
from alh.watch.heal import reset_cache
from alh.watch.sources.options import SentinelOptions
from tests.command import ALH
from tests.watch.watching import stored, verdict_of, watching

pytestmark = pytest.mark.vllm

SMALL = Path(__file__).parents[1] / "soak/small.yaml"


async def test_the_plugins_log_gives_the_harnesss_own_figures(vllm_url, vllm_request_log, tmp_path):
    vllm_request_log.write_text("")  # other tests share the server
    arguments = (
        "--url",
        vllm_url,
        "--workload",
        SMALL,
        "--duration",
        "6s",
        "--out",
        tmp_path / "soak",
        "--json",
    )
    async with watching(tmp_path / "watch", 0.5, log=vllm_request_log):
        soak = await asyncio.create_subprocess_exec(*ALH, "soak", *arguments, stdout=asyncio.subprocess.PIPE)
        own = json.loads((await soak.communicate())[0])["types"]
    seen = (await verdict_of(tmp_path / "watch", log=vllm_request_log)).types
    assert sum(summary["requests"] for summary in own.values()) >= 10
    for name, summary in own.items():
        assert seen[name].requests == summary["requests"]
        assert seen[name].acceptance_length == pytest.approx(summary["acceptance_length"], rel=1e-9)
        assert seen[name].cache_hit_rate == pytest.approx(summary["cache_hit_rate"], rel=1e-9)


async def test_its_counters_rise_by_what_the_sentinels_were_told(vllm_url, tmp_path):
    async def counted():
        async with watching(tmp_path / "counters", urls=(vllm_url,)) as watch:
            earlier = len(stored(tmp_path / "counters", "SELECT 1 FROM scrapes"))
            idle = f"SELECT accepted_tokens FROM scrapes WHERE rowid > {earlier} AND running = 0"
            await watch.until(lambda: stored(tmp_path / "counters", idle))
        return stored(tmp_path / "counters", idle)[-1]

    before = await counted()
    options = SentinelOptions(workload=str(SMALL), seed=6)
    async with watching(tmp_path, 3600, urls=(vllm_url,), sentinels=options) as watch:
        await watch.until(lambda: len(stored(tmp_path, "SELECT 1 FROM requests WHERE role = 'twin'")) == 8)
    told = sum(stored(tmp_path, "SELECT accepted_tokens FROM requests"))
    assert watch.verdict.findings == []
    assert told > 100
    assert await counted() - before == pytest.approx(told, abs=32), "the survey makes 16 tokens twice"


async def test_heals_reset_empties_the_cache_of_a_busy_server(vllm_url):
    async with open_session() as session:
        transport = Transport(session, Endpoint.parse(vllm_url), Clock())
        model = (await find_model(transport, None)).id
        request = trial_request(model, "completions", "heal me " * 50, 1)
        await complete(transport, request)
        assert (await complete(transport, request)).cached_tokens
        body = {"prompt": "busy", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        async with session.post(f"{vllm_url}/v1/completions", json=body) as running:
            await running.content.readline()
            assert await reset_cache(transport, Vllm()) is None
        assert not (await complete(transport, request)).cached_tokens
