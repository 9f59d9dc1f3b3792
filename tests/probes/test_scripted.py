"""Checks against servers whose behaviour the embedded engine does not have."""

import asyncio
from os.path import commonprefix

import pytest

from alh.launch.target import Target
from alh.probes.result import CheckName
from alh.probes.run import ProbeOptions, probe
from tests.fake_server import serving


def cache(honours_salt=True):
    seen = []

    def cached_tokens(body, text):
        salt = body.get("cache_salt") if honours_salt else None
        prefixes = [commonprefix([text, old]) for its, old in seen if its == salt]  # noqa: RUF071
        shared = max(prefixes, key=len, default="")
        seen.append((salt, text))
        del seen[:-20]
        return 2 * shared.count(" ")

    return cached_tokens


async def check(name, times=1, **settings):
    async with serving(**settings) as server:
        options = ProbeOptions(target=Target(url=server.url), checks=(CheckName(name),), workload=None)
        verdicts = [await asyncio.to_thread(probe, options) for _ in range(times)]
    return verdicts[-1].verdict, verdicts[-1].checks[name].message


@pytest.mark.parametrize(
    ("cached_tokens", "verdict", "message"),
    [
        (cache(), "pass", "a shared prefix of"),
        (lambda *_: 0, "regression", "hit 0 / 0 / 0"),
        (None, "inconclusive", "--enable-prompt-tokens-details"),
    ],
)
async def test_prefix_hits_tells_no_hits_from_no_report(cached_tokens, verdict, message):
    outcome, said = await check("prefix-hits", cached_tokens=cached_tokens)
    assert (outcome, message in said) == (verdict, True)


async def test_cache_rot_cannot_check_a_prefix_that_is_not_cached():
    outcome, said = await check("cache-rot", cached_tokens=cache())
    assert (outcome, "not in the cache" in said) == ("inconclusive", True)


async def test_cache_rot_does_not_pass_a_server_that_ignores_the_salt():
    outcome, said = await check("cache-rot", times=2, cached_tokens=cache(honours_salt=False))
    assert (outcome, "the server ignores it" in said) == ("inconclusive", True)


async def test_sampling_does_not_judge_a_model_that_cannot_do_the_task():
    outcome, said = await check("sampling")
    assert (outcome, "only 0 of 16 prompts" in said) == ("inconclusive", True)
