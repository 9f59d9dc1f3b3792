"""Checks against servers whose behaviour the embedded engine does not have."""

import asyncio
import signal
from itertools import count, cycle

import pytest

from alh.launch.target import Target
from alh.probes.result import CheckName
from alh.probes.run import ProbeOptions, _probe, probe
from alh.run.tasks import restoring_signals
from tests.fake_server import prefix_cache, serving


def page(prompt_tokens=(0,)):
    """`prompt_tokens` has the counter of each replica that answers in turn."""
    replicas, preemptions = cycle(prompt_tokens), count()
    return lambda: (
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="64"} 1\n'
        f"vllm:prompt_tokens_total {next(replicas)}\nvllm:num_preemptions_total {next(preemptions)}\n"
    )


async def check(name, times=1, workload="skewed-30k", **settings):
    async with serving(**settings) as server:
        options = ProbeOptions(
            target=Target(urls=(server.url,)), checks=(CheckName(name),), workload=workload
        )
        verdicts = [await asyncio.to_thread(probe, options) for _ in range(times)]
    return verdicts[-1].verdict, verdicts[-1].checks[name].message


@pytest.mark.parametrize(
    ("cached_tokens", "verdict", "message"),
    [
        (prefix_cache(), "pass", "a shared prefix of"),
        (None, "inconclusive", "--enable-prompt-tokens-details"),
    ],
)
async def test_prefix_hits_tells_no_hits_from_no_report(cached_tokens, verdict, message):
    outcome, said = await check("prefix-hits", cached_tokens=cached_tokens)
    assert (outcome, message in said) == (verdict, True)


@pytest.mark.parametrize(
    ("metrics", "verdict"),
    [(page(), "regression"), (None, "inconclusive"), (page([70, 90, 80]), "inconclusive")],
    ids=["one server", "a balancer with no metrics", "a balancer that passes them on"],
)
async def test_no_hits_are_a_fault_only_of_one_server(metrics, verdict):
    outcome, said = await check("prefix-hits", cached_tokens=lambda *_: 0, metrics=metrics)
    assert (outcome, "hit 0 / 0 / 0" in said) == (verdict, True)


async def test_cache_rot_never_passes_prompts_that_only_an_earlier_probe_cached():
    outcome, said = await check("cache-rot", times=2, workload=None, cached_tokens=prefix_cache())
    assert (outcome, "name them with --workload" in said) == ("inconclusive", True)


async def test_cache_rot_cannot_check_a_prefix_that_is_not_cached():
    outcome, said = await check("cache-rot", cached_tokens=prefix_cache())
    assert (outcome, "not in the cache" in said) == ("inconclusive", True)


async def test_cache_rot_does_not_pass_a_server_that_ignores_the_salt():
    outcome, said = await check("cache-rot", times=2, cached_tokens=prefix_cache(honours_salt=False))
    assert (outcome, "the server ignores it" in said) == ("inconclusive", True)


async def test_sampling_does_not_judge_a_model_that_cannot_do_the_task():
    outcome, said = await check("sampling")
    assert (outcome, "only 0 of 16 prompts" in said) == ("inconclusive", True)


async def test_preemption_fails_when_only_crowded_requests_change_their_text():
    # Only the requests that overfill the cache carry a salt.
    outcome, said = await check("preemption", metrics=page(), word=lambda body: f" {'cache_salt' in body}")
    assert (outcome, "texts changed under preemption, and 0 in batches" in said) == ("regression", True)


@pytest.mark.parametrize(("then", "verdict"), [("die", "regression"), ("refuse", "inconclusive")])
async def test_preemption_tells_a_crash_from_a_limit(then, verdict):
    outcome, said = await check("preemption", metrics=page(), healthy_requests=13, then=then)
    assert (outcome, "a request failed" in said) == (verdict, False)


async def test_ctrl_c_keeps_the_finished_checks_and_is_no_pass():
    def say(text):
        if text == "checking sampling":
            signal.raise_signal(signal.SIGINT)

    async with serving(cached_tokens=prefix_cache()) as server:
        with restoring_signals():
            verdict = await asyncio.create_task(_probe(ProbeOptions(target=Target(urls=(server.url,))), say))
    assert (verdict.verdict, verdict.checks["prefix-hits"].status) == ("inconclusive", "pass")
    assert verdict.checks["sampling"].message == "the probe was interrupted; run it again"
