"""A long prefill gives no token, and vLLM counts its prompt only at the end. It shows as KV usage that rises."""

import math

from alh.model.counters import LastScrapes, restarted_between, rises
from alh.model.records import Scrape


class Prefills:
    def __init__(self) -> None:
        self.seen_at = -math.inf  # when one last made progress
        self._last = LastScrapes()

    def add(self, scrape: Scrape) -> None:
        if scrape.kv_cache_usage is None:
            return
        last = self._last.swap(scrape)
        # With tokens counted, the rise is other clients' work, which says nothing of alh's requests.
        is_other_work = rises(last, scrape).get("output_tokens") or restarted_between(last, scrape)
        if scrape.kv_cache_usage > (last.kv_cache_usage or 0) and not is_other_work:
            self.seen_at = scrape.observed_at
