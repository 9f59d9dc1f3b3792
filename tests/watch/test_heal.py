"""`--heal` on the embedded engine, whose cache the mechanism of a real vLLM bug damages under traffic."""

import re

import pytest

from alh.launch.target import Target
from alh.server.endpoint import open_session
from alh.watch.sources.options import SentinelOptions
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec
from tests.conftest import launched
from tests.watch.watching import stored, watching

pytestmark = pytest.mark.slow

WORKLOAD = """
content: canary
api: completions
types: { count: 3, hot: 2 }
tokens: { shared: 130, hot_type: [770, 970], cold_type: [220, 600], fresh: [40, 100], output: 40 }
sentinels: { hot_prompts: 6 }
"""
BLOCK_TOKENS = 32


@pytest.fixture
def url(tmp_path):
    with launched(Target(faults=("stale-lookahead",)), tmp_path) as url:
        yield url


async def damage(url, hot_prompt):
    """The traffic that the bug needs: a prompt that ends with a block joins the batch as a hot one moves up in it."""

    async def send(prompt, max_tokens):
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        return await session.post(f"{url}/v1/completions", json=body, raise_for_status=True)

    async with open_session() as session:
        for blocks in range(5, 25):
            first = await send([300], 500)
            await first.content.readline()
            hot = await send(hot_prompt, 500)
            await hot.content.readline()
            first.close()
            for _ in range(3):
                await (await send([300] * BLOCK_TOKENS * blocks, 2)).read()
            hot.close()


async def test_heal_restores_acceptance_length(url, tmp_path):
    (workload := tmp_path / "workload.yaml").write_text(WORKLOAD)
    folder = tmp_path / "watch"
    options = SentinelOptions(workload=str(workload), heal=True, tokens_per_hour=10**8)
    async with watching(folder, urls=(url,), sentinels=options) as watch:
        await watch.until(lambda: stored(folder, "SELECT 1 FROM requests WHERE sweep > 0"))
    assert watch.verdict.findings == []

    # Between two lives of the watch, so that nothing damages the cache again before it is checked.
    await damage(url, GeneratedPlan(load_spec(str(workload)), seed=0).sentinels(0)[0].text)

    async with watching(folder, urls=(url,), sentinels=options) as watch:
        await watch.says("after alh reset")
    outcome = re.search(r"came back to (\S+) \(damaged (\S+), baseline (\S+)\)", watch.said)
    healed, damaged, baseline = map(float, outcome.groups())
    assert damaged < 0.97 * baseline
    assert healed == pytest.approx(baseline, abs=0.011)
    [finding] = watch.verdict.findings
    assert (finding.prompt_type, finding.cache_damaged) == ("type-00", True)
    assert finding.resolved_at_s
    assert stored(folder, "SELECT count(*) FROM events WHERE kind = 'cache_reset'") == [1]
