"""The embedded engine and real vLLM give the same tokens and accept the same drafts in every step."""

import aiohttp
import pytest

from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec

pytestmark = pytest.mark.vllm

PROMPTS = 100


async def observe(session, url, prompt):
    body = {
        "prompt": prompt.text,
        "max_tokens": prompt.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "cache_salt": "agreement",  # other tests share these servers
    }
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        answer = await response.json()
    (choice,), counts = answer["choices"], answer["metrics"]["speculative_decoding"]
    return {
        "prompt": choice["prompt_token_ids"],
        "tokens": choice["token_ids"],
        "text": choice["text"],
        "cached_tokens": answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        "drafted": counts["per_step_drafted"],
        "accepted": counts["per_step_accepted"],
    }


async def test_tokens_hits_and_accept_counts_agree(engine_url, vllm_url):
    plan = GeneratedPlan(load_spec("canary"), seed=0)
    async with aiohttp.ClientSession() as session:
        ours = [await observe(session, engine_url, plan.traffic(number)) for number in range(PROMPTS)]
        theirs = [await observe(session, vllm_url, plan.traffic(number)) for number in range(PROMPTS)]
    assert ours == theirs
    assert sum(seen["cached_tokens"] > 0 for seen in ours) > PROMPTS / 2
    assert {count for seen in ours for count in seen["accepted"]} == set(range(6))
