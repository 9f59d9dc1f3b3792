"""Several healthy caches behind one URL are told from one that is broken."""

from itertools import cycle
from random import Random

import pytest

from alh.probes.caches import Warming, measure_warming
from alh.probes.context import ProbeContext
from alh.probes.new_prompts import NewPrompts
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import Status
from tests.fake_server import prefix_cache, serving
from tests.load.wiring import fitted

PAGE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="16"} 1\nvllm:prompt_tokens_total 0\n'


def dead(*_):
    return 0


def in_turn(*caches):
    turns = cycle(caches)
    return lambda *request: next(turns)(*request)


def at_random(*caches):
    rng = Random(1)
    return lambda *request: rng.choice(caches)(*request)


def workers(count):
    return [prefix_cache() for _ in range(count)]


def hybrid():
    """A whole prompt hits at once, and a shared prefix on its third request."""
    whole, shared, seen = prefix_cache(), prefix_cache(sends=2), set()

    def cached_tokens(body, text):
        hits = whole(body, text), shared(body, text)
        is_new = text not in seen
        seen.add(text)
        return hits[is_new]

    return cached_tokens


@pytest.mark.parametrize(
    ("cache", "status"),
    [
        (in_turn(*workers(2)), Status.PASS),
        (in_turn(*workers(7)), Status.PASS),
        (at_random(*workers(8)), Status.PASS),
        (at_random(hybrid(), hybrid(), hybrid()), Status.PASS),
        (dead, Status.FAIL),
        (prefix_cache(sends=2), Status.FAIL),
        (in_turn(dead, *workers(3)), Status.FAIL),
    ],
    ids=["two", "seven", "at random", "hybrids", "dead", "late", "one dead worker"],
)
async def test_misses_pass_only_where_several_healthy_caches_explain_them(cache, status):
    async with serving(cached_tokens=cache, metrics=lambda: PAGE) as server, fitted(server) as parts:
        assert (await PrefixHits(ProbeContext(*parts)).run()).status is status


@pytest.mark.parametrize(
    ("cache", "engines", "warming"),
    [
        (prefix_cache(), 1, Warming()),
        (hybrid(), 1, Warming(2)),
        (in_turn(*workers(2)), 1, Warming(2, has_several_caches=True)),
        (at_random(*workers(4)), 1, Warming(4, has_several_caches=True)),
        (prefix_cache(), 3, Warming(3, has_several_caches=True)),
        (dead, 1, Warming()),
    ],
    ids=["one", "hybrid", "two", "at random", "data parallel", "dead"],
)
async def test_how_many_sends_a_hit_takes(cache, engines, warming):
    page = PAGE + "".join(f'vllm:num_requests_running{{engine="{n}"}} 0\n' for n in range(engines))
    page = page.replace("vllm:prompt_tokens_total 0\n", "")
    async with serving(cached_tokens=cache, metrics=lambda: page) as server, fitted(server) as parts:
        assert await measure_warming(NewPrompts(ProbeContext(*parts))) == warming
