"""In front of the embedded engine."""

import asyncio
import json
import re
import subprocess
from contextlib import contextmanager
from itertools import count

import aiohttp
import openai
import pytest

from alh.alerts.options import Address
from alh.launch.target import Target
from alh.watch.sources.options import ProxyOptions, SentinelOptions
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec
from tests.command import ALH, alh
from tests.conftest import ROOT, launched
from tests.watch.proxy.proxying import column, on_disk
from tests.watch.watching import watching

pytestmark = pytest.mark.slow
BLOCK_TOKENS = 32


@contextmanager
def proxy_command(upstream, folder):
    """Its URL, and a verdict that is filled in after SIGTERM."""
    command, verdict = [*ALH, "watch", "--url", upstream, "--proxy", "0", "--out", folder, "--json"], {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        try:
            yield re.search(r"the proxy is at (\S+),", watch.stderr.readline())[1], verdict
        finally:
            watch.terminate()
            printed, _ = watch.communicate()
    verdict |= json.loads(printed)


@pytest.fixture
def stale_url(tmp_path_factory):
    with launched(Target(faults=("stale-lookahead",)), tmp_path_factory.mktemp("stale")) as url:
        yield url


async def test_stale_lookahead_is_found_in_the_prefix_that_users_read_and_healed(stale_url, tmp_path):
    plan = GeneratedPlan(load_spec("canary"), 0)
    hot, other = (plan.sentinels(index)[0].prefix for index in (0, 1))

    async def ask(prompt, tokens):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        response = await client.post(f"{url}/v1/completions", json=body)
        await response.content.readany()
        return response

    async def overwrite():
        """The hot request moves up a row, and each that takes its old one ends at a block's end."""
        first, long = await ask(other[:50], 900), await ask(hot, 900)
        first.close()
        for blocks in range(6, hot.count(" ") // BLOCK_TOKENS):
            await (await ask(" ".join(other.split(" ")[: blocks * BLOCK_TOKENS - 1]), 2)).read()
        long.close()

    sentinels = SentinelOptions(hot_prefixes=1, heal=True)
    options = {"proxy": ProxyOptions(listen=Address.parse("0")), "sentinels": sentinels, "interval_s": 2}
    async with aiohttp.ClientSession() as client, watching(tmp_path, urls=(stale_url,), **options) as watch:
        url = re.search(r"the proxy is at (\S+),", watch.said)[1]
        for number in count():  # a prefix is taken from a request that comes after it was found to be hot
            await (await ask(hot + other[-300 - number % 300 :], 2)).read()
            if number >= 30 and "kept in memory" in watch.said:
                break
        await watch.until(lambda: len(column(tmp_path, "sweep", "twin")) >= 12, timeout_s=180)
        assert "ALERT" not in watch.said
        await asyncio.wait_for(overwrite(), 180)
        await watch.says("acceptance length came back", timeout_s=180)
    [finding] = watch.verdict.findings
    assert (finding.prompt_type, finding.cache_damaged) == (column(tmp_path, "prompt_type")[29], True)
    assert hot[:40].encode() not in on_disk(tmp_path)


def test_each_types_figures_are_those_of_the_soak_that_sent_the_traffic(engine_url, tmp_path):
    def figures(verdict):
        fields = ("requests", "acceptance_length", "cache_hit_rate")
        return {name: [each[field] for field in fields] for name, each in verdict["types"].items()}

    workload = ("--workload", ROOT / "tests/soak/small.yaml", "--duration", "5s")
    with proxy_command(engine_url, tmp_path / "watch") as (url, seen):
        sent = json.loads(alh("soak", "--url", url, *workload, "--out", tmp_path / "soak", "--json").stdout)
    assert len(figures(sent)) > 1
    assert figures(seen) == figures(sent)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_official_client_gets_what_it_would_get_directly(engine_url, tmp_path):
    prompt = GeneratedPlan(load_spec("canary"), 1).sentinels(59)[0].text
    usage = {"stream": True, "stream_options": {"include_usage": True}}

    def answers(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        chat = {"messages": [{"role": "user", "content": prompt}]}
        for api, text in ((client.completions, {"prompt": prompt}), (client.chat.completions, chat)):
            for fields in ({}, {"stream": True}, {"stream": True}, usage):
                answer = api.create(model="canary", max_tokens=20, temperature=0, **text, **fields)
                parts = answer if fields else [answer]
                yield [part.model_dump(exclude={"id", "created"}, exclude_unset=True) for part in parts]

    list(answers(engine_url))  # so that both find the prompt cached
    with proxy_command(engine_url, tmp_path) as (url, seen):
        assert list(answers(url)) == list(answers(engine_url))
    assert seen["requests"]["ok"] == 8
    assert (
        sum(steps is not None for steps in column(tmp_path, "spec_steps")) == 6
    )  # but each route's first stream
