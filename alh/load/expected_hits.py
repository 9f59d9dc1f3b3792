"""A plan expects hits on all that it sent before. Where alh itself breaks that, a miss must be no alarm."""

from dataclasses import replace

from alh.load.client import Client
from alh.workload.plan import Planned
from alh.workload.prompt import Prompt


def as_planned(planned: Planned) -> Prompt:
    return planned.write()


def out_of_order(planned: Planned) -> Prompt:
    """For a trace whose shards each keep their own pace, so that a prefix may come after its user."""
    return replace(planned.write(), expected_hit_share=0.0)


class ColdCache:
    """After a restart, the cache holds only the warm-up."""

    def __init__(self, client: Client, cache_tokens: int) -> None:
        self._client = client
        self._cache_tokens = cache_tokens
        self._lanes: set[int] = set()  # whose conversations are cached again

    def write(self, planned: Planned) -> Prompt:
        prompt = planned.write()
        if planned.lane is not None and planned.lane not in self._lanes:
            self._lanes.add(planned.lane)
            return replace(prompt, cacheable_share=0.0)
        # A trace may share a prefix with any earlier request, until the cache would have dropped that anyway.
        if (
            prompt.expected_hit_share is not None
            and self._client.computed_tokens.total() < self._cache_tokens
        ):
            return replace(prompt, expected_hit_share=0.0)
        return prompt
