"""How many caches answer at one URL, and how many sends they take before a prefix hits.

Behind a load balancer a prompt misses once on each worker, and from then on always hits. A broken cache goes on
missing. One that is late looks like workers that take turns, but never hits a prompt on its second send.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, repeat
from random import Random

from alh.probes.new_prompts import ENOUGH, SHORT_TOKENS, NewPrompts
from alh.probes.result import CannotCheckError

MOST_CACHES = 64
_HYBRID_SENDS = 2
_STEADY_HITS = 12  # in a row, and one more for each miss, since more caches take longer to meet
_SHUFFLES = 12  # each brings one prompt back to its cache, on average
_SENDS_PER_CACHE = 5  # picked at random, a cache has then met the prefix 99 times in 100


@dataclass(frozen=True)
class Warming:
    """How many answers it takes before a prefix hits."""

    sends: int = 1  # 2 on a hybrid model; with several caches, enough for each if they took turns
    has_several_caches: bool = False

    @property
    def sure_sends(self) -> int:
        return self.sends * (_SENDS_PER_CACHE if self.has_several_caches else 1)


async def count_healthy_caches(prompts: NewPrompts) -> int | None:
    """None unless there are several, and each hits as one cache should."""
    caches = await _misses_of_a_prompt(prompts)
    if caches is None or caches < 2 or not await _hits_a_second_send(prompts, caches):
        return None
    return caches if await _misses_of_a_prefix(prompts) else None


async def measure_warming(prompts: NewPrompts) -> Warming:
    """Misses that never end excuse nothing. Caches that the metrics show count even if no send here met them."""
    survey, server = prompts.context.fit.survey, prompts.context.fit.server
    caches = survey.caches * max(1, math.ceil(len(server.workers) / len(server.replicas)))
    sends = 1
    is_measurable = survey.reports_cached_tokens or survey.metrics.scrapes[0].cache_hit_tokens is not None
    with suppress(CannotCheckError):
        if survey.caching and is_measurable and (sends := await _misses_of_a_prefix(prompts) or 1) > 1:
            is_hybrid = sends == _HYBRID_SENDS and await _misses_of_a_prompt(prompts) == 1
            if not is_hybrid:
                return Warming(max(sends, caches), has_several_caches=True)
    return Warming(sends * caches, has_several_caches=caches > 1)


async def _misses_of_a_prompt(prompts: NewPrompts) -> int | None:
    tokens = prompts.length(SHORT_TOKENS)
    return await _misses(prompts, repeat(prompts.text(tokens)), tokens, MOST_CACHES)


async def _misses_of_a_prefix(prompts: NewPrompts) -> int | None:
    """A tail of over a block, since a hybrid model does keep the state at a prompt's last boundary."""
    tail_tokens = 3 * prompts.block_tokens // 2
    prefix = prompts.text(tokens := prompts.length(SHORT_TOKENS) - tail_tokens)
    texts = (prefix + prompts.text(tail_tokens) for _ in count())
    return await _misses(prompts, texts, tokens, _HYBRID_SENDS * MOST_CACHES)


async def _misses(prompts: NewPrompts, texts: Iterable[str], shared_tokens: int, most: int) -> int | None:
    """Until the hits are steady; None if they never are."""
    if prompts.allowed(shared_tokens) <= 0:
        return None
    misses = hits_in_a_row = 0
    for text in texts:
        if await _hits(prompts, text, shared_tokens):
            hits_in_a_row += 1
        else:
            misses, hits_in_a_row = misses + 1, 0
        if misses > most or hits_in_a_row >= _STEADY_HITS + misses:
            break
    return misses if misses <= most else None


async def _hits_a_second_send(prompts: NewPrompts, caches: int) -> bool:
    """In another order, or workers that take turns might never get the same prompt twice."""
    tokens, rng = prompts.length(SHORT_TOKENS), Random()
    for _ in range(_SHUFFLES):
        texts = [prompts.text(tokens) for _ in range(caches + 1)]
        for text in texts:
            await _hits(prompts, text, tokens)
        for text in rng.sample(texts, len(texts)):
            if await _hits(prompts, text, tokens):
                return True
    return False


async def _hits(prompts: NewPrompts, text: str, shared_tokens: int) -> bool:
    _, [hit] = await prompts.send([text])
    return hit >= ENOUGH * prompts.allowed(shared_tokens)
