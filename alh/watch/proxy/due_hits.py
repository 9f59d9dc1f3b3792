"""Estimates how many of a request's tokens should hit the cache, with no tokenizer and no knowledge of its blocks."""

import math

from alh.watch.proxy.prompt_types import Prefix

_STILL_CACHED_S = 60.0  # a prefix that was idle for longer may have been evicted with nothing wrong
_LARGEST_BLOCK_TOKENS = 2048  # of a hybrid model
_MISSED_BLOCKS = 2  # rounding and EAGLE can each cost a block of a hit
_ESTIMATE_MARGIN = 1.25
_MOST_PREFIXES = 1000


class DueHits:
    """Only a type's own prefix is due, so that the length of conversations moves nothing."""

    def __init__(self) -> None:
        self._block_tokens = 0  # every hit so far was a multiple of this
        self._only_hits: dict[bytes, int] = {}  # by prefix; 0 once its hits have differed

    def tokens(
        self, prefix: Prefix | None, total_bytes: int | None, prompt_tokens: int, cached: int
    ) -> int | None:
        self._block_tokens = math.gcd(self._block_tokens, cached)
        # Until something hits, a short prefix may or may not be able to.
        nothing = 0 if self._block_tokens else None
        if not (prefix and total_bytes and prefix.idle_s < _STILL_CACHED_S):
            return nothing
        tokens = prompt_tokens * prefix.place.total_bytes // total_bytes
        missed = _MISSED_BLOCKS * (self._block_tokens or _LARGEST_BLOCK_TOKENS)
        if tokens > 2 * missed:
            return tokens - missed
        # Hits that are all alike do not show how small a block is, but they show what this prefix gets.
        if len(self._only_hits) > _MOST_PREFIXES:
            self._only_hits.clear()
        if cached and self._only_hits.setdefault(prefix.digest, cached) != cached:
            self._only_hits[prefix.digest] = 0
        only_hit = self._only_hits.get(prefix.digest, 0)
        return only_hit if 0 < only_hit <= _ESTIMATE_MARGIN * tokens else nothing
