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
        self._records: set[str] = set()  # that rechecks have recited; the oracle counts each only once

    async def follow(self, prompt: Prompt, record: RequestRecord) -> None:
        if not record.misses_steps:
            return
        client, records = self._client, (record.recited_records or "").split()
        allowance = _FIRST_RECHECKS + client.answered_traffic // _REQUESTS_PER_RECHECK
        if self._count >= allowance or not self._records.isdisjoint(records):
            return
        self._count += 1
        self._records.update(records)
        if (await client.send(prompt, Role.RECHECK, rank=self._rank, way=Way.CACHED)).misses_steps:
            await client.send(prompt, Role.RECHECK, cache_salt=new_salt(), rank=self._rank, way=Way.COLD)
