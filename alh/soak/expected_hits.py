"""Which of a plan's hits the server owes.

A plan takes all that it holds to have been sent and cached at once. Here a prefix counts only once the server has
answered it, on this start, and as often as its caches need. So a request that was dropped, shed or is still
waiting, a gap in the run, a hybrid model and a load balancer are no cause of an alarm.
"""

from collections import defaultdict, deque

from msgspec.structs import replace

from alh.load.client import Client
from alh.model.records import RequestRecord, Role
from alh.probes.caches import Warming
from alh.soak.rechecks import Rechecks
from alh.workload.conversations import lane_count
from alh.workload.plan import Plan, Planned
from alh.workload.prompt import Prompt
from alh.workload.traces.prefixes import HeldBlocks


class ExpectedHits:
    """Sends the plan's prompts, each with the hit that it is owed as it leaves."""

    def __init__(
        self, client: Client, plan: Plan, cache_tokens: int, warming: Warming, rank: int | None = None
    ) -> None:
        self._client = client
        self._warming = warming
        self._rechecks = Rechecks(client, rank)
        self._blocks = HeldBlocks(cache_tokens, settle=0, sends=warming.sure_sends)
        spec = plan.spec
        self._lanes = lane_count(spec.conversations, spec.arrivals) if spec.conversations else 1
        # The numbers of each lane's last answered turns.
        self._turns: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=warming.sure_sends))

    async def send(self, planned: Planned, prompt: Prompt, due_at: float | None = None) -> RequestRecord:
        record = await self._client.send(
            self._owed(planned, prompt), Role.TRAFFIC, due_at=due_at, lane=planned.lane
        )
        if record.error is None:
            if planned.chain:
                self._blocks.add(planned.chain, prompt.max_tokens, now=0)
            elif planned.lane is not None:
                self._turns[planned.lane].append(planned.number)
            await self._rechecks.follow(prompt, record)
        return record

    def _owed(self, planned: Planned, prompt: Prompt) -> Prompt:
        if chain := planned.chain:
            held = max(0, chain.length(self._blocks.held(chain, now=0)) - planned.lost_tokens) / chain.size
            return replace(prompt, expected_hit_share=min(held, prompt.expected_hit_share or 0.0))
        if (share := self._answered_share(planned, prompt)) >= prompt.cacheable_share:
            return prompt
        expected = prompt.expected_hit_share
        return replace(prompt, cacheable_share=share, expected_hit_share=expected and min(expected, share))

    def _answered_share(self, planned: Planned, prompt: Prompt) -> float:
        # A generated type's hits only rise as the other caches warm up, so they need not be sure.
        if self._client.answers_of_type[prompt.prompt_type] < self._warming.sends:
            return 0.0
        if planned.lane is None or not (shares := prompt.history_shares):
            return prompt.cacheable_share
        turns = self._turns[planned.lane]
        if len(turns) < self._warming.sure_sends:
            return shares[-1]
        turns_ago = (planned.number - turns[0]) // self._lanes
        return shares[min(max(turns_ago, 1), len(shares)) - 1]
