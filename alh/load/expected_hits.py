"""A plan expects hits on all that it sent before. Where alh itself breaks that, a miss must be no alarm."""

from dataclasses import replace

from alh.load.client import Client
from alh.workload.conversations import lane_count
from alh.workload.plan import Plan, Planned
from alh.workload.prompt import Prompt


class ExpectedHits:
    """Writes the plan's prompts, less the hits that a gap in the run or a dropped request has taken away."""

    def __init__(self, client: Client, plan: Plan, cache_tokens: int) -> None:
        self._client = client
        self._plan = plan
        self._cache_tokens = cache_tokens
        self._cold_lanes: set[int] = set()
        self._cold_types: set[str] = set()
        self._refilled_at_tokens = 0  # of those computed; 0 while a trace's expectations hold

    def forget_all(self) -> None:
        """After a restart, and after a gap in which anything may have happened to the server."""
        spec = self._plan.spec
        if spec.conversations:
            self._cold_lanes = set(range(lane_count(spec.conversations, spec.arrivals)))
        if not spec.warmup.sends_per_type:
            self._cold_types = set(self._plan.type_names)
        self._forget_trace()

    def forget(self, unsent: Planned) -> None:
        if unsent.lane is not None:
            self._cold_lanes.add(unsent.lane)
        self._forget_trace()

    def write(self, planned: Planned) -> Prompt:
        prompt = planned.write()
        if (self._cold_lanes or self._cold_types) and self._is_first_again(planned.lane, prompt.prompt_type):
            expected = None if prompt.expected_hit_share is None else 0.0
            return replace(prompt, cacheable_share=0.0, expected_hit_share=expected)
        if self._refilled_at_tokens:
            if self._client.computed_tokens.total() < self._refilled_at_tokens:
                return replace(prompt, expected_hit_share=0.0)
            self._refilled_at_tokens = 0
        return prompt

    def _is_first_again(self, lane: int | None, prompt_type: str) -> bool:
        is_cold = lane in self._cold_lanes or prompt_type in self._cold_types
        self._cold_lanes.discard(lane)
        self._cold_types.discard(prompt_type)
        return is_cold

    def _forget_trace(self) -> None:
        """Any request may share a prefix with one that is lost, until the cache would have dropped that anyway."""
        if self._plan.spec.trace:
            self._refilled_at_tokens = self._client.computed_tokens.total() + self._cache_tokens
