"""Asks a request that missed the step oracle twice more: from the cache as it is, and under a fresh salt."""

from alh.load.client import Client, new_salt
from alh.model.records import RequestRecord, Role, Way
from alh.workload.prompt import Prompt

# With another drafter than the canary's, most requests miss.
_FIRST_RECHECKS = 30
_REQUESTS_PER_RECHECK = 200


class Rechecks:
    def __init__(self, client: Client, rank: int | None) -> None:
        self._client = client
        self._rank = rank
        self._count = 0

    async def follow(self, prompt: Prompt, record: RequestRecord) -> None:
        client = self._client
        allowance = _FIRST_RECHECKS + client.answered_traffic // _REQUESTS_PER_RECHECK
        if not record.misses_steps or self._count >= allowance:
            return
        self._count += 1
        if (await client.send(prompt, Role.RECHECK, rank=self._rank, way=Way.CACHED)).misses_steps:
            await client.send(prompt, Role.RECHECK, cache_salt=new_salt(), rank=self._rank, way=Way.COLD)
