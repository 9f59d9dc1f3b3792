"""Sends sets of sentinels: their baselines, their rounds and their fresh twins.

When to do so is for a soak or a watch to say, what it may cost for its budget, and what it shows for the detector.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence

from msgspec.structs import replace

from alh.load.client import Client, computed_tokens, new_salt
from alh.model.records import REFUSED, RequestRecord, Role
from alh.sentinels.budget import Budget
from alh.sentinels.sentinel_set import Baselines, SentinelSet
from alh.workload.prompt import Prompt

_TRIES = 5  # a reading needs every prompt, so one failure would throw away the others' answers
_FIRST_PAUSE_S = 0.05
_SLOW_FAILURE_S = 5.0

Readings = dict[str, list[RequestRecord]]  # by the set's name


class SentinelSender:
    def __init__(
        self,
        client: Client,
        set_named: Callable[[str], SentinelSet],
        baselines: Baselines,
        budget: Budget,
        wants_twins: Callable[[], Awaitable[Sequence[str]]],
        *,
        is_patient: bool,
        on_record: Callable[[RequestRecord], None] = lambda _: None,
        follow_up: Callable[[Prompt, RequestRecord], Awaitable[None]] | None = None,
    ) -> None:
        """A soak has few rounds, so it `is_patient`: it tries a prompt again, and goes on without one that fails.

        A watch leaves the set for its next round, and does not add to a production server's trouble.
        """
        self.is_hung = False  # the last request failed slowly, so each further set would cost a time-out
        self.twin_tokens: dict[str, int] = {}  # what a twin of each set would compute
        self._client = client
        self._set_named = set_named
        self._baselines = baselines
        self._budget = budget
        self._wants_twins = wants_twins
        self._is_patient = is_patient
        self._on_record = on_record
        self._follow_up = follow_up
        self._failures_in_a_row = 0

    async def add_to_baseline(self, sentinels: SentinelSet, readings: int) -> list[RequestRecord]:
        """Sends the prompts that lack only the last of so many readings."""
        return await self._read(sentinels, self._baselines.missing(sentinels, readings), 0)

    async def send_round(self, names: Iterable[str], number: int, ends_at: float = math.inf) -> Readings:
        """A reading of each set, and then the twins that the detector asks for."""
        readings = await self.read(names, number, ends_at)
        for name in await self._wants_twins():
            if (self._is_patient or name in readings) and self._client.clock.now() < ends_at:
                await self.send_twin(self._set_named(name), number)
        return readings

    async def read(self, names: Iterable[str], number: int, ends_at: float = math.inf) -> Readings:
        """Returns those that are whole."""
        readings = {}
        for sentinels in map(self._set_named, names):
            if self._client.clock.now() < ends_at and self._budget.allows(sentinels.cold_tokens()):
                prompts = self._baselines.answered(sentinels)
                if are_whole(records := await self._read(sentinels, prompts, number), prompts):
                    readings[sentinels.name] = records
                elif self.is_hung:
                    break
        return readings

    async def send_twin(self, sentinels: SentinelSet, number: int) -> bool:
        """The same prompts under a salt that was never used. Returns whether all were answered."""
        prompts, tokens = self._baselines.answered(sentinels), self.twin_tokens.get(sentinels.name)
        if not (prompts and await self._budget.claim_twin(sentinels, tokens)):
            return False
        first, salt = [replace(prompts[0], cacheable_share=0.0)], new_salt()
        # Only once, since a try that failed half-way may have filled the cache.
        if not are_whole(await self.send(sentinels, first, Role.TWIN, number, salt, tries=1), first):
            return False
        return are_whole(await self.send(sentinels, prompts[1:], Role.TWIN, number, salt), prompts[1:])

    async def send(
        self,
        sentinels: SentinelSet,
        prompts: Sequence[Prompt],
        role: Role,
        number: int | None = None,
        salt: str | None = None,
        tries: int = _TRIES,
    ) -> list[RequestRecord]:
        """The last try of each prompt that it got to."""
        records: list[RequestRecord] = []
        self.is_hung = False
        for prompt in prompts:
            # Where the cache has stopped working, every request costs its whole prompt.
            if not self._budget.allows(sentinels.prefix_tokens + prompt.max_tokens):
                break
            while True:
                record = await self._client.send(
                    prompt, role, sweep=number, cache_salt=salt, rank=sentinels.rank
                )
                self._take(record)
                if not (self._is_patient and 0 < self._failures_in_a_row < tries):
                    break
                await asyncio.sleep(_FIRST_PAUSE_S * 2 ** (self._failures_in_a_row - 1))
            records.append(record)
            if self._follow_up and role is Role.SENTINEL:
                await self._follow_up(prompt, record)
            # Failures that go on past one prompt are the server's.
            if record.error and (self._failures_in_a_row > _TRIES or not self._is_patient):
                break
        return records

    async def _read(
        self, sentinels: SentinelSet, prompts: Sequence[Prompt], number: int
    ) -> list[RequestRecord]:
        records = await self.send(sentinels, prompts, Role.SENTINEL, number)
        answers = [record for record in records if not record.error]
        if answers and len(answers) >= len(self._baselines.answered(sentinels)):
            # A twin computes the whole document once, then what each further question computes here.
            cold_start = (answers[0].prompt_tokens or 0) + (answers[0].output_tokens or 0)
            self.twin_tokens.setdefault(sentinels.name, cold_start + sum(map(computed_tokens, answers[1:])))
        return records

    def _take(self, record: RequestRecord) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if has_failed(record) else 0
        if record.error:
            self.is_hung = not self._is_patient and (record.latency_s or 0) > _SLOW_FAILURE_S
        elif record.role is Role.SENTINEL:
            self._baselines.add(record.prompt_type, record.prompt_id, record.sweep or 0)
        self._on_record(record)


def are_whole(records: Sequence[RequestRecord], prompts: Sequence[Prompt]) -> bool:
    return sum(not record.error for record in records) == len(prompts)


def has_failed(record: RequestRecord) -> bool:
    """A user's own prompt that is refused would be refused again, and says nothing of the next one."""
    return record.error is not None and not record.error.startswith(REFUSED)
