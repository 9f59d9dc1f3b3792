"""A long prefill gives no token, and vLLM counts its prompt only at the end. It shows as KV usage that rises."""

import math

from alh.model.records import Scrape


class Prefills:
    def __init__(self) -> None:
        self.seen_at = -math.inf  # when one last made progress
        self._last: dict[tuple[str, str], Scrape] = {}

    def add(self, scrape: Scrape) -> None:
        if scrape.kv_cache_usage is None:
            return
        last = self._last.get((scrape.source, scrape.engine), scrape)
        self._last[scrape.source, scrape.engine] = scrape
        # With tokens counted, the rise is other clients' work, which says nothing of alh's requests.
        if scrape.kv_cache_usage > (last.kv_cache_usage or 0) and scrape.output_tokens == last.output_tokens:
            self.seen_at = scrape.observed_at
